//! Which drivers send one body behind several heads.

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

/// The length from which a body is quicker than copies, for a driver that can be trusted with one.
pub fn shortest_body(driver: &str) -> Option<usize> {
    GATHERING_DRIVERS.contains(&driver).then_some(1024)
}
