apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "shotcaller.fullname" . }}
  labels: {{- include "shotcaller.labels" . | nindent 4 }}
data:
  config.toml: {{ toToml .Values.settings | quote }}
{{- with .Values.secret.data }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "shotcaller.secretName" $ }}
  labels: {{- include "shotcaller.labels" $ | nindent 4 }}
data:
  {{- range $name, $value := . }}
  {{ $name }}: {{ $value | toString | b64enc | quote }}
  {{- end }}
{{- end }}
