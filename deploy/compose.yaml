# It starts only once each variable below is set. docs/deploying.md says how.
name: shotcaller

services:
  vllm:
    image: vllm/vllm-openai:v0.36.0
    command:
      - ${MODEL:?Name a model, such as Qwen/Qwen2.5-7B-Instruct}
      - --scheduling-policy=priority
      - --enable-prompt-tokens-details
    environment:
      HF_HOME: /models
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: [models:/models]
    ipc: host
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    restart: unless-stopped

  shotcaller:
    build: ..
    environment:
      SHOTCALLER_BACKEND__URL: http://vllm:8000/v1
      SHOTCALLER_DATABASE: postgresql://shotcaller@postgres/shotcaller
      PGPASSWORD: ${POSTGRES_PASSWORD:?Choose a password}
      SHOTCALLER_AUTH__ADMIN_KEY: ${ADMIN_KEY:?Choose a key}
      SHOTCALLER_AUTH__APP_KEY: ${APP_KEY:?Choose a key}
      SHOTCALLER_AUTH__METRICS_KEY: ${METRICS_KEY:?Choose a key}
      SHOTCALLER_WEBHOOK__URL: ${WEBHOOK_URL:-}
    ports: ["127.0.0.1:8400:8400"]
    volumes: [shotcaller:/data]
    depends_on:
      postgres: {condition: service_healthy}
    stop_grace_period: 50s
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: shotcaller
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Choose a password}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, shotcaller]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes: [./prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    secrets: [metrics_key]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Choose a password}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

secrets:
  metrics_key: {environment: METRICS_KEY}

volumes: {models: {}, shotcaller: {}, postgres: {}, prometheus: {}, grafana: {}}
