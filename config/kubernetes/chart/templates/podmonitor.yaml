{{- if .Values.metrics.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "swml.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "swml.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
