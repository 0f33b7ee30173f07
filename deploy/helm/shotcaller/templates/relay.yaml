apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "shotcaller.fullname" . }}-relay
  labels: {{- include "shotcaller.relayLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.relay.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "shotcaller.relayLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shotcaller.relayLabels" . | nindent 8 }}
      annotations: {{- include "shotcaller.podAnnotations" . | nindent 8 }}
    spec:
      {{- include "shotcaller.podSpec" . | nindent 6 }}
      # It covers preStop, 30 seconds of draining, and flushing the completion log and the spans.
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "shotcaller.relayLabels" . | nindent 14 }}
      containers:
        - name: relay
          {{- include "shotcaller.container" . | nindent 10 }}
          args: [serve, --no-worker, --config=/etc/shotcaller/config.toml, --host=0.0.0.0, --port=8400]
          ports:
            - {name: http, containerPort: 8400}
          resources: {{ toJson .Values.relay.resources }}
          # A relay migrates the database before it responds.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests still arrive until the Service has removed this pod.
            preStop:
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shotcaller.fullname" . }}
  labels: {{- include "shotcaller.relayLabels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "shotcaller.relayLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "shotcaller.fullname" . }}-relay
  labels: {{- include "shotcaller.relayLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "shotcaller.relayLabels" . | nindent 6 }}
