groups:
  - name: shotcaller
    rules:
      - alert: ShotcallerErrors
        expr: >
          sum(rate(shotcaller_requests_total{status=~"5.."}[5m]))
          / sum(rate(shotcaller_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of requests fail.
          action: Run `shotcaller doctor`. A 502 means that the backend is down or broke off.
      - alert: ShotcallerDown
        expr: up{job="shotcaller"} == 0 or shotcaller_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A relay does not answer, or cannot reach its database.
          action: Read its log, and run `shotcaller doctor`. Feedback gets 503 meanwhile.
      - alert: ShotcallerDropsLogRows
        expr: sum(increase(shotcaller_log_dropped_rows_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Some completions were not logged, and cannot take feedback.
          action: Check the database and its disk, or lower the busiest task's log_share.
      - alert: ShotcallerServesIncompleteBlocks
        expr: >
          sum(rate(shotcaller_nearest_missed_total[5m]))
          + sum(rate(shotcaller_predictor_missed_total[5m]))
          > 0.05 * sum(rate(shotcaller_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests lack their version's retrieved examples or prediction.
          action: Check that each relay can load optimizer.embedding_model and has CPU to spare, and that a worker runs.
      - alert: ShotcallerHasNoWorker
        expr: max(shotcaller_workers) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No worker is alive, so nothing is searched, checked or expired.
          action: Read the worker's log, and start `shotcaller worker`.
      - alert: ShotcallerRunsFail
        expr: max(delta(shotcaller_runs{status="failed"}[3h])) >= 1.5
        labels: {severity: warning}
        annotations:
          summary: Several runs have failed in three hours.
          action: Run `shotcaller tasks`, which gives each failure's cause.
      - alert: ShotcallerRolledBack
        expr: >
          max by (task) (increase(shotcaller_version_changes_total{action="rolled-back"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A version of {{ $labels.task }} was rolled back.
          action: Read the task's changes in the console. Its model or its inputs may have drifted.
