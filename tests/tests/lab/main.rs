//! The daemon on real drivers, in guests under QEMU. Only `tests/run --lab` runs these.

mod aarch64;
mod af_xdp;
mod doctor;
mod dpdk;
mod rig;
mod stacked;
mod systemd;
