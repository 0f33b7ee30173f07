global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: shotcaller
    authorization:
      credentials_file: /run/secrets/metrics_key
    static_configs:
      - targets: ["shotcaller:8400"]
