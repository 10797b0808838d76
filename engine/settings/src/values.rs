//! Single values. Each checks itself as it is parsed, so an error can point at its flag or line.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use clap::ValueEnum;
use ipnet::IpNet;
use swml_limits::{Backend, parse_ip};
use swml_wire::MacAddr;
use tracing::Level;

/// The size of the kernel's default CPU set.
const MAX_CPUS: usize = 1024;
const MAX_SECONDS: f64 = 365.0 * 86_400.0;

/// An address that a host can have, with a prefix that defaults to /24, or to /64 for IPv6.
#[derive(Clone, Copy, Debug)]
pub struct SwitchIp(pub IpNet);

impl FromStr for SwitchIp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let net = parse_net(text, |ip| IpNet::new_assert(ip, Self::default_prefix(ip)));
        let net = net.ok_or_else(|| {
            format!("{text:?} is not an IP address: write 10.0.0.254, 10.0.0.254/24 or [fd00::fe]")
        })?;
        Self::check(net.addr()).map(|()| Self(net))
    }
}

impl SwitchIp {
    pub fn default_prefix(ip: IpAddr) -> u8 {
        if ip.is_ipv4() { 24 } else { 64 }
    }

    pub fn check(ip: IpAddr) -> Result<(), String> {
        let is_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        if ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST || is_link_local {
            return Err(format!("workers cannot send to {ip}: use a free address of their subnet"));
        }
        Ok(())
    }

    /// Refuses an address that `backend` cannot serve.
    pub fn check_for(ip: IpAddr, backend: Backend) -> Result<(), String> {
        if ip.is_ipv6() && backend != Backend::Udp {
            return Err(format!(
                "the {backend} back end serves only IPv4, not {ip}: use --backend udp"
            ));
        }
        Ok(())
    }
}

/// Reads `ADDRESS/LEN`, or an address for which `bare` chooses the length.
fn parse_net(text: &str, bare: impl Fn(IpAddr) -> IpNet) -> Option<IpNet> {
    match text.split_once('/') {
        Some((ip, len)) => IpNet::new(parse_ip(ip).ok()?, len.parse().ok()?).ok(),
        None => parse_ip(text).ok().map(bare),
    }
}

/// An address that one station can have.
#[derive(Clone, Copy, Debug)]
pub struct UnicastMac(pub MacAddr);

impl FromStr for UnicastMac {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<MacAddr>().map_err(|invalid| invalid.to_string())?.try_into()
    }
}

impl TryFrom<MacAddr> for UnicastMac {
    type Error = String;

    fn try_from(mac: MacAddr) -> Result<Self, String> {
        if mac.is_multicast() || mac == MacAddr::default() {
            return Err(format!("{mac} is not a unicast MAC: use one such as 02:00:00:00:00:fe"));
        }
        Ok(Self(mac))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Endpoint(pub SocketAddr);

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.replacen("localhost:", "127.0.0.1:", 1).parse();
        address.map(Self).map_err(|_| {
            format!("{text:?} is not an address and a port: write 127.0.0.1:50099 or [::]:50099")
        })
    }
}

/// A subnet, or one host.
#[derive(Clone, Copy, Debug)]
pub struct Subnet(pub IpNet);

impl FromStr for Subnet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_net(text, IpNet::from).map(|net| Self(net.trunc())).ok_or_else(|| {
            format!("{text:?} is not a subnet: write one such as 10.0.0.0/24 or fd00::/64")
        })
    }
}

#[derive(Clone, Debug)]
pub struct CoreList(pub Vec<usize>);

impl FromStr for CoreList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not a list of cores: write one such as 2,4-6");
        let mut cores = Vec::new();
        for item in text.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let [first, last] = [first, last].map(|end| end.trim().parse::<usize>().ok());
            let (first, last) = first.zip(last).filter(|(a, b)| a <= b).ok_or_else(invalid)?;
            if last >= MAX_CPUS {
                return Err(format!("core {last} does not exist: `lscpu` lists those that do"));
            }
            for core in first..=last {
                if cores.contains(&core) {
                    return Err(format!("core {core} is listed twice: name each core once"));
                }
                cores.push(core);
            }
        }
        Ok(Self(cores))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PowerOfTwo<const MIN: usize, const MAX: usize>(pub usize);

impl<const MIN: usize, const MAX: usize> FromStr for PowerOfTwo<MIN, MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fits = |number: &usize| number.is_power_of_two() && (MIN..=MAX).contains(number);
        let number = text.parse().ok().filter(fits);
        number
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a power of two from {MIN} to {MAX}"))
    }
}

/// A time, written as a number of units of which `PER_SECOND` make a second.
#[derive(Clone, Copy, Debug)]
pub struct Time<const PER_SECOND: u32>(pub Duration);

pub type Seconds = Time<1>;
pub type Millis = Time<1000>;

impl<const PER_SECOND: u32> FromStr for Time<PER_SECOND> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unit = if PER_SECOND == 1 { "seconds" } else { "milliseconds" };
        let seconds = text.parse::<f64>().ok().map(|units| units / f64::from(PER_SECOND));
        let seconds = seconds.filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds));
        seconds.map(|seconds| Self(Duration::from_secs_f64(seconds.abs()))).ok_or_else(|| {
            format!("{text:?} is not a number of {unit} from 0 to a year: write it without a unit")
        })
    }
}

/// Seconds between two things that the daemon does by itself, so not too few.
#[derive(Clone, Copy, Debug)]
pub struct Period(pub Duration);

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<Seconds>()?.0 {
            period if period >= Duration::from_millis(10) => Ok(Self(period)),
            _ => Err(format!("{text} seconds is too short: the least is 0.01")),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LogLevel(pub Level);

impl FromStr for LogLevel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The Tofino's controller spells levels as Python does.
        let level = text.to_lowercase().replace("warning", "warn").parse();
        level.map(Self).map_err(|_| {
            format!("{text:?} is not a log level: use error, warn, info, debug or trace")
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        ValueEnum::from_str(text, true)
            .map_err(|_| format!("{text:?} is not a log format: use text or json"))
    }
}

/// A forwarding entry, `MAC=INTERFACE`.
#[derive(Clone, Debug)]
pub struct StaticMac {
    pub mac: MacAddr,
    pub interface: String,
}

impl FromStr for StaticMac {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mac, interface) = text.split_once('=').ok_or_else(|| {
            format!("{text:?} is not a forwarding entry: write 02:00:00:00:00:01=eth1")
        })?;
        Ok(Self { mac: mac.parse::<UnicastMac>()?.0, interface: interface.trim().into() })
    }
}
