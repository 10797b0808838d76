use std::path::{Path, PathBuf};

use clap::{Args, Command};
use serde::Deserialize;
use swml_limits::Backend;
use toml::{Spanned, de::DeTable};

use crate::{
    ConfigError, Source,
    error::unknown_key,
    lenient::{joined, many, one},
    values::*,
};

const PORTS: &str = "Ports and addresses";
const CORES: &str = "Poll cores";
const JOBS: &str = "Jobs";
const WATCHING: &str = "Administration and telemetry";
const TOFINO: &str = "From the Tofino's controller";

/// The flags of `swml serve`. Each is also a key of the TOML file, under the same name.
#[derive(Args, Clone, Debug, Default, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default, rename_all = "kebab-case")]
pub struct ServeArgs {
    /// Read settings from a TOML file; flags win over it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub(crate) config: Option<PathBuf>,

    /// An interface that workers are connected to; repeat it for more ports
    #[arg(long, value_name = "IF", help_heading = PORTS)]
    #[serde(deserialize_with = "many")]
    pub(crate) interface: Vec<String>,
    /// The switch's address, /24 or /64 unless stated. IPv6 needs --backend udp [default: the interface's]
    #[arg(long, visible_alias = "switch-ip", value_name = "A[/LEN]", help_heading = PORTS)]
    #[serde(deserialize_with = "one")]
    pub(crate) ip: Option<SwitchIp>,
    /// The switch's MAC address [default: the interface's]
    #[arg(long, visible_alias = "switch-mac", value_name = "MAC", help_heading = PORTS)]
    #[serde(deserialize_with = "one")]
    pub(crate) mac: Option<UnicastMac>,
    /// How frames are moved: af-xdp, af-packet, dpdk or udp [default: af-xdp]
    #[arg(long, value_name = "NAME", help_heading = PORTS)]
    #[serde(deserialize_with = "one")]
    pub(crate) backend: Option<Backend>,
    /// Frames that each queue holds, a power of two [default: 4096]
    #[arg(long, value_name = "N", help_heading = PORTS)]
    #[serde(deserialize_with = "one")]
    pub(crate) ring_size: Option<PowerOfTwo<64, { swml_limits::MAX_RING_SIZE }>>,
    /// Arguments for DPDK's EAL, separated by spaces
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true, help_heading = PORTS)]
    #[serde(deserialize_with = "many")]
    pub(crate) eal: Vec<String>,
    /// Make a TAP device of this name, through which workers reach the controller
    #[arg(long, value_name = "NAME", help_heading = PORTS)]
    #[serde(deserialize_with = "one")]
    pub(crate) host_port: Option<String>,
    /// Always forward a MAC to an interface; repeats
    #[arg(long, value_name = "MAC=IF", help_heading = PORTS)]
    #[serde(deserialize_with = "many")]
    pub(crate) static_mac: Vec<StaticMac>,
    /// Forget a learned MAC after this many seconds of silence [default: 300]
    #[arg(long, value_name = "S", help_heading = PORTS)]
    #[serde(deserialize_with = "one")]
    pub(crate) mac_ageing: Option<Period>,

    /// CPUs to poll on, such as 2,4-6 [default: one]
    #[arg(long, value_name = "LIST", help_heading = CORES)]
    #[serde(deserialize_with = "joined")]
    pub(crate) cores: Option<CoreList>,
    /// Sleep after this many milliseconds without traffic [default: 100]
    #[arg(long, value_name = "MS", help_heading = CORES)]
    #[serde(deserialize_with = "one")]
    pub(crate) idle_sleep: Option<Millis>,
    /// Consecutive slots that one core owns, a power of two [default: 128]
    #[arg(long, value_name = "N", help_heading = CORES)]
    #[serde(deserialize_with = "one")]
    pub(crate) stripe: Option<PowerOfTwo<1, { swml_wire::MAX_SLOTS }>>,

    /// Where the controller listens; repeat it for a job on each port [default: [::]:50099]
    #[arg(long, value_name = "ADDR:PORT", help_heading = JOBS)]
    #[serde(deserialize_with = "many")]
    pub(crate) listen: Vec<Endpoint>,
    /// A subnet whose workers may join; repeats [default: loopback and attached subnets]
    #[arg(long, value_name = "CIDR", help_heading = JOBS)]
    #[serde(deserialize_with = "many")]
    pub(crate) allow: Vec<Subnet>,
    /// Admit named jobs only if their SWML_TOKEN is the line in this file
    #[arg(long, value_name = "PATH", help_heading = JOBS)]
    #[serde(deserialize_with = "one")]
    pub(crate) token_file: Option<PathBuf>,
    /// Accept RoCE packets whatever their ICRC
    #[arg(long, help_heading = JOBS)]
    pub(crate) no_icrc_check: bool,
    /// Drop whatever looks like a late duplicate, even from a rank that numbers in its own way
    #[arg(long, help_heading = JOBS)]
    pub(crate) reorder_safe: bool,
    /// Sum every sender's late duplicates and stale timers, as the Tofino does
    #[arg(long, help_heading = JOBS)]
    pub(crate) no_reorder_safe: bool,
    /// Do not look for the UDP packets of a stock worker's stale timers
    #[arg(long, help_heading = JOBS)]
    pub(crate) no_stale_filter: bool,
    /// Do not resend a result within this many milliseconds of sending it [default: 0]
    #[arg(long, value_name = "MS", help_heading = JOBS)]
    #[serde(deserialize_with = "one")]
    pub(crate) resend_holdoff: Option<Millis>,
    /// End a job after this many idle seconds; 0 for never [default: 3600]
    #[arg(long, value_name = "S", help_heading = JOBS)]
    #[serde(deserialize_with = "one")]
    pub(crate) job_expiry: Option<Seconds>,
    /// On SIGTERM, wait this many seconds for jobs that cannot move to other shares [default: 0]
    #[arg(long, value_name = "S", help_heading = JOBS)]
    #[serde(deserialize_with = "one")]
    pub(crate) drain: Option<Seconds>,

    /// The socket for `swml show` and the like [default: /run/swml/admin.sock for root]
    #[arg(long, value_name = "PATH", help_heading = WATCHING)]
    #[serde(deserialize_with = "one")]
    pub(crate) admin_socket: Option<PathBuf>,
    /// Report a job as stalled once a slot has waited this many seconds [default: 2]
    #[arg(long, value_name = "S", help_heading = WATCHING)]
    #[serde(deserialize_with = "one")]
    pub(crate) stall_after: Option<Period>,
    /// Append events to this file, as JSON lines
    #[arg(long, value_name = "FILE", help_heading = WATCHING)]
    #[serde(deserialize_with = "one")]
    pub(crate) events: Option<PathBuf>,
    /// Seconds between port events [default: 1]
    #[arg(long, value_name = "S", help_heading = WATCHING)]
    #[serde(deserialize_with = "one")]
    pub(crate) event_interval: Option<Period>,
    /// Deliver events to a shared library; repeats
    #[arg(long, value_name = "LIB", help_heading = WATCHING)]
    #[serde(deserialize_with = "many")]
    pub(crate) plugin: Vec<PathBuf>,
    /// Serve Prometheus text at /metrics, and /healthz and /readyz
    #[arg(long, value_name = "ADDR:PORT", help_heading = WATCHING)]
    #[serde(deserialize_with = "one")]
    pub(crate) metrics: Option<Endpoint>,
    /// error, warn, info, debug or trace [default: info]
    #[arg(long, value_name = "LEVEL", help_heading = WATCHING)]
    #[serde(deserialize_with = "one")]
    pub(crate) log_level: Option<LogLevel>,
    /// How logs are written to standard error [default: text]
    #[arg(long, value_name = "FORMAT", ignore_case = true, help_heading = WATCHING)]
    #[serde(deserialize_with = "one")]
    pub(crate) log_format: Option<LogFormat>,

    /// A ports.yaml, whose entries map in order onto the interfaces
    #[arg(long, value_name = "FILE", help_heading = TOFINO)]
    #[serde(deserialize_with = "one")]
    pub(crate) ports: Option<PathBuf>,
    /// Has no effect: 1024-byte payloads always work
    #[arg(long, help_heading = TOFINO)]
    pub(crate) enable_folded_pipe: bool,
}

impl ServeArgs {
    /// Parses a TOML file. Relative paths in it start at the file's directory.
    pub fn from_toml(source: &Source) -> Result<Self, ConfigError> {
        let line = |error: &toml::de::Error| error.span().map(|span| source.line_of(span));
        let document = DeTable::parse(&source.text)
            .map_err(|error| source.syntax_error(line(&error), error.message()))?;
        let span = document.span();
        let table = Spanned::new(span, with_flag_names(document.into_inner(), source)?);
        let mut args = Self::deserialize(toml::de::Deserializer::from(table))
            .map_err(|error| source.error(line(&error), error.message()))?;

        let directory = source.path.parent().unwrap_or(Path::new(""));
        let single =
            [&mut args.token_file, &mut args.admin_socket, &mut args.events, &mut args.ports];
        for path in single.into_iter().flatten().chain(&mut args.plugin) {
            *path = directory.join(&path);
        }
        Ok(args)
    }

    /// These settings, and those of `file` where these are silent.
    pub(crate) fn or(self, file: Self) -> Self {
        fn list<T>(flags: Vec<T>, file: Vec<T>) -> Vec<T> {
            if flags.is_empty() { file } else { flags }
        }
        Self {
            config: self.config,
            interface: list(self.interface, file.interface),
            ip: self.ip.or(file.ip),
            mac: self.mac.or(file.mac),
            backend: self.backend.or(file.backend),
            ring_size: self.ring_size.or(file.ring_size),
            eal: list(self.eal, file.eal),
            host_port: self.host_port.or(file.host_port),
            static_mac: list(self.static_mac, file.static_mac),
            mac_ageing: self.mac_ageing.or(file.mac_ageing),
            cores: self.cores.or(file.cores),
            idle_sleep: self.idle_sleep.or(file.idle_sleep),
            stripe: self.stripe.or(file.stripe),
            listen: list(self.listen, file.listen),
            allow: list(self.allow, file.allow),
            token_file: self.token_file.or(file.token_file),
            no_stale_filter: self.no_stale_filter || file.no_stale_filter,
            no_icrc_check: self.no_icrc_check || file.no_icrc_check,
            reorder_safe: self.reorder_safe || file.reorder_safe,
            no_reorder_safe: self.no_reorder_safe || file.no_reorder_safe,
            resend_holdoff: self.resend_holdoff.or(file.resend_holdoff),
            job_expiry: self.job_expiry.or(file.job_expiry),
            drain: self.drain.or(file.drain),
            admin_socket: self.admin_socket.or(file.admin_socket),
            stall_after: self.stall_after.or(file.stall_after),
            events: self.events.or(file.events),
            event_interval: self.event_interval.or(file.event_interval),
            plugin: list(self.plugin, file.plugin),
            metrics: self.metrics.or(file.metrics),
            log_level: self.log_level.or(file.log_level),
            log_format: self.log_format.or(file.log_format),
            ports: self.ports.or(file.ports),
            enable_folded_pipe: self.enable_folded_pipe || file.enable_folded_pipe,
        }
    }
}

/// Renames each key to its flag's main name, and refuses a key that is no flag.
fn with_flag_names<'a>(table: DeTable<'a>, source: &Source) -> Result<DeTable<'a>, ConfigError> {
    let command = ServeArgs::augment_args(Command::new("serve"));
    let flags = command.get_arguments().filter(|flag| flag.get_id() != "config");
    let names: Vec<Vec<&str>> = flags.filter_map(|f| f.get_long_and_visible_aliases()).collect();

    let mut entries: Vec<_> = table.into_iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut renamed = DeTable::new();
    for (key, value) in entries {
        let refuse = |message| source.error(Some(source.line_of(key.span())), message);
        let spelling = key.get_ref().replace('_', "-");
        let Some(flag) = names.iter().find(|names| names.contains(&spelling.as_str())) else {
            let complaint = unknown_key(key.get_ref(), names.iter().flatten().copied());
            let hint =
                if value.get_ref().is_table() { ", and the file has no sections" } else { "" };
            return Err(refuse(complaint + hint));
        };
        if renamed.insert(Spanned::new(key.span(), flag[0].to_owned().into()), value).is_some() {
            return Err(refuse(format!("{:?} is set twice: keep one", flag[0])));
        }
    }
    Ok(renamed)
}
