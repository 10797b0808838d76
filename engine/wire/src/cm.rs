//! The InfiniBand Connection Manager's messages, as they travel over RoCEv2.
//!
//! Each is a 256-byte management datagram (MAD) in a UD SEND to queue pair 1. The layouts are those
//! of the InfiniBand specification, volume 1, chapter 12.

mod layout;
mod messages;
mod private;

pub use messages::*;
pub use private::{Grant, Join, Limits, NotSwml, VERSION, read_text, text};

use self::layout::layouts;
use crate::roce::{self, Bth, opcode};
use crate::{HeaderTemplate, Malformed, Route, Transport, UdpPorts, icrc};

/// The only version of the CM class that is in use.
pub const CLASS_VERSION: u8 = 2;

const QKEY: u32 = 0x8001_0000;
const BASE_VERSION: u8 = 1;
const CM_CLASS: u8 = 7;
const METHOD_SEND: u8 = 3;

const HEADER_LEN: usize = 32;
const MESSAGE_LEN: usize = 232;

layouts! {
    /// The datagram extended transport header, then the header that all MADs share.
    struct Header {
        qkey: u32 = 0,
        source_qpn: u32 = 5 bits 0..24,
        base_version: u8 = 8,
        class: u8 = 9,
        class_version: u8 = 10,
        method: u8 = 11,
        transaction: u64 = 16,
        attribute: u16 = 24,
        modifier: u32 = 28,
    }
}

/// One message of the Connection Manager.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    pub class_version: u8,
    /// An answer repeats its question's.
    pub transaction: u64,
    /// Offers vendor extensions in a REQ or REP.
    pub modifier: u32,
    pub message: Message,
}

impl Mad {
    pub fn new(transaction: u64, message: impl Into<Message>) -> Self {
        Self { class_version: CLASS_VERSION, transaction, modifier: 0, message: message.into() }
    }

    /// Reads a UDP payload, from the BTH to the ICRC, which it does not check.
    pub fn parse(payload: &[u8]) -> Result<Self, Malformed> {
        let (bth, body) = Bth::parse(payload)?;
        if (bth.opcode, bth.qpn) != (opcode::UD_SEND_ONLY, roce::CM_QPN) {
            return Err(Malformed::OtherProtocol);
        }
        let body = body.get(..HEADER_LEN + MESSAGE_LEN).ok_or(Malformed::Truncated)?;
        let Header { class_version, transaction, attribute, modifier, .. } =
            match Header::read(body) {
                header @ Header {
                    qkey: QKEY,
                    base_version: BASE_VERSION,
                    class: CM_CLASS,
                    method: METHOD_SEND,
                    ..
                } => header,
                _ => return Err(Malformed::OtherProtocol),
            };
        let message = Message::read(attribute, &body[HEADER_LEN..]);
        let message = message.ok_or(Malformed::OtherProtocol)?;
        Ok(Self { class_version, transaction, modifier, message })
    }

    /// A finished Ethernet frame, ICRC included.
    pub fn to_frame(&self, route: &Route, source_port: u16, psn: u32) -> Vec<u8> {
        let mut payload = [0; roce::BTH_LEN + HEADER_LEN + MESSAGE_LEN + icrc::LEN];
        let (bth, body) = payload.split_at_mut(roce::BTH_LEN);
        bth.copy_from_slice(&Bth::new(opcode::UD_SEND_ONLY, roce::CM_QPN, psn).to_bytes());
        let header = Header {
            qkey: QKEY,
            source_qpn: roce::CM_QPN,
            base_version: BASE_VERSION,
            class: CM_CLASS,
            class_version: self.class_version,
            method: METHOD_SEND,
            transaction: self.transaction,
            attribute: self.message.attribute(),
            modifier: self.modifier,
        };
        header.write(body);
        self.message.write(&mut body[HEADER_LEN..]);

        let template = HeaderTemplate::new(route, Transport::Roce);
        let ports = UdpPorts { source: source_port, destination: roce::PORT };
        let mut frame = template.wrap(ports, &payload);
        icrc::seal(&mut frame[template.link_len()..]);
        frame
    }
}

/// librdmacm's port spaces. A service id is one of them followed by a 16-bit port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortSpace {
    Tcp = 0x0106,
    Udp = 0x0111,
    Ib = 0x013f,
}

impl PortSpace {
    /// The port space and the port that a service id stands for.
    pub fn split(service_id: u64) -> Option<(Self, u16)> {
        let port = service_id as u16;
        let mut spaces = [Self::Tcp, Self::Udp, Self::Ib].into_iter();
        spaces.find(|space| space.service_id(port) == service_id).map(|space| (space, port))
    }

    pub fn service_id(self, port: u16) -> u64 {
        (self as u64) << 16 | u64::from(port)
    }
}
