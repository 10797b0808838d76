//! The daemon on real drivers, in guests under QEMU. Only `tests/run --lab` runs these.

mod af_xdp;
mod rig;
