//! Drops or diverts the UDP packets that cross a [`Lan`].

use crate::Lan;

/// An nftables rule for the UDP packets that enter the bridge on one port, until it is dropped.
pub struct Rule<'a> {
    lan: &'a Lan,
    port: &'a str,
}

impl<'a> Rule<'a> {
    pub fn add(lan: &'a Lan, port: &'a str, rule: &str) -> Self {
        lan.fabric.sh(&format!(
            "nft 'table netdev {port} {{ chain entry {{
                type filter hook ingress device {port} priority 0; meta l4proto udp {rule};
            }}; }}'"
        ));
        Self { lan, port }
    }
}

impl Drop for Rule<'_> {
    fn drop(&mut self) {
        self.lan.fabric.try_sh(&format!("nft delete table netdev {}", self.port));
    }
}
