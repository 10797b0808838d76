//! The stock worker's switchml.cfg, read as that worker reads it.
//!
//! It uses Boost.Program_options, whose dialect no INI crate has: `#` starts a comment anywhere,
//! `;` and quotes are part of a value, a key can have its section in front of it, and an unknown
//! or repeated key is fatal.

mod advice;

use std::{net::Ipv4Addr, str::FromStr};

pub use advice::Advice;

use crate::{ConfigError, Source, error::unknown_key};

/// Checks a value, and says what to write instead.
type Kind = (fn(&str) -> bool, &'static str);

const TEXT: Kind = (|_| true, "");
const SHORT: Kind = (|text| text.parse::<u16>().is_ok(), "a whole number up to 65535");
const COUNT: Kind = (|text| text.parse::<u32>().is_ok(), "a whole number");
const LONG: Kind = (|text| text.parse::<u64>().is_ok(), "a whole number");
const REAL: Kind = (|text| text.parse().is_ok_and(f64::is_finite), "a number, without a unit");
const FLAG: Kind = (|text| flag(text).is_some(), "true or false");
const IP: Kind = (|text| text.parse::<Ipv4Addr>().is_ok(), "an IPv4 address");
const BACKEND: Kind = (|text| ["dummy", "dpdk", "rdma"].contains(&text), "dpdk or rdma");
const SCHEDULER: Kind = (|text| text == "fifo", "fifo");
const PROCESSOR: Kind =
    (|text| ["bypass", "cpu_exponent_quantizer"].contains(&text), "cpu_exponent_quantizer");

/// Each key, with its kind and its default.
const KEYS: &[(&str, Kind, &str)] = &[
    ("general.rank", SHORT, "0"),
    ("general.num_workers", SHORT, "1"),
    ("general.num_worker_threads", SHORT, "4"),
    ("general.max_outstanding_packets", COUNT, "256"),
    ("general.packet_numel", LONG, "1024"),
    ("general.backend", BACKEND, "dummy"),
    ("general.scheduler", SCHEDULER, "fifo"),
    ("general.prepostprocessor", PROCESSOR, "cpu_exponent_quantizer"),
    ("general.instant_job_completion", FLAG, "false"),
    ("general.controller_ip", TEXT, "127.0.0.1"),
    ("general.controller_port", SHORT, "50099"),
    ("general.timeout", REAL, "10"),
    ("general.timeout_threshold", LONG, "100"),
    ("general.timeout_threshold_increment", LONG, "100"),
    ("backend.dummy.bandwidth", REAL, "1000"),
    ("backend.dummy.process_packets", FLAG, "true"),
    ("backend.dpdk.worker_port", SHORT, "4000"),
    ("backend.dpdk.worker_ip", IP, "10.0.0.1"),
    ("backend.dpdk.cores", TEXT, "0-3"),
    ("backend.dpdk.extra_eal_options", TEXT, ""),
    ("backend.dpdk.port_id", SHORT, "0"),
    ("backend.dpdk.pool_size", COUNT, "262144"),
    ("backend.dpdk.pool_cache_size", COUNT, "512"),
    ("backend.dpdk.burst_rx", COUNT, "64"),
    ("backend.dpdk.burst_tx", COUNT, "64"),
    ("backend.dpdk.bulk_drain_tx_us", COUNT, "100"),
    ("backend.rdma.msg_numel", COUNT, "1024"),
    ("backend.rdma.device_name", TEXT, "mlx5_0"),
    ("backend.rdma.device_port_id", SHORT, "1"),
    ("backend.rdma.gid_index", SHORT, "3"),
];

fn flag(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "" | "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

pub struct StockConfig {
    /// For each of [`KEYS`] that the file sets, its value and its line.
    values: Vec<Option<(String, usize)>>,
    was_cleaned: bool,
}

impl StockConfig {
    /// Tells it from the daemon's own file, which has no sections, whatever its name is.
    pub fn recognises(source: &Source) -> bool {
        let starts = ["[general", "[backend.", "general.", "backend.dpdk.", "backend.rdma."];
        let mut lines = source.text.lines().map(|line| line.trim().to_lowercase());
        source.path.ends_with("switchml.cfg")
            || lines.any(|line| starts.iter().any(|start| line.starts_with(start)))
    }

    /// Fails where the worker would refuse the file.
    pub fn parse(source: &Source) -> Result<Self, ConfigError> {
        let (mut values, mut section) = (vec![None; KEYS.len()], String::new());
        for (number, line) in (1..).zip(source.text.lines()) {
            let refuse = |message: String| source.syntax_error(Some(number), &message);
            let line = line.split('#').next().unwrap_or_default().trim_ascii();
            if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                section = format!("{}.", name.strip_suffix('.').unwrap_or(name));
            } else if let Some((key, value)) = line.split_once('=') {
                let (key, value) = (format!("{section}{}", key.trim_ascii()), value.trim_ascii());
                let index = KEYS.iter().position(|(known, ..)| *known == key).ok_or_else(|| {
                    let key = format!("{key:.100}");
                    source.error(Some(number), unknown_key(&key, KEYS.iter().map(|key| key.0)))
                })?;
                let (is_valid, expected) = KEYS[index].1;
                if value.starts_with(['"', '\'']) || value.contains(';') {
                    return Err(refuse(
                        "quotes and `;` count as part of a value: remove them".into(),
                    ));
                } else if !is_valid(value) {
                    return Err(refuse(format!("{key} takes {expected}")));
                } else if let Some((_, first)) = values[index].replace((value.to_owned(), number)) {
                    return Err(refuse(format!("{key} is set on line {first} too: keep one")));
                }
            } else if !line.is_empty() {
                return Err(refuse("expected `key = value`, `[section]` or a `#` comment".into()));
            }
        }
        Ok(Self { values, was_cleaned: source.was_cleaned })
    }

    /// Lists the keys that apply to its back end, with their values or defaults.
    pub fn summary(&self) -> Vec<(&'static str, String)> {
        let section = format!("backend.{}.", self.text("general.backend"));
        let keys = KEYS.iter().map(|key| key.0);
        let keys = keys.filter(|key| key.starts_with("general.") || key.starts_with(&section));
        keys.map(|key| (key, self.text(key).into())).collect()
    }

    /// Returns a key's value, and its line unless that is the default.
    fn find(&self, key: &str) -> (&str, Option<usize>) {
        let index = KEYS.iter().position(|(known, ..)| *known == key).expect("a key of the list");
        let value = self.values[index].as_ref();
        value.map_or((KEYS[index].2, None), |(text, line)| (text, Some(*line)))
    }

    fn text(&self, key: &str) -> &str {
        self.find(key).0
    }

    fn number<T: FromStr + Default>(&self, key: &str) -> T {
        self.text(key).parse().unwrap_or_default()
    }
}
