apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "shotcaller.fullname" . }}-worker
  labels: {{- include "shotcaller.workerLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.worker.replicas }}
  # An old worker must not keep running on a migrated database. New workers take over its runs.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "shotcaller.workerLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shotcaller.workerLabels" . | nindent 8 }}
      annotations: {{- include "shotcaller.podAnnotations" . | nindent 8 }}
    spec:
      {{- include "shotcaller.podSpec" . | nindent 6 }}
      containers:
        - name: worker
          {{- include "shotcaller.container" . | nindent 10 }}
          args: [worker, --config=/etc/shotcaller/config.toml, --heartbeat-file=/tmp/heartbeat]
          resources: {{ toJson .Values.worker.resources }}
          startupProbe:
            exec: &heartbeat
              command: [sh, -c, 'test -n "$(find /tmp/heartbeat -mmin -2)"']
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            exec: *heartbeat
            periodSeconds: 30
            timeoutSeconds: 5
