//! How ranks meet if their program can pass a few bytes among them.

use std::{io, net::SocketAddr};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use swml_wire::native;
use swml_worker_core::{Error, failed_to, membership::Name};

use super::Worker;
use crate::{control::MeetingPoint, options::Options, sys::networks};

/// This leaves room for nine addresses of IPv4, or two of each version.
const MAX_LABEL_LEN: usize = 64;

/// What each rank tells the others. It fits into one of NCCL's handles.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    /// It is 0 if the rank cannot join.
    version: u8,
    has_daemon: u8,
    embeds: u8,
    len: u8,
    rank: u16,
    port: u16,
    nonce: u64,
    /// `len` bytes of the rank's addresses, each with the length of its prefix, and then the job's
    /// label up to a zero.
    details: [[u8; 4]; 28],
}

/// The first half of joining through the program's own all-gather or store.
///
/// Each rank makes one, passes its [card](Introduction::card) to all others, and
/// [joins](Introduction::join) with all cards. The ranks draw their job's name in that way, and it
/// forms as soon as all are there. If it embeds shares, rank 0 opens a meeting point.
pub struct Introduction {
    card: Card,
    /// A rank that cannot join still hands its card out, so that the others do not wait for it.
    prepared: Result<(Option<MeetingPoint>, Options), Error>,
}

impl Worker {
    /// Joins through the program's own all-gather, and so needs no name and no address. That gets
    /// this rank's bytes, and returns those of all ranks in rank order. See [`Introduction`].
    pub fn join_through(
        options: &Options,
        label: &str,
        all_gather: impl FnOnce(&[u8]) -> io::Result<Vec<u8>>,
    ) -> Result<Self, Error> {
        let introduction = Introduction::new(options, label);
        let cards = all_gather(introduction.card());
        introduction.join(&cards.map_err(failed_to("meet through the program's all-gather"))?)
    }
}

impl Introduction {
    /// A daemon lists the job under `label`, unless the option `job` or `SWML_JOB` has a name.
    pub fn new(options: &Options, label: &str) -> Self {
        let mut card = Card::zeroed();
        (card.rank, card.nonce) = (options.rank as u16, swml_io::random());
        let prepared = options.completed().and_then(|it| Ok((card.fill(&it, label)?, it)));
        Self { card, prepared }
    }

    /// For a rank that cannot even make its options. Its card tells the others, and it gets `error`.
    pub fn failed(rank: usize, error: Error) -> Self {
        Self { card: Card { rank: rank as u16, ..Card::zeroed() }, prepared: Err(error) }
    }

    /// The 128 bytes that every other rank must get.
    pub fn card(&self) -> &[u8] {
        bytemuck::bytes_of(&self.card)
    }

    /// Says why this rank cannot join, if that is known already.
    pub fn check(&self) -> Result<(), &Error> {
        self.prepared.as_ref().map(drop)
    }

    /// Joins the job. `cards` has those of all ranks, in rank order.
    pub fn join(self, cards: &[u8]) -> Result<Worker, Error> {
        self.join_unless(cards, || false)
    }

    /// As [`Introduction::join`], with `should_stop` as for [`Worker::join_unless`].
    pub fn join_unless(
        self,
        cards: &[u8],
        should_stop: impl FnMut() -> bool,
    ) -> Result<Worker, Error> {
        let (meeting_point, mut options) = self.prepared?;
        let cards = self.card.check(cards, options.workers)?;
        let first = &cards[0];
        // A rendezvous that was given is the launch's rank 0, which a subgroup may lack.
        options.rendezvous = Some(String::new());
        if first.port != 0 {
            let ips = networks::meeting_addresses(&Vec::from_iter(cards.iter().map(Card::nets)));
            let addresses = ips.iter().map(|ip| format!("{},", SocketAddr::new(*ip, first.port)));
            options.rendezvous = Some(addresses.collect());
        }
        (options.job, options.is_introduced) = (Some(first.name()), true);
        Worker::join_with(options, meeting_point, should_stop)
    }
}

impl Card {
    /// Rank 0 of a job that embeds shares opens a meeting point here.
    fn fill(&mut self, options: &Options, label: &str) -> Result<Option<MeetingPoint>, Error> {
        let has_daemon = !Name::parse_list(&options.controller, 0)?.is_empty();
        let room = size_of_val(&self.details);
        if !(has_daemon || options.embed) {
            return Err(options.nowhere());
        }
        // The card must tell the others of a bad interface, and for that any peer will do.
        let attach = || options.attachment_to_loopback().map(|(it, _)| it.ip);
        let chosen_ip = options.interface.is_some().then(attach).transpose()?.or(options.ip);
        let label = if has_daemon { options.chosen_job().unwrap_or(label) } else { "" };
        let label = &label.as_bytes()[..label.floor_char_boundary(MAX_LABEL_LEN)];
        let mut nets = networks::outward_nets();
        if let Some(ip) = chosen_ip {
            let known = nets.iter().copied().find(|net| net.addr() == ip);
            nets = vec![known.unwrap_or(ip.into())];
        }
        let nets = networks::pack(nets, room - label.len());
        self.details.as_flattened_mut()[..nets.len() + label.len()]
            .copy_from_slice(&[&nets, label].concat());
        self.len = nets.len() as u8;

        let open = || MeetingPoint::open_on(0, &self.name(), has_daemon);
        let meeting_point = (options.rank == 0 && options.embed).then(open).transpose()?;
        self.port = meeting_point.as_ref().map_or(0, |it| it.port);
        self.version = native::VERSION as u8;
        (self.has_daemon, self.embeds) = (has_daemon.into(), options.embed.into());
        Ok(meeting_point)
    }

    /// The addresses, and what follows them.
    fn details(&self) -> (&[u8], &[u8]) {
        self.details.as_flattened().split_at_checked(self.len.into()).unwrap_or_default()
    }

    fn nets(&self) -> Vec<IpNet> {
        networks::unpack(self.details().0)
    }

    fn name(&self) -> String {
        let label = String::from_utf8_lossy(self.details().1);
        let label = Some(label.trim_end_matches('\0')).filter(|it| !it.is_empty());
        format!("{}-{:016x}", label.unwrap_or("job"), self.nonce)
    }

    /// Returns the cards, if all fit this one.
    fn check(&self, cards: &[u8], workers: usize) -> Result<Vec<Self>, Error> {
        let read = cards.chunks_exact(size_of::<Self>()).map(bytemuck::pod_read_unaligned);
        let all: Vec<Self> = read.collect();
        let garbled = Error::Invalid(format!(
            "the all-gather must give the bytes of each of the {workers} ranks, in rank order"
        ));
        if all.get(usize::from(self.rank)).is_none_or(|own| own.nonce != self.nonce) {
            return Err(garbled);
        }
        let differs = |it| format!("{it} differs between the ranks: give all the same setting");
        for (rank, &Self { version, has_daemon, embeds, .. }) in all.iter().enumerate() {
            return Err(match version {
                0 => Error::JobEnded(format!("rank {rank} cannot join: its own error says why")),
                _ if version != self.version => Error::Refused(format!(
                    "this rank speaks version {} of swml's protocol, and rank {rank} version \
                     {version}: install the same release on both",
                    self.version
                )),
                _ if has_daemon != self.has_daemon => Error::Invalid(differs("SWML_CONTROLLER")),
                _ if embeds != self.embeds => Error::Invalid(differs("SWML_EMBED")),
                _ => continue,
            });
        }
        let is_in_order = all.iter().map(|card| usize::from(card.rank)).eq(0..workers);
        if is_in_order { Ok(all) } else { Err(garbled) }
    }
}
