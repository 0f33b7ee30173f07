{{/* It leaves room for the suffix "-worker" within 63 characters. */}}
{{- define "shotcaller.fullname" -}}
{{- ternary .Release.Name (printf "%s-shotcaller" .Release.Name) (contains "shotcaller" .Release.Name) | trunc 56 | trimSuffix "-" -}}
{{- end }}

{{- define "shotcaller.secretName" -}}
{{- .Values.secret.name | default (include "shotcaller.fullname" .) -}}
{{- end }}

{{- define "shotcaller.labels" -}}
app.kubernetes.io/name: shotcaller
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shotcaller.relayLabels" -}}
{{ include "shotcaller.labels" . }}
app.kubernetes.io/component: relay
{{- end }}

{{- define "shotcaller.workerLabels" -}}
{{ include "shotcaller.labels" . }}
app.kubernetes.io/component: worker
{{- end }}

{{/* Settings are read at startup, so the checksum restarts the pods when they change. */}}
{{- define "shotcaller.podAnnotations" -}}
checksum/settings: {{ list .Values.settings .Values.secret.data | toJson | sha256sum | quote }}
{{- with .Values.podAnnotations }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "shotcaller.podSpec" -}}
automountServiceAccountToken: false
# A Service's variables would start with SHOTCALLER_, as those of settings do.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
volumes:
  - {name: settings, configMap: {name: {{ include "shotcaller.fullname" . }}}}
  - {name: home, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
  {{- range .Values.extraVolumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "shotcaller.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
envFrom:
  - secretRef: {name: {{ include "shotcaller.secretName" . }}}
env:
  # A pod must not start without these. It would use a SQLite file of its own, or have no admin.
  {{- range list "SHOTCALLER_DATABASE" "SHOTCALLER_AUTH__ADMIN_KEY" }}
  - name: {{ . }}
    valueFrom:
      secretKeyRef: {name: {{ include "shotcaller.secretName" $ }}, key: {{ . }}}
  {{- end }}
  {{- range $name, $value := .Values.env }}
  - {name: {{ $name }}, value: {{ $value | toString | quote }}}
  {{- end }}
volumeMounts:
  - {name: settings, mountPath: /etc/shotcaller, readOnly: true}
  - {name: home, mountPath: /data}
  - {name: tmp, mountPath: /tmp}
  {{- range .Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
