//! A [`Filter`] as a program for a machine with one register. The `af-xdp` back end encodes it as
//! eBPF, and `af-packet` as classic BPF, so that both take the same frames.

use std::net::{IpAddr, Ipv4Addr};

use swml_wire::{Ethernet, Ipv4, roce, switchml};

use crate::Filter;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Loads a big-endian field. A frame that ends before it is left to the kernel.
    Load(Field),
    /// Makes later loads read past a VLAN tag.
    SkipTag,
    And(u32),
    JumpIf(u32, Label),
    JumpUnless(u32, Label),
    Mark(Label),
    Take,
    Leave,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Label {
    Untagged,
    NotArp,
    NotIpv4,
    NotCm,
    ForQueuePair,
    CmRequest,
    Ours,
    NotOurs,
}

/// A place in an untagged frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub offset: u16,
    pub len: u16,
}

const fn field(offset: u16, len: u16) -> Field {
    Field { offset, len }
}

const NETWORK: u16 = Ethernet::HEADER_LEN as u16;
const UDP: u16 = NETWORK + Ipv4::HEADER_LEN as u16;
const BTH: u16 = UDP + 8;
const MAD: u16 = BTH + roce::BTH_LEN as u16 + 8;
const CM_MESSAGE: u16 = MAD + 24;

const ETHER_TYPE: Field = field(12, 2);
const ARP_TARGET_IP: Field = field(NETWORK + 24, 4);
const IP_VERSION_AND_LEN: Field = field(NETWORK, 1);
const IP_FRAGMENT: Field = field(NETWORK + 6, 2);
const IP_PROTOCOL: Field = field(NETWORK + 9, 1);
const IP_DESTINATION: Field = field(NETWORK + 16, 4);
const IPV6_DESTINATION_END: Field = field(NETWORK + 36, 4);
const UDP_DESTINATION: Field = field(UDP + 2, 2);
const BTH_OPCODE: Field = field(BTH, 1);
const BTH_QPN: Field = field(BTH + 4, 4);
const MAD_CLASS: Field = field(MAD + 1, 1);
const MAD_ATTRIBUTE: Field = field(MAD + 16, 2);
const CM_REMOTE_ID_PREFIX: Field = field(CM_MESSAGE + 4, 2);
const CM_SERVICE_PORT: Field = field(CM_MESSAGE + 14, 2);

/// The bits that an IPv6 address shares with the group in which neighbours ask for it.
const SOLICITED_NODE_MASK: u32 = 0xff_ffff;
/// More would not fit a classic BPF program within a socket's default memory.
const MAX_HOST_ADDRESSES: usize = 128;
const FRAGMENT_OFFSET_MASK: u32 = 0x1fff;
const TRANSPORT_MASK: u32 = 0xe0;
const TRANSPORT_UC: u32 = 0x20;
const CLASS_CM: u32 = 7;
const ATTRIBUTE_REQ: u32 = 0x10;
const ATTRIBUTE_SIDR_REQ: u32 = 0x17;

use Label::*;
use Step::*;

pub fn steps(filter: &Filter) -> Vec<Step> {
    let checks = match filter {
        Filter::Everything => return vec![Take],
        Filter::Sockets { .. } => return vec![Leave],
        Filter::AllExcept(addresses) => all_except(addresses),
        Filter::OwnAddress { ip, .. } => own_address(*ip),
        Filter::SharedAddress { ip, cm_ports, .. } => shared_address(*ip, cm_ports),
    };
    let tag =
        [Load(ETHER_TYPE), JumpUnless(Ethernet::VLAN.into(), Untagged), SkipTag, Mark(Untagged)];
    [&tag[..], &checks, &[Mark(NotOurs), Leave, Mark(Ours), Take]].concat()
}

fn all_except(addresses: &[IpAddr]) -> Vec<Step> {
    let (mut ipv4, mut ipv6) = (Vec::new(), Vec::new());
    for address in addresses.iter().take(MAX_HOST_ADDRESSES) {
        match address {
            IpAddr::V4(ip) => ipv4.push(JumpIf(ip.to_bits(), NotOurs)),
            IpAddr::V6(ip) => ipv6.push(JumpIf(ip.to_bits() as u32 & SOLICITED_NODE_MASK, NotOurs)),
        }
    }
    [
        &[Load(ETHER_TYPE), JumpUnless(Ethernet::ARP.into(), NotArp), Load(ARP_TARGET_IP)][..],
        &ipv4,
        &[Take, Mark(NotArp), JumpUnless(Ethernet::IPV4.into(), NotIpv4), Load(IP_DESTINATION)],
        &ipv4,
        &[Take, Mark(NotIpv4), JumpUnless(Ethernet::IPV6.into(), Ours), Load(IPV6_DESTINATION_END)],
        &[And(SOLICITED_NODE_MASK)],
        &ipv6,
        &[Take],
    ]
    .concat()
}

fn own_address(ip: Ipv4Addr) -> Vec<Step> {
    vec![
        Load(ETHER_TYPE),
        JumpUnless(Ethernet::ARP.into(), NotArp),
        Load(ARP_TARGET_IP),
        JumpIf(ip.into(), Ours),
        Leave,
        Mark(NotArp),
        JumpUnless(Ethernet::IPV4.into(), NotOurs),
        Load(IP_DESTINATION),
        JumpIf(ip.into(), Ours),
    ]
}

fn shared_address(ip: Ipv4Addr, cm_ports: &[u16]) -> Vec<Step> {
    let (first_port, last_port) = switchml::PORTS.into_inner();
    let mut steps = vec![
        Load(ETHER_TYPE),
        JumpUnless(Ethernet::IPV4.into(), NotOurs),
        Load(IP_DESTINATION),
        JumpUnless(ip.into(), NotOurs),
        Load(IP_PROTOCOL),
        JumpUnless(Ipv4::UDP.into(), NotOurs),
        Load(IP_VERSION_AND_LEN),
        JumpUnless(0x45, NotOurs),
        // A first fragment has ports, and is taken so that the switch can count it.
        Load(IP_FRAGMENT),
        And(FRAGMENT_OFFSET_MASK),
        JumpUnless(0, NotOurs),
        Load(UDP_DESTINATION),
        And((!(first_port ^ last_port)).into()),
        JumpIf(first_port.into(), Ours),
        Load(UDP_DESTINATION),
        JumpUnless(roce::PORT.into(), NotOurs),
        Load(BTH_OPCODE),
        JumpUnless(roce::opcode::UD_SEND_ONLY.into(), NotCm),
        Load(BTH_QPN),
        And(roce::MASK_24),
        JumpUnless(roce::CM_QPN, NotOurs),
        Load(MAD_CLASS),
        JumpUnless(CLASS_CM, NotOurs),
        Load(MAD_ATTRIBUTE),
        JumpIf(ATTRIBUTE_REQ, CmRequest),
        JumpIf(ATTRIBUTE_SIDR_REQ, CmRequest),
        Load(CM_REMOTE_ID_PREFIX),
        JumpIf(roce::CM_ID_PREFIX.into(), Ours),
        Leave,
        Mark(NotCm),
        JumpIf(roce::opcode::CNP.into(), ForQueuePair),
        And(TRANSPORT_MASK),
        JumpUnless(TRANSPORT_UC, NotOurs),
        Mark(ForQueuePair),
        Load(BTH_QPN),
        And(roce::SwitchQpn::MARK),
        JumpUnless(0, Ours),
        Leave,
        Mark(CmRequest),
        Load(CM_SERVICE_PORT),
    ];
    steps.extend(cm_ports.iter().map(|&port| JumpIf(port.into(), Ours)));
    steps
}

/// Encodes each step with `encode`, which gets a function that gives the number of instructions
/// between the end of that step and a label. The length of an encoding must not depend on it.
pub fn assemble<I>(
    steps: &[Step],
    encode: impl Fn(Step, &dyn Fn(Label) -> usize) -> Vec<I>,
) -> Vec<I> {
    let lens: Vec<usize> = steps.iter().map(|&step| encode(step, &|_| 0).len()).collect();
    let encode_at = |(at, &step): (usize, &Step)| {
        encode(step, &|label| {
            let mark = steps.iter().position(|&step| step == Mark(label));
            lens[at + 1..mark.expect("every label is marked")].iter().sum()
        })
    };
    steps.iter().enumerate().flat_map(encode_at).collect()
}
