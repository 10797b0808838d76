//! Weighs the evidence against one rank of a running job.

use std::net::IpAddr;

use swml_control::LaunchSnapshot;
use swml_membership::Silence;
use swml_switch::{MemberCounters, Nanos, RankReading, Setback, Streak, Verdict};
use swml_wire::{Transport, native, roce, switchml};

use super::Diagnosis;
use crate::report::{Cause, Format, MissingRank, Worker, seconds};

/// A rank repeats every second that it has no answer, so after this many it no longer says so.
pub(super) const COMPLAINT_LIFETIME: f64 = 2.5;

/// A cause, and the words for it.
pub(super) struct Finding {
    pub cause: Cause,
    reason: Option<Verdict>,
    pub explanation: String,
}

impl Finding {
    pub fn new(cause: Cause, explanation: impl Into<String>) -> Self {
        Self { cause, reason: None, explanation: explanation.into() }
    }

    pub fn dropped(verdict: Verdict, counters: &MemberCounters) -> Self {
        let (name, count, help) = (verdict.name(), counters.verdicts[verdict], verdict.help());
        let text = format!("frames dropped as {name} ({count} so far). {help}");
        Self { reason: Some(verdict), ..Self::new(Cause::FramesDropped, text) }
    }

    pub fn left(why: &str) -> Self {
        Self::new(Cause::Left, format!("has left, since {}.", why.trim_end_matches('.')))
    }

    pub fn of(self, rank: usize, ip: Option<IpAddr>, waiting_seconds: f64) -> MissingRank {
        let (cause, reason) = (self.cause, self.reason.map(|verdict| verdict.name().into()));
        MissingRank { rank, ip, waiting_seconds, cause, reason, explanation: self.explanation }
    }
}

pub(super) fn udp_ports(transport: Transport) -> String {
    match transport {
        Transport::Udp => format!("ports {} to {}", switchml::PORTS.start(), switchml::PORTS.end()),
        Transport::Roce => format!("port {}", roce::PORT),
    }
}

/// A rank that has joined.
pub(super) struct Rank<'a> {
    pub diagnosis: &'a Diagnosis<'a>,
    pub launch: &'a LaunchSnapshot,
    pub reading: &'a RankReading,
    pub worker: &'a Worker,
}

impl Rank<'_> {
    /// Explains a rank that the job has waited for since then.
    pub fn explain_absence(&self, since: Nanos) -> Finding {
        let counters = &self.reading.counters;
        let dropped = counters.last_drop.filter(|&(time, verdict)| match verdict {
            // A healthy rank has some of these. One that has been restarted has nothing else.
            Verdict::LateDuplicate => time >= since && Some(time) == counters.last_heard,
            _ => time >= since || Some(time) == counters.last_heard,
        });
        (self.worker.left.as_deref().map(Finding::left))
            .or_else(|| Some(self.diagnosis.outage_of(self.reading)?.1))
            .or_else(|| Some(self.setbacks()?.1))
            .or_else(|| dropped.map(|(_, verdict)| Finding::dropped(verdict, counters)))
            .or_else(|| Some(self.complaint()?.1))
            .or_else(|| self.translation())
            .unwrap_or_else(|| self.silence())
    }

    /// If no slot lacks the rank and yet it is stuck, returns for how many seconds, and why.
    pub fn struggle(&self) -> Option<(f64, Finding)> {
        let (spec, is_any_slot_open) = (&self.launch.spec, self.launch.reading.unfinished_sets > 0);
        // Waiting for another rank, it resends a whole message, parts of which have their results.
        if self.worker.left.is_some() || (is_any_slot_open && spec.packets_per_message > 1) {
            return None;
        }
        let progress = self.launch.reading.last_progress.unwrap_or_default();
        match self.setbacks() {
            Some((Streak { since, last, .. }, finding)) => {
                Some((seconds(last.saturating_sub(since.max(progress))), finding))
            }
            None => self.complaint().filter(|_| !is_any_slot_open),
        }
    }

    /// Finds that the rank keeps sending what gets it nowhere.
    fn setbacks(&self) -> Option<(Streak, Finding)> {
        let counters = &self.reading.counters;
        let streak = [counters.dropping, counters.asking].into_iter().flatten().find(|streak| {
            streak.persists(self.diagnosis.snapshot.time)
                && streak.latest != Setback::Dropped(Verdict::LateDuplicate)
        })?;
        let finding = match streak.latest {
            Setback::Dropped(verdict) => Finding::dropped(verdict, counters),
            Setback::ResultLost => Finding::new(
                Cause::ResultsLost,
                format!(
                    "results do not arrive, since the same ones are asked for again and again. {}",
                    self.path("The way back", "from")
                ),
            ),
            Setback::DataLost => Finding::new(
                Cause::Querying,
                format!(
                    "its queries arrive, but no data does, so its path may have begun to drop long \
                     packets. {}",
                    self.path("It", "to")
                ),
            ),
        };
        Some((streak, finding))
    }

    /// Finds that the rank says it is in a call, although nothing comes from it.
    fn complaint(&self) -> Option<(f64, Finding)> {
        let &Silence { since, until, ref account } =
            self.launch.silences[self.worker.rank].as_ref()?;
        // Its last packets may have arrived just after its last answer.
        let is_heard = self.reading.counters.last_heard > Some(since + (until - since) / 4);
        if is_heard || !account.is_empty() || self.diagnosis.ago(until) > COMPLAINT_LIFETIME {
            return None;
        }
        let text = format!(
            "in a call and without an answer, by its own account, but none of its packets \
             arrives. {}{}",
            self.path("The path", "to"),
            self.other_shares()
        );
        Some((self.diagnosis.ago(since), Finding::new(Cause::PathBlocked, text)))
    }

    /// Finds that its packets come from where its registration did, which it did not register.
    fn translation(&self) -> Option<Finding> {
        let origin = self.launch.members[self.worker.rank].as_ref()?.origin?;
        let mut strangers = self.diagnosis.unknown_workers(self.launch);
        let is_translated =
            self.worker.last_heard_seconds.is_none() && strangers.any(|ip| ip == origin);
        let text = format!(
            "sends from {origin}, which is not the address that it registered, so its frames are \
             dropped as unknown_worker. NAT is in the way, or worker_ip in its switchml.cfg is \
             wrong. Give it a route without NAT, or use swml's own worker library."
        );
        is_translated.then(|| Finding::new(Cause::OtherAddress, text))
    }

    fn silence(&self) -> Finding {
        let (worker, address) = (self.worker, self.diagnosis.status.address);
        let is_named = worker.job.name.is_some();
        let Some(silence) = worker.last_heard_seconds.filter(|_| worker.traffic.rx_packets > 0)
        else {
            let text = if is_named {
                "has joined, but has sent no data yet. It has not reached its first call.".into()
            } else {
                format!(
                    "registered but never heard from. Unless it has yet to make a call, check that \
                     it sends from the IP that it registered, to MAC {}. {}",
                    address.mac,
                    self.path("The path", "to and from")
                )
            };
            return Finding::new(Cause::NeverHeard, text + self.other_shares());
        };
        let stale_timers = match self.reading.counters.verdicts[Verdict::StaleTimer] {
            0 => String::new(),
            count => format!(
                " The daemon has dropped {count} of its packets as stale_timer: a stock worker \
                 cannot repair a loss in a call's first window."
            ),
        };
        // A rank's last frame can come a little after the first that it leaves unanswered.
        if silence < self.diagnosis.stall_after / 2.0 {
            let text =
                format!("last heard {silence:.1} s ago, but not yet on the slots that wait.");
            return Finding::new(Cause::Behind, text + &stale_timers);
        }
        let guess = if is_named {
            "It is still in the job, so it is computing or stopped."
        } else {
            "It has crashed, is still computing, or waits for a lost packet."
        };
        let text = format!("gone silent, last heard {silence:.1} s ago. {guess}");
        Finding::new(Cause::GoneSilent, text + &stale_timers + self.other_shares())
    }

    /// Says what a path must carry in a `direction`, as seen from the switch.
    fn path(&self, subject: &str, direction: &str) -> String {
        let (spec, switch) =
            (&self.launch.spec, self.diagnosis.snapshot.address_for(self.worker.ip));
        let overhead = match Format::of(spec) {
            Format::Native => native::overhead(self.worker.ip),
            Format::Tofino => spec.transport.overhead(),
        };
        let mtu = match spec.payload() {
            Some(payload) => format!("at least {}", payload + overhead),
            None => format!("{overhead} more than the payload"),
        };
        format!(
            "{subject} must carry UDP {direction} {switch}, {}, with an MTU of {mtu}. A firewall \
             may be in the way.",
            udp_ports(spec.transport)
        )
    }

    fn other_shares(&self) -> &'static str {
        match self.launch {
            LaunchSnapshot { embeds: true, .. } => {
                " Or it waits for another share, or for another rank on its host."
            }
            LaunchSnapshot { share: ..1.0, .. } => " Or it waits for another of the job's daemons.",
            _ => "",
        }
    }
}
