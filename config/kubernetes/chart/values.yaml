# No image is published. Build the Dockerfile, and push it to where the nodes can pull it.
image: swml:local
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# A daemon adds its node's link to every job, so run one for each spare node.
replicas: 2

# Flags of `swml serve`, as docs/reference/configuration.md lists them. The chart sets listen, metrics and
# token-file itself.
settings:
  backend: udp
  interface: eth0
  # The daemon's own default, the attached subnets, would refuse the pods of other nodes.
  allow: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, "fc00::/7"]
  # A job that has no other share keeps a deleted pod until it has found a new one, whose address
  # the cluster's DNS may hide for 30 s. The pod's grace period follows this.
  drain: 60

# A Secret that has the token under the key "token". Without one, the chart makes a random token,
# in a Secret with the release's name.
existingSecret: ""

metrics:
  port: 9464
  # This needs the Prometheus operator. The pods have prometheus.io annotations in any case.
  podMonitor: false

# The poll core spins while packets flow, so a limit of one CPU would throttle it whenever another
# thread ran. Whole CPUs with equal requests are exclusive under the static CPU manager.
resources:
  requests: {cpu: 2, memory: 2Gi}
  limits: {cpu: 2, memory: 2Gi}

hostNetwork: false

securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

podAnnotations: {}
nodeSelector: {}
tolerations: []
# This replaces the chart's own, which keeps the daemons on different nodes where it can.
affinity: {}
