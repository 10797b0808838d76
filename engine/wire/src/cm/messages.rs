//! The fields of each message. "Local" is always the sender and "remote" the receiver.

use std::{net::Ipv6Addr, time::Duration};

use super::layout::layouts;
use crate::PayloadSize;

macro_rules! messages {
    ($($attribute:literal => $name:ident,)*) => {
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Message {
            $($name($name),)*
        }

        impl Message {
            pub(super) fn attribute(&self) -> u16 {
                match self {
                    $(Self::$name(_) => $attribute,)*
                }
            }

            pub(super) fn read(attribute: u16, bytes: &[u8]) -> Option<Self> {
                match attribute {
                    $($attribute => Some(Self::$name($name::read(bytes))),)*
                    _ => None,
                }
            }

            pub(super) fn write(&self, zeroed: &mut [u8]) {
                match self {
                    $(Self::$name(message) => message.write(zeroed),)*
                }
            }
        }

        $(impl From<$name> for Message {
            fn from(message: $name) -> Self {
                Self::$name(message)
            }
        })*
    };
}

messages! {
    0x10 => Req,
    0x11 => Mra,
    0x12 => Rej,
    0x13 => Rep,
    0x14 => Rtu,
    0x15 => Dreq,
    0x16 => Drep,
    0x17 => SidrReq,
    0x18 => SidrRep,
    0x19 => Lap,
    0x1a => Apr,
}

layouts! {
    /// Asks for a connection.
    pub struct Req {
        local_id: u32 = 0,
        vendor_id: u32 = 5 bits 0..24,
        service_id: u64 = 8,
        local_guid: u64 = 16,
        local_qkey: u32 = 28,
        local_qpn: u32 = 32 bits 0..24,
        responder_resources: u8 = 35,
        local_eecn: u32 = 36 bits 0..24,
        initiator_depth: u8 = 39,
        remote_eecn: u32 = 40 bits 0..24,
        /// How long the receiver may take to answer: see [`timeout`].
        remote_response_timeout: u8 = 43 bits 0..5,
        transport: u8 = 43 bits 5..7,
        flow_control: bool = 43 bits 7..8,
        /// The first PSN that the sender expects to receive.
        starting_psn: u32 = 44 bits 0..24,
        /// How long the sender may take to answer: see [`timeout`].
        local_response_timeout: u8 = 47 bits 0..5,
        retry_count: u8 = 47 bits 5..8,
        partition: u16 = 48,
        /// See [`Req::path_payload`].
        path_mtu: u8 = 50 bits 0..4,
        rdc_exists: bool = 50 bits 4..5,
        rnr_retry_count: u8 = 50 bits 5..8,
        max_cm_retries: u8 = 51 bits 0..4,
        srq: bool = 51 bits 4..5,
        extended_transport: u8 = 51 bits 5..8,
        primary: Path = 52,
        alternate: Path = 96,
        ip: IpHeader = 140,
        private_data: [u8; 56] = 176,
    }

    /// A path in a [`Req`]. RoCEv2's GIDs are IP addresses, with IPv4 mapped into IPv6.
    pub struct Path {
        local_lid: u16 = 0,
        remote_lid: u16 = 2,
        local_gid: Ipv6Addr = 4,
        remote_gid: Ipv6Addr = 20,
        flow_label: u32 = 36 bits 0..20,
        packet_rate: u8 = 39 bits 2..8,
        traffic_class: u8 = 40,
        hop_limit: u8 = 41,
        service_level: u8 = 42 bits 0..4,
        subnet_local: bool = 42 bits 4..5,
        ack_timeout: u8 = 43 bits 0..5,
    }

    /// What librdmacm puts ahead of its user's private data (annex A11).
    pub struct IpHeader {
        version: u8 = 0,
        ip_version: u8 = 1 bits 0..4,
        source_port: u16 = 2,
        /// An IPv4 address is the last four bytes.
        source: Ipv6Addr = 4,
        destination: Ipv6Addr = 20,
    }

    /// "Message received": asks for more time to answer it.
    pub struct Mra {
        local_id: u32 = 0,
        remote_id: u32 = 4,
        /// One of [`subject`].
        subject: u8 = 8 bits 0..2,
        /// See [`timeout`].
        service_timeout: u8 = 9 bits 0..5,
        private_data: [u8; 222] = 10,
    }

    /// Rejects a connection, or gives up on one.
    pub struct Rej {
        local_id: u32 = 0,
        /// 0 if the sender has not learned it.
        remote_id: u32 = 4,
        /// One of [`subject`].
        subject: u8 = 8 bits 0..2,
        info_len: u8 = 9 bits 0..7,
        /// One of [`reason`].
        reason: u16 = 10,
        info: [u8; 72] = 12,
        private_data: [u8; 148] = 84,
    }

    /// Accepts a [`Req`].
    pub struct Rep {
        local_id: u32 = 0,
        remote_id: u32 = 4,
        local_qkey: u32 = 8,
        local_qpn: u32 = 12 bits 0..24,
        vendor_id_high: u8 = 15,
        local_eecn: u32 = 16 bits 0..24,
        vendor_id_middle: u8 = 19,
        /// The first PSN that the sender expects to receive.
        starting_psn: u32 = 20 bits 0..24,
        vendor_id_low: u8 = 23,
        responder_resources: u8 = 24,
        initiator_depth: u8 = 25,
        target_ack_delay: u8 = 26 bits 0..5,
        failover: u8 = 26 bits 5..7,
        flow_control: bool = 26 bits 7..8,
        rnr_retry_count: u8 = 27 bits 0..3,
        srq: bool = 27 bits 3..4,
        local_guid: u64 = 28,
        private_data: [u8; 196] = 36,
    }

    /// "Ready to use": confirms a [`Rep`].
    pub struct Rtu {
        local_id: u32 = 0,
        remote_id: u32 = 4,
        private_data: [u8; 224] = 8,
    }

    /// Ends a connection.
    pub struct Dreq {
        local_id: u32 = 0,
        remote_id: u32 = 4,
        remote_qpn: u32 = 8 bits 0..24,
        private_data: [u8; 220] = 12,
    }

    /// Confirms a [`Dreq`].
    pub struct Drep {
        local_id: u32 = 0,
        remote_id: u32 = 4,
        private_data: [u8; 224] = 8,
    }

    /// Asks about a service without connecting to it.
    pub struct SidrReq {
        request_id: u32 = 0,
        partition: u16 = 4,
        service_id: u64 = 8,
        ip: IpHeader = 16,
        private_data: [u8; 180] = 52,
    }

    /// Answers a [`SidrReq`].
    pub struct SidrRep {
        request_id: u32 = 0,
        status: u8 = 4,
        info_len: u8 = 5,
        vendor_id_high: u16 = 6,
        qpn: u32 = 8 bits 0..24,
        vendor_id_low: u8 = 11,
        service_id: u64 = 12,
        qkey: u32 = 20,
        info: [u8; 72] = 24,
        private_data: [u8; 136] = 96,
    }

    /// "Load alternate path", whose fields lie differently from a [`Path`]'s.
    pub struct Lap {
        local_id: u32 = 0,
        remote_id: u32 = 4,
        remote_qpn: u32 = 12 bits 0..24,
        remote_response_timeout: u8 = 15 bits 0..5,
        local_lid: u16 = 20,
        remote_lid: u16 = 22,
        local_gid: Ipv6Addr = 24,
        remote_gid: Ipv6Addr = 40,
        flow_label: u32 = 56 bits 0..20,
        traffic_class: u8 = 59,
        hop_limit: u8 = 60,
        packet_rate: u8 = 61 bits 2..8,
        service_level: u8 = 62 bits 0..4,
        subnet_local: bool = 62 bits 4..5,
        ack_timeout: u8 = 63 bits 0..5,
        private_data: [u8; 168] = 64,
    }

    /// Answers a [`Lap`].
    pub struct Apr {
        local_id: u32 = 0,
        remote_id: u32 = 4,
        info_len: u8 = 8,
        status: u8 = 9,
        info: [u8; 72] = 12,
        private_data: [u8; 148] = 84,
    }
}

impl Req {
    pub const RC: u8 = 0;
    pub const UC: u8 = 1;

    /// The size at which the sender's NIC cuts messages into packets. InfiniBand numbers its MTUs
    /// as SwitchML does its sizes, but has none of 128 bytes.
    pub fn path_payload(&self) -> Option<PayloadSize> {
        PayloadSize::from_code(self.path_mtu.into()).filter(|&size| size != PayloadSize::MIN)
    }
}

impl Rep {
    pub const FAILOVER_UNSUPPORTED: u8 = 1;
}

impl SidrRep {
    pub const VALID: u8 = 0;
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECTED: u8 = 2;
    /// Linux takes no other from a librdmacm service.
    pub const RDMA_CM_QKEY: u32 = 0x0123_4567;
}

impl Apr {
    pub const INVALID_ID: u8 = 1;
    pub const UNSUPPORTED: u8 = 2;
}

/// The message that an [`Mra`] or a [`Rej`] is about.
pub mod subject {
    pub const REQ: u8 = 0;
    pub const REP: u8 = 1;
    pub const OTHER: u8 = 2;
}

/// Why a [`Rej`] was sent (12.6.7.2). librdmacm gives this as the event's status.
pub mod reason {
    pub const NO_RESOURCES: u16 = 3;
    pub const TIMEOUT: u16 = 4;
    pub const INVALID_SERVICE_ID: u16 = 8;
    pub const INVALID_TRANSPORT: u16 = 9;
    pub const STALE_CONNECTION: u16 = 10;
    pub const INVALID_MTU: u16 = 26;
    pub const CONSUMER: u16 = 28;
    pub const INVALID_CLASS_VERSION: u16 = 31;
}

/// The time that a five-bit timeout field stands for.
pub fn timeout(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << (exponent & 31))
}
