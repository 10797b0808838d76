apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "swml.labels" . | nindent 4 }}
spec:
  # The name then has the address of each ready daemon, and workers use them all.
  clusterIP: None
  ipFamilies: [IPv4]
  selector: {{- include "swml.labels" . | nindent 4 }}
  ports:
    - {name: controller, port: 50099}
    - {name: metrics, port: {{ .Values.metrics.port }}}
