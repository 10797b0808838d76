{{- if not .Values.existingSecret }}
{{- /* An upgrade keeps the token, since running daemons and workers have read it. */}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace .Release.Name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "swml.labels" . | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $installed | quote }}
{{- end }}
