//! How users name a controller.

use std::net::IpAddr;

use swml_proto::DEFAULT_PORT;

use crate::Error;

/// `HOST` or `HOST:PORT`. An IPv6 address is in brackets, or may be bare if it has no port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub host: String,
    pub port: u16,
}

impl Name {
    pub fn parse(text: &str, default_port: u16) -> Result<Self, Error> {
        let is_bare = text.split('%').next().is_some_and(|ip| ip.parse::<IpAddr>().is_ok());
        let (host, port) = match text.rsplit_once(':').filter(|_| !is_bare && !text.ends_with(']'))
        {
            Some((host, port)) => (host, port.parse().ok()),
            None => (text, Some(default_port)),
        };
        let host = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host);
        let is_plain = |c: char| c.is_alphanumeric() || ".-_:%".contains(c);
        let port = port.filter(|_| !host.is_empty() && host.chars().all(is_plain));
        port.map(|port| Self { host: host.into(), port }).ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is no address: write SWML_CONTROLLER, SWML_RENDEZVOUS and their options \
                 as HOST or HOST:PORT, such as 198.18.0.254:{DEFAULT_PORT} or \
                 [fd00::fe]:{DEFAULT_PORT}"
            ))
        })
    }

    pub(super) fn is_address(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok()
    }

    /// Reads names that commas or white space separate.
    pub fn parse_list(text: &str, default_port: u16) -> Result<Vec<Self>, Error> {
        let names = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|it| !it.is_empty());
        names.map(|name| Self::parse(name, default_port)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv6_address_is_bare_or_in_brackets() {
        let parse = |text| Name::parse(text, 7).ok().map(|it| format!("{} {}", it.host, it.port));
        for (text, expected) in [
            ("fd00::1", "fd00::1 7"),
            ("fd00::1:80", "fd00::1:80 7"),
            ("[fd00::1]", "fd00::1 7"),
            ("[fd00::1]:80", "fd00::1 80"),
            ("fe80::1%eth0", "fe80::1%eth0 7"),
            ("node:80", "node 80"),
        ] {
            assert_eq!(parse(text).as_deref(), Some(expected));
        }
        for text in ["[fd00::1", "fd00::1]", "[fd00::1]:", "[fd00::1]80", "[]", "[::1]:65536"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
