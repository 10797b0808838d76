apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "swml.labels" . | nindent 4 }}
spec:
  # The name then has the address of each daemon, and workers use them all.
  clusterIP: None
  # Workers find out for themselves which daemons work. A name that vanished while none is ready
  # would keep new jobs from starting on their embedded shares.
  publishNotReadyAddresses: true
  selector: {{- include "swml.labels" . | nindent 4 }}
  ports:
    - {name: controller, port: 50099}
    - {name: metrics, port: {{ .Values.metrics.port }}}
