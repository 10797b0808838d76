//! NCCL's variables, read as NCCL reads them. It has put its files of settings in the environment.

use std::env;

pub fn text(name: &str) -> Option<String> {
    env::var(name).ok()
}

/// A negative number asks for the default.
pub fn number(name: &str) -> Option<usize> {
    text(name)?.trim().parse().ok()
}

/// Prefixes, each with a port or not. A leading `^` excludes them, and `=` makes them whole names.
pub struct NameList<'a> {
    excludes: bool,
    is_exact: bool,
    entries: Vec<(&'a str, Option<u8>)>,
}

impl<'a> NameList<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (is_exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let entry = |entry: &'a str| {
            let mut fields = entry.split(':');
            let name = fields.next().filter(|name| !name.is_empty())?;
            Some((name, fields.next().and_then(|port| port.parse().ok())))
        };
        Self { excludes, is_exact, entries: text.split(',').filter_map(entry).collect() }
    }

    pub fn admits(&self, name: &str, port: Option<u8>) -> bool {
        let matches = |&(listed, listed_port): &(&str, Option<u8>)| {
            (if self.is_exact { name == listed } else { name.starts_with(listed) })
                && port.zip(listed_port).is_none_or(|(port, listed)| port == listed)
        };
        (self.entries.is_empty() || self.entries.iter().any(matches)) != self.excludes
    }
}
