image:
  # No image is published. Build the Dockerfile, and push the image to your registry.
  repository: shotcaller
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Settings, as in config.toml. They go into a ConfigMap, so put no key here.
settings:
  backend:
    url: http://vllm:8000/v1
  logging:
    format: json

# Each key of the Secret becomes an environment variable of relays and workers:
#   SHOTCALLER_DATABASE            required: postgresql://USER:PASSWORD@HOST/NAME
#   SHOTCALLER_AUTH__ADMIN_KEY     required
#   SHOTCALLER_AUTH__APP_KEY
#   SHOTCALLER_AUTH__METRICS_KEY   required by the ServiceMonitor
#   SHOTCALLER_BACKEND__API_KEY, SHOTCALLER_WEBHOOK__URL, or any other setting
secret:
  # The default is the name of the Service.
  name: ""
  # If this has keys, the chart creates the Secret. Otherwise the Secret must exist.
  data: {}

# Other environment variables, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

relay:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}

worker:
  replicas: 1
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 4Gi}

service:
  type: ClusterIP
  port: 8400

# It needs the Prometheus Operator's custom resource definitions.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []
# For example, a local copy of optimizer.embedding_model.
extraVolumes: []
extraVolumeMounts: []
