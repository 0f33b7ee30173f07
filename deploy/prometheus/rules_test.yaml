# Each alert is silent at 25 minutes, and fires at 45.
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'shotcaller_requests_total{status="200"}', values: 0+100x60}
      - {series: 'shotcaller_requests_total{status="502"}', values: 0+1x30 40+10x29}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 25m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{alertname="ShotcallerErrors"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'shotcaller_database_up', values: 1x30 0x29}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 25m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{alertname="ShotcallerDown"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'shotcaller_log_dropped_rows_total', values: 0x40 5x19}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 25m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{alertname="ShotcallerDropsLogRows"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'shotcaller_workers', values: 1x20 0x2 1x7 0x29}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 25m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{alertname="ShotcallerHasNoWorker"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'shotcaller_runs{status="failed"}', values: 0x10 1x25 2x23}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 25m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{alertname="ShotcallerRunsFail"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'shotcaller_version_changes_total{task="a",action="rolled-back"}', values: 0x40 1x19}
      - {series: 'shotcaller_version_changes_total{task="b",action="promoted"}', values: 0+1x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 25m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{alertname="ShotcallerRolledBack"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'shotcaller_requests_total{status="200"}', values: 0+100x60}
      - {series: 'shotcaller_nearest_missed_total', values: 0+1x60}
      - {series: 'shotcaller_predictor_missed_total', values: 0x26 20+20x33}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 25m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{alertname="ShotcallerServesIncompleteBlocks"}', value: 1}]
