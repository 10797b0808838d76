//! How users name a controller.

use std::net::IpAddr;

use swml_proto::DEFAULT_PORT;

use crate::Error;

/// `HOST` or `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub host: String,
    pub port: u16,
}

impl Name {
    pub fn parse(text: &str, default_port: u16) -> Result<Self, Error> {
        let (host, port) = match text.rsplit_once(':').filter(|_| text.parse::<IpAddr>().is_err()) {
            Some((host, port)) => (host.trim_matches(['[', ']']), port.parse().ok()),
            None => (text, Some(default_port)),
        };
        let is_plain = |c: char| c.is_alphanumeric() || ".-_:%".contains(c);
        let port = port.filter(|_| !host.is_empty() && host.chars().all(is_plain));
        port.map(|port| Self { host: host.into(), port }).ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is no address: write SWML_CONTROLLER, SWML_RENDEZVOUS and their options \
                 as HOST or HOST:PORT, such as 198.18.0.254:{DEFAULT_PORT}"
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
