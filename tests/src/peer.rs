//! A raw socket, with which a test plays whatever is at the far end of a cable.

use std::{
    io::IoSliceMut,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    time::Duration,
};

use nix::{
    getsockopt_impl,
    ifaddrs::getifaddrs,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    setsockopt_impl, sockopt_impl,
    sys::socket::{
        self, AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockProtocol, SockType,
        sockopt,
    },
};

use crate::{Netns, TIMEOUT};

const PACKET_IGNORE_OUTGOING: i32 = 23;

sockopt_impl!(AuxiliaryData, Both, libc::SOL_PACKET, libc::PACKET_AUXDATA, bool);
sockopt_impl!(IgnoreOutgoing, Both, libc::SOL_PACKET, PACKET_IGNORE_OUTGOING, bool);

/// Sends any frame on an interface, and sees every frame that arrives there.
pub struct Peer {
    socket: OwnedFd,
}

impl Peer {
    pub fn open(netns: &Netns, interface: &str) -> Self {
        netns.run(|| {
            let (family, flags) = (AddressFamily::Packet, SockFlag::SOCK_CLOEXEC);
            let socket =
                socket::socket(family, SockType::Raw, flags, SockProtocol::EthAll).unwrap();
            socket::setsockopt(&socket, AuxiliaryData, &true).unwrap();
            socket::setsockopt(&socket, IgnoreOutgoing, &true).unwrap();
            socket::setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20)).unwrap();
            let address = getifaddrs()
                .unwrap()
                .filter(|entry| entry.interface_name == interface)
                .find_map(|entry| entry.address?.as_link_addr().copied());
            socket::bind(socket.as_raw_fd(), &address.expect("no such interface")).unwrap();
            let peer = Self { socket };
            // Until it was bound, the socket listened to every interface.
            while peer.receive_within(Duration::ZERO).is_some() {}
            peer
        })
    }

    #[track_caller]
    pub fn send(&self, frame: &[u8]) {
        self.try_send(frame).expect("the link did not take a frame");
    }

    pub fn try_send(&self, frame: &[u8]) -> nix::Result<()> {
        let send = || socket::send(self.socket.as_raw_fd(), frame, MsgFlags::empty()).map(drop);
        // The kernel reports ENETDOWN once more after the interface has come back.
        send().or_else(|error| if error == nix::Error::ENETDOWN { send() } else { Err(error) })
    }

    /// The next frame, with its VLAN tag.
    #[track_caller]
    pub fn receive(&self) -> Vec<u8> {
        self.receive_within(TIMEOUT).expect("no frame came")
    }

    pub fn receive_within(&self, timeout: Duration) -> Option<Vec<u8>> {
        let mut waiting = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        if poll(&mut waiting, PollTimeout::try_from(timeout).unwrap()).unwrap() == 0 {
            return None;
        }
        let mut buffer = [0; 1 << 14];
        let mut parts = [IoSliceMut::new(&mut buffer)];
        let mut control = nix::cmsg_space!(libc::tpacket_auxdata);
        let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::empty());
        let message = match socket::recvmsg::<()>(socket, &mut parts, Some(&mut control), flags) {
            // The kernel reports this once, after the interface has been down.
            Err(nix::Error::ENETDOWN) => return self.receive_within(timeout),
            outcome => outcome.unwrap(),
        };
        let (len, tag) = (message.bytes, message.cmsgs().unwrap().find_map(stripped_tag));
        let mut frame = buffer[..len].to_vec();
        frame.splice(12..12, tag.into_iter().flatten());
        Some(frame)
    }
}

/// The kernel takes a frame's VLAN tag out, and reports it in a `tpacket_auxdata`.
fn stripped_tag(message: ControlMessageOwned) -> Option<[u8; 4]> {
    let ControlMessageOwned::Unknown(message) = message else { return None };
    let data = message.data_bytes;
    let status = u32::from_ne_bytes(*data.first_chunk()?);
    let [high, low] = u16::from_ne_bytes([data[16], data[17]]).to_be_bytes();
    (status & libc::TP_STATUS_VLAN_VALID != 0).then_some([0x81, 0x00, high, low])
}
