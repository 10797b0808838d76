//! A client sends one [`Request`] as a line of JSON, and gets lines of [`Reply`] until the daemon
//! hangs up. Empty lines only show that the daemon is alive.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use swml_config::{SwitchIp, UnicastMac};
use swml_wire::MacAddr;

use crate::report::Loss;

pub const MAX_REQUEST_LEN: usize = 4096;
/// A good reply that is a list begins like this. Both ends take the longest a row at a time.
pub const ROWS_START: &[u8] = br#"{"ok":["#;

/// A `job` stands for the jobs of that name, or else for all on that controller port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    Status,
    QueuePairs,
    Slots,
    Forwarding,
    /// Without a job, this resets all of them. It is answered with their controller ports.
    Reset {
        job: Option<String>,
    },
    SetAddress {
        mac: MacAddr,
        ip: IpAddr,
    },
    SetLoss(Loss),
    /// This is answered with `null` once the capture is on, and then with this many frames.
    Capture {
        frames: u64,
    },
    /// This is answered with ticks until the client hangs up. Each is followed by its observations,
    /// in binary.
    Profile {
        job: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply<T> {
    Ok(T),
    Error(String),
}

impl Request {
    /// Takes any bytes. What it returns is safe to carry out.
    pub fn parse(line: &[u8]) -> Result<Self, String> {
        if line.len() > MAX_REQUEST_LEN {
            return Err(format!("a request can have {MAX_REQUEST_LEN} bytes at most"));
        }
        let request = serde_json::from_slice(line).map_err(|cause| {
            format!("cannot read the request ({cause}): use the daemon's version of swml")
        })?;
        match &request {
            Self::SetAddress { mac, ip } => {
                UnicastMac::try_from(*mac)?;
                SwitchIp::check(*ip)?;
            }
            Self::SetLoss(loss) => {
                Loss::check(loss.ingress)?;
                Loss::check(loss.egress)?;
            }
            _ => {}
        }
        Ok(request)
    }
}

pub(crate) fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages have only string keys");
    line.push(b'\n');
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_survives_the_trip() {
        let loss = Loss { ingress: 0.25, egress: 1.0, seed: u64::MAX };
        let reset = Request::Reset { job: Some("a \"name\"".into()) };
        for request in [Request::Status, reset, Request::SetLoss(loss)] {
            assert_eq!(Request::parse(&line(&request)), Ok(request));
        }
    }

    #[test]
    fn a_request_that_would_do_harm_is_refused() {
        for (text, complaint) in [
            (r#"{"request":"reset","jobs":7}"#, "unknown field"),
            (r#"{"request":"reset","job":-1}"#, "expected a string"),
            (r#"{"request":"set_loss","ingress":2,"egress":0,"seed":0}"#, "from 0 to 1"),
            (r#"{"request":"set_address","mac":"ff:ff:ff:ff:ff:ff","ip":"1.1.1.1"}"#, "unicast"),
            (r#"{"request":"set_address","mac":"02:00:00:00:00:01","ip":"0.0.0.0"}"#, "0.0.0.0"),
            (&"[".repeat(MAX_REQUEST_LEN), "cannot read"),
            (&" ".repeat(MAX_REQUEST_LEN + 1), "at most"),
        ] {
            let message = Request::parse(text.as_bytes()).unwrap_err();
            assert!(message.contains(complaint), "{message}");
        }
    }
}
