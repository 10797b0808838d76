# Four ranks that check and time the daemons of a release named swml, in the same namespace.
apiVersion: batch/v1
kind: Job
metadata:
  name: allreduce
spec:
  completionMode: Indexed
  # These two and WORLD_SIZE must be equal.
  completions: 4
  parallelism: 4
  # A rank cannot rejoin a job that has started.
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: rank
          image: swml:local
          # The timeout covers the wait for the last pod to be scheduled and started.
          command: [swml, allreduce, --embed, --timeout=300, --json]
          env:
            - name: WORLD_SIZE
              value: "4"
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            # The Job's UID keeps its ranks apart from those of any other.
            - name: SWML_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: SWML_CONTROLLER
              value: swml
            - name: SWML_TOKEN
              valueFrom:
                secretKeyRef: {name: swml, key: token}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
