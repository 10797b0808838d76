# The Tofino controller's format. The first entry belongs to the first interface, and so on.
# Only `mac` has an effect: link settings are the NIC's, and ethtool changes them.
# A spare port keeps its place with `mac: ""`.
ports:
  1/0: {speed: "100G", fec: "rs", autoneg: "default", mac: "02:00:00:00:00:01"}
  2/0: {speed: "100G", fec: "rs", autoneg: "default", mac: "02:00:00:00:00:02"}
  3/0: {mac: "02:00:00:00:00:03"}
  4/0: {mac: "02:00:00:00:00:04"}
