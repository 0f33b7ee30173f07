{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "shotcaller.fullname" . }}
  labels:
    {{- include "shotcaller.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # The alert rules and dashboards select job="shotcaller".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "shotcaller.relayLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials:
          name: {{ include "shotcaller.secretName" . }}
          key: SHOTCALLER_AUTH__METRICS_KEY
{{- end }}
