//! The daemon on real drivers, in guests under QEMU, and in real clusters.
//! Only `tests/run --lab` runs these.

mod aarch64;
mod af_xdp;
mod doctor;
mod dpdk;
mod failover;
mod faulty_network;
mod gvisor;
mod kubernetes;
mod mpich;
mod nccl_net;
mod pauses;
mod rig;
mod sandbox;
mod shares;
mod slurm;
mod stacked;
mod systemd;
