//! Which drivers send one body behind several heads.

use super::shim;

/// These have the NIC read each part of a chain, and free the parts by their reference counts.
/// Others may leave the freeing to hardware, or drop a chain when the ring is nearly full, as
/// vmxnet3 does.
const GATHERING_DRIVERS: &[&str] = &[
    "mlx5_auxiliary",
    "mlx5_pci",
    "net_bnxt",
    "net_e1000_em",
    "net_e1000_igb",
    "net_e1000_igb_vf",
    "net_ena",
    "net_i40e",
    "net_iavf",
    "net_ice",
    "net_ixgbe",
    "net_ixgbe_vf",
    "net_ring",
    "net_virtio",
];

/// Whether a driver that offers to send chains should be given bodies.
pub fn suit(driver: &str, rings_hold_mbufs: bool) -> bool {
    // After 22.11, memif gives each part a slot of its own, and its peer would receive chains.
    let joins_parts = driver == "net_memif" && !rings_hold_mbufs && shim::swml_year() == 22;
    joins_parts || GATHERING_DRIVERS.contains(&driver)
}
