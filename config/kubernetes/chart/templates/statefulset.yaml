apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "swml.labels" . | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}
  replicas: {{ .Values.replicas }}
  # Daemons know nothing of each other, so none needs to wait for another.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "swml.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "swml.labels" . | nindent 8 }}
      {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.metrics.port) }}
      annotations: {{- mergeOverwrite $scrape .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      hostNetwork: {{ .Values.hostNetwork }}
      # The margin lets the daemon stop by itself before it is killed.
      terminationGracePeriodSeconds: {{ .Values.settings.drain | default 0 | ceil | add 10 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if .Values.affinity }}
      affinity: {{ toJson .Values.affinity }}
      {{- else }}
      # Two daemons on a node would share its link, and might pin themselves to the same CPU.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "swml.labels" . | nindent 20 }}
      {{- end }}
      containers:
        - name: swml
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [swml, serve]
          args:
            - "--metrics=[::]:{{ .Values.metrics.port }}"
            - --token-file=/etc/swml/token
            {{- include "swml.flags" . | trim | nindent 12 }}
          env:
            # The daemon and `kubectl exec POD -- swml show` then agree on the admin socket.
            - {name: XDG_RUNTIME_DIR, value: /run}
          ports:
            - {name: controller, containerPort: 50099}
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          # Stock workers do not outlive a restart, so a fault gets a minute to pass.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: run, mountPath: /run}
            - {name: token, mountPath: /etc/swml, readOnly: true}
      volumes:
        - name: run
          emptyDir: {}
        - name: token
          secret:
            secretName: {{ include "swml.secret" . }}
            items: [{key: token, path: token}]
