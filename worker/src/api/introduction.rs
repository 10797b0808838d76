//! How ranks meet if their program can pass a few bytes among them.

use std::net::Ipv4Addr;

use bytemuck::{Pod, Zeroable};
use swml_wire::native;
use swml_worker_core::Error;

use super::Worker;
use crate::{control::MeetingPoint, options::Options};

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
    /// From rank 0, `len` bytes: the job's label if it has a daemon, and else its own addresses.
    details: [[u8; 4]; 28],
}

/// The first half of joining through the program's own all-gather or store.
///
/// Each rank makes one, passes its [card](Introduction::card) to all others, and
/// [joins](Introduction::join) with all cards. The ranks draw their job's name in that way, and it
/// forms as soon as all are there. Without a daemon, rank 0 opens a meeting point.
pub struct Introduction {
    card: Card,
    /// A rank that cannot join still hands its card out, so that the others do not wait for it.
    prepared: Result<(Options, Option<MeetingPoint>), Error>,
}

impl Introduction {
    /// The job's name begins with `label`, unless the option `job` or `SWML_JOB` has one.
    pub fn new(options: &Options, label: &str) -> Self {
        let mut card =
            Card { rank: options.rank as u16, nonce: swml_io::random(), ..Card::zeroed() };
        let prepared = options.completed().and_then(|options| {
            let has_daemon = !options.controller.is_empty();
            if !(has_daemon || options.embed) {
                return Err(options.nowhere());
            }
            let open = || MeetingPoint::open(&card.name(""));
            let meeting_point = (options.rank == 0 && !has_daemon).then(open).transpose()?;
            let label = options.chosen_job().unwrap_or(label);
            let details: Vec<_> = match &meeting_point {
                Some(point) => {
                    card.port = point.port;
                    let chosen = options.ip.as_ref().map(std::slice::from_ref);
                    chosen
                        .unwrap_or(&point.ips)
                        .iter()
                        .take(card.details.len())
                        .flat_map(Ipv4Addr::octets)
                        .collect()
                }
                None => label[..label.floor_char_boundary(size_of_val(&card.details) - 1)].into(),
            };
            card.details.as_flattened_mut()[..details.len()].copy_from_slice(&details);
            (card.version, card.len) = (native::VERSION as u8, details.len() as u8);
            (card.has_daemon, card.embeds) = (has_daemon.into(), options.embed.into());
            Ok((options, meeting_point))
        });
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
        let (mut options, meeting_point) = self.prepared?;
        let first = self.card.check(cards, options.workers)?;
        let details = first.details.as_flattened().get(..first.len.into()).unwrap_or_default();
        if first.has_daemon == 0 {
            let ips = details.as_chunks::<4>().0.iter().map(|&ip| Ipv4Addr::from(ip).to_string());
            // A rendezvous names rank 0's host, but only the card knows the port.
            let given =
                options.rendezvous.as_ref().and_then(|it| it.split(':').next().map(String::from));
            let hosts = given.map_or_else(|| ips.collect(), |host| vec![host]);
            let addresses: Vec<_> =
                hosts.iter().map(|host| format!("{host}:{}", first.port)).collect();
            options.controller = addresses.join(",");
        }
        let label =
            if first.has_daemon == 0 { "".into() } else { String::from_utf8_lossy(details) };
        (options.job, options.is_introduced) = (Some(first.name(&label)), true);
        Worker::join_with(options, meeting_point, should_stop)
    }
}

impl Card {
    fn name(&self, label: &str) -> String {
        format!("{}-{:016x}", if label.is_empty() { "job" } else { label }, self.nonce)
    }

    /// Returns rank 0's card, if all fit this one.
    fn check(&self, cards: &[u8], workers: usize) -> Result<Self, Error> {
        let read = cards.chunks_exact(size_of::<Self>()).map(bytemuck::pod_read_unaligned);
        let all: Vec<Self> = read.collect();
        let is_in_order = all.iter().map(|card| usize::from(card.rank)).eq(0..workers);
        if !is_in_order || all[usize::from(self.rank)].nonce != self.nonce {
            return Err(Error::Invalid(format!(
                "the all-gather must give the bytes of each of the {workers} ranks, in rank order"
            )));
        }
        for &Self { version, has_daemon, embeds, rank, .. } in &all {
            let differs = |what| {
                Error::Invalid(format!("{what} differs between the ranks: give all the same"))
            };
            return Err(match version {
                0 => Error::JobEnded(format!("rank {rank} cannot join: its own error says why")),
                _ if version != self.version => Error::Refused(format!(
                    "this rank speaks version {} of swml's protocol, and rank {rank} version \
                     {version}: install the same release on both",
                    self.version
                )),
                _ if has_daemon != self.has_daemon => differs("SWML_CONTROLLER"),
                _ if embeds != self.embeds => differs("SWML_EMBED"),
                _ => continue,
            });
        }
        Ok(all[0])
    }
}
