//! `swml set`: change the running daemon.

use std::net::IpAddr;

use anyhow::Result;
use swml_admin::{
    Request,
    report::{Address, Loss},
};
use swml_config::UnicastMac;

use crate::admin_client::Daemon;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    setting: Setting,
    #[command(flatten)]
    daemon: Daemon,
}

#[derive(clap::Subcommand)]
enum Setting {
    /// Change the switch's MAC and IP; registered workers must register again to learn them
    Address {
        mac: UnicastMac,
        #[arg(value_parser = swml_config::parse_ip)]
        ip: IpAddr,
    },
    /// Drop frames one by one, as a bad link would; without flags, stop
    #[command(allow_negative_numbers = true)]
    Loss {
        /// The probability of losing a frame on its way in
        #[arg(long, value_name = "P", default_value = "0", value_parser = probability)]
        ingress: f64,
        /// The probability of losing a frame on its way out
        #[arg(long, value_name = "P", default_value = "0", value_parser = probability)]
        egress: f64,
        /// The same seed and traffic lose the same frames [default: random]
        #[arg(long, value_name = "N")]
        seed: Option<u64>,
    },
}

pub fn run(Args { setting, daemon }: Args) -> Result<()> {
    match setting {
        Setting::Address { mac, ip } => address(&daemon, mac, ip),
        Setting::Loss { ingress, egress, seed } => loss(&daemon, ingress, egress, seed),
    }
}

pub fn address(daemon: &Daemon, UnicastMac(mac): UnicastMac, ip: IpAddr) -> Result<()> {
    let address: Address = daemon.ask(&Request::SetAddress { mac, ip })?;
    daemon.print(&address, address)
}

pub fn loss(daemon: &Daemon, ingress: f64, egress: f64, seed: Option<u64>) -> Result<()> {
    let seed = seed.unwrap_or_else(|| fastrand::u32(..).into());
    let loss: Loss = daemon.ask(&Request::SetLoss(Loss { ingress, egress, seed }))?;
    daemon.print(&loss, loss)
}

pub fn probability(text: &str) -> Result<f64, String> {
    Loss::check(text.parse().map_err(|_| "write a number from 0 to 1, such as 0.05 for 5%")?)
}
