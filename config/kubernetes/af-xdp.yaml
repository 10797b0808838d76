# Values for daemons that take frames straight from their nodes' NICs:
#
#   helm install swml config/kubernetes/chart -f config/kubernetes/af-xdp.yaml \
#       --set settings.interface=eth1

hostNetwork: true

settings:
  backend: af-xdp
  interface: eth1

# Packets from a daemon's own node never pass through its NIC, so no worker may run there.
nodeSelector:
  swml: daemon
tolerations:
  - {key: swml, value: daemon, effect: NoSchedule}

# Kubernetes gives added capabilities only to root.
securityContext:
  runAsNonRoot: false
  runAsUser: 0
  runAsGroup: 0
  capabilities:
    add: [BPF, IPC_LOCK, NET_ADMIN, NET_RAW]
