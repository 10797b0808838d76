# Release 0.1.0 read this file and later releases must, so never edit it.
ports:
  1/0: {speed: "100G", fec: "rs", autoneg: "default", mac: "02:00:00:00:00:01"}
  2/0: {speed: "100G", fec: "rs", autoneg: "default", mac: "02:00:00:00:00:02"}
  3/0: {mac: "02:00:00:00:00:03"}
  4/0: {mac: "02:00:00:00:00:04"}
