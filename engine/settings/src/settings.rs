use std::{
    env,
    net::{Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use ipnet::IpNet;
use swml_limits::{Backend, MAX_CONTROLLER_PORTS, MAX_INTERFACES, check_host_port_name};
use swml_wire::MacAddr;
use tracing::Level;

use crate::{ConfigError, LogFormat, PortsFile, ServeArgs, Source, Token};

pub const DEFAULT_RING_SIZE: usize = 4096;
pub const DEFAULT_STRIPE: usize = 128;
const CONTROLLER_PORT: u16 = 50099;

/// Everything that the daemon needs to start, checked as far as is possible without starting.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub interfaces: Vec<String>,
    pub ip: Option<IpNet>,
    pub mac: Option<MacAddr>,
    /// The address of each job's controller. Their ports differ.
    pub listen: Vec<SocketAddr>,
    pub backend: Backend,
    pub cores: Option<Vec<usize>>,
    /// `None` stands for [`default_admin_socket`], which the daemon can do without.
    pub admin_socket: Option<PathBuf>,
    pub allow: Option<Vec<IpNet>>,
    /// What the ranks of a named job must show, if anything.
    pub token: Option<Token>,
    pub ring_size: usize,
    pub idle_sleep: Duration,
    pub stripe: usize,
    pub eal_args: Vec<String>,
    pub host_port: Option<String>,
    pub check_icrc: bool,
    pub reorder_safety: ReorderSafety,
    pub filters_stale: bool,
    pub resend_holdoff: Duration,
    /// `None` keeps an idle job for ever.
    pub job_expiry: Option<Duration>,
    /// How long running jobs may go on after SIGTERM.
    pub drain: Duration,
    pub stall_after: Duration,
    pub mac_ageing: Duration,
    /// Forwarding entries: a MAC, and an index into `interfaces`.
    pub static_macs: Vec<(MacAddr, usize)>,
    pub events: Option<PathBuf>,
    pub event_interval: Duration,
    pub plugins: Vec<PathBuf>,
    pub metrics: Option<SocketAddr>,
    pub log_level: Level,
    pub log_format: LogFormat,
    /// Settings that were given but have no effect here, a sentence each.
    pub notes: Vec<String>,
}

/// Whose late duplicates are dropped, in jobs without a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReorderSafety {
    /// Those of jobs that ask, and of each rank that numbers its packets as the stock worker does.
    ByNumbering,
    Always,
    Never,
}

/// Where the daemon and the admin commands meet unless told otherwise.
pub fn default_admin_socket() -> PathBuf {
    let user = nix::unistd::geteuid();
    let directory = match env::var_os("XDG_RUNTIME_DIR").filter(|path| !path.is_empty()) {
        _ if user.is_root() => PathBuf::from("/run/swml"),
        Some(runtime) => PathBuf::from(runtime).join("swml"),
        None => env::temp_dir().join(format!("swml-{user}")),
    };
    directory.join("admin.sock")
}

impl ServeArgs {
    /// Reads the files that the flags name, lets the flags win, and applies the defaults.
    pub fn resolve(&self) -> Result<Settings, ConfigError> {
        let file = match &self.config {
            Some(path) => Self::from_toml(&Source::read(path)?)?,
            None => Self::default(),
        };
        let settings = self.clone().or(file).into_settings()?;
        if settings.interfaces.is_empty() {
            return Err(ConfigError::new(
                "no interface is set: add `--interface IF`, with a name that `ip link` lists",
            ));
        }
        Ok(settings)
    }

    /// Like `resolve`, but takes these settings alone, and lets them leave the interfaces open.
    pub fn into_settings(self) -> Result<Settings, ConfigError> {
        let seconds = Duration::from_secs;
        let reorder_safety = match (self.reorder_safe, self.no_reorder_safe) {
            (false, false) => ReorderSafety::ByNumbering,
            (true, false) => ReorderSafety::Always,
            (false, true) => ReorderSafety::Never,
            (true, true) => {
                return Err(ConfigError::new(
                    "--reorder-safe and --no-reorder-safe contradict each other: keep at most one, \
                     among the flags and the file's keys",
                ));
            }
        };
        let mut settings = Settings {
            interfaces: self.interface,
            ip: self.ip.map(|ip| ip.0),
            mac: self.mac.map(|mac| mac.0),
            listen: self.listen.iter().map(|address| address.0).collect(),
            backend: self.backend.unwrap_or(Backend::AfXdp),
            cores: self.cores.map(|list| list.0),
            admin_socket: self.admin_socket,
            allow: (!self.allow.is_empty()).then(|| self.allow.iter().map(|net| net.0).collect()),
            token: self.token_file.as_deref().map(Token::read).transpose()?,
            ring_size: self.ring_size.map_or(DEFAULT_RING_SIZE, |size| size.0),
            idle_sleep: self.idle_sleep.map_or(Duration::from_millis(100), |time| time.0),
            stripe: self.stripe.map_or(DEFAULT_STRIPE, |slots| slots.0),
            eal_args: self.eal.iter().flat_map(|a| a.split_whitespace()).map(Into::into).collect(),
            host_port: self.host_port,
            check_icrc: !self.no_icrc_check,
            reorder_safety,
            filters_stale: !self.no_stale_filter && !self.no_reorder_safe,
            resend_holdoff: self.resend_holdoff.map_or(Duration::ZERO, |time| time.0),
            job_expiry: Some(self.job_expiry.map_or(seconds(3600), |time| time.0))
                .filter(|expiry| !expiry.is_zero()),
            drain: self.drain.map_or(Duration::ZERO, |time| time.0),
            stall_after: self.stall_after.map_or(seconds(2), |time| time.0),
            mac_ageing: self.mac_ageing.map_or(seconds(300), |time| time.0),
            static_macs: Vec::new(),
            events: self.events,
            event_interval: self.event_interval.map_or(seconds(1), |time| time.0),
            plugins: self.plugin,
            metrics: self.metrics.map(|address| address.0),
            log_level: self.log_level.map_or(Level::INFO, |level| level.0),
            log_format: self.log_format.unwrap_or_default(),
            notes: Vec::new(),
        };
        if settings.listen.is_empty() {
            settings.listen.push((Ipv6Addr::UNSPECIFIED, CONTROLLER_PORT).into());
        }
        for entry in self.static_mac {
            settings.add_static_mac(entry.mac, &entry.interface).map_err(ConfigError::new)?;
        }
        if let Some(path) = &self.ports {
            settings.add_ports(&PortsFile::from_yaml(&Source::read(path)?)?);
        }
        if self.enable_folded_pipe {
            settings.note("--enable-folded-pipe has no effect: 1024-byte payloads always work");
        }
        if !settings.eal_args.is_empty() && settings.backend != Backend::Dpdk {
            settings.note("--eal has no effect without --backend dpdk");
        }
        settings.check_ports().and(settings.check_jobs()).map_err(ConfigError::new)?;
        Ok(settings)
    }
}

impl Settings {
    fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    fn add_static_mac(&mut self, mac: MacAddr, interface: &str) -> Result<(), String> {
        let index = self.interfaces.iter().position(|name| name == interface).ok_or_else(|| {
            format!("--static-mac {mac} names {interface:?}, which is not an --interface")
        })?;
        self.static_macs.push((mac, index));
        Ok(())
    }

    fn add_ports(&mut self, file: &PortsFile) {
        let (mapped, rest) = file.ports.split_at(file.ports.len().min(self.interfaces.len()));
        let macs = mapped.iter().enumerate().filter_map(|(index, (_, mac))| Some(((*mac)?, index)));
        self.static_macs.extend(macs);
        if file.has_link_settings {
            self.note("speed, fec and autoneg in --ports have no effect: set them with ethtool");
        }
        if !rest.is_empty() {
            let names: Vec<&str> = rest.iter().map(|(name, _)| name.as_str()).collect();
            self.note(format!(
                "entries {names:?} in --ports have no effect: there are more of them than \
                 interfaces, so their workers' ports are learned from traffic"
            ));
        }
    }

    fn check_ports(&self) -> Result<(), String> {
        let count = self.interfaces.len();
        if count > MAX_INTERFACES {
            return Err(format!("{count} interfaces are too many: the limit is {MAX_INTERFACES}"));
        }
        if let Some(name) = repeated(self.interfaces.iter().chain(&self.host_port)) {
            return Err(format!("interface {name:?} is listed twice: name each port once"));
        }
        if let Some(mac) = repeated(self.static_macs.iter().map(|(mac, _)| mac)) {
            return Err(format!("{mac} is on two ports in --static-mac or --ports: keep one"));
        }
        self.host_port.as_deref().map_or(Ok(()), check_host_port_name)?;
        if self.backend == Backend::Udp && self.host_port.is_some() {
            return Err("--backend udp leaves other traffic to the kernel: drop --host-port".into());
        }
        if self.backend == Backend::Udp && count > 1 {
            return Err("the udp back end cannot switch between ports: give one --interface, or \
                        another --backend"
                .into());
        }
        self.ip.iter().try_for_each(|net| crate::SwitchIp::check_for(net.addr(), self.backend))?;
        if self.ip.is_none() && self.backend == Backend::Dpdk {
            return Err(
                "a switch with the dpdk back end needs an address of its own: give it one \
                        with --ip ADDRESS"
                    .into(),
            );
        }
        if self.ip.is_none() && (count > 1 || self.host_port.is_some()) {
            return Err("with several interfaces or --host-port the switch needs an address of \
                        its own: add `--ip A/LEN`"
                .into());
        }
        Ok(())
    }

    fn check_jobs(&self) -> Result<(), String> {
        let count = self.listen.len();
        if count > MAX_CONTROLLER_PORTS {
            return Err(format!(
                "{count} --listen addresses are too many: the limit is {MAX_CONTROLLER_PORTS}"
            ));
        }
        let ports = self.listen.iter().map(SocketAddr::port);
        if ports.clone().any(|port| port == 0) {
            return Err("--listen needs a port other than 0, because the port names the job".into());
        }
        match repeated(ports) {
            Some(port) => Err(format!("--listen has port {port} twice: each job needs its own")),
            None => Ok(()),
        }
    }
}

fn repeated<T: Copy + Ord>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut seen = std::collections::BTreeSet::new();
    items.into_iter().find(|&item| !seen.insert(item))
}
