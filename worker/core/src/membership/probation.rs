//! Keeps a share that fails again and again out for longer each time, since each failure is a stall.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::Destination;

/// A share must be back for this long after its second failure, and twice as long after each further.
const FIRST_WAIT: Duration = Duration::from_secs(2);
const MAX_WAIT: Duration = Duration::from_secs(600);
/// Its failures are forgotten once it has served for this long.
const FORGET_AFTER: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Record {
    failures: u32,
    admitted_at: Duration,
    /// Whether it has to wait before it is admitted again.
    is_suspect: bool,
    /// While it is back and kept out, this is until when.
    out_until: Option<Duration>,
}

/// A restarted daemon is another share, so records go by address.
#[derive(Default)]
pub(super) struct Probation(BTreeMap<SocketAddr, Record>);

impl Probation {
    /// Returns the `usable` shares that the job should use, given those that it does.
    pub fn admit<'a>(
        &mut self,
        usable: &[&'a Destination],
        current: &[Destination],
        now: Duration,
    ) -> Vec<&'a Destination> {
        let is_new = |share: &Destination| current.iter().all(|it| it.id != share.id);
        for (address, record) in &mut self.0 {
            let back =
                usable.iter().find(|it| it.address == *address && is_new(it) && record.is_suspect);
            record.out_until = back.map(|share| {
                record.out_until.unwrap_or_else(|| {
                    let wait = (FIRST_WAIT * (1 << (record.failures - 2).min(16))).min(MAX_WAIT);
                    tracing::info!(
                        "{share} has failed {} times, and is kept out for {wait:?}",
                        record.failures
                    );
                    now + wait
                })
            });
        }
        let is_out = |share: &Destination| {
            self.0.get(&share.address).is_some_and(|it| it.out_until > Some(now))
        };
        let admitted: Vec<_> = usable.iter().copied().filter(|share| !is_out(share)).collect();
        // Any share is better than none.
        if admitted.is_empty() { usable.into() } else { admitted }
    }

    /// A share that leaves because it is `draining` has not failed.
    pub fn note_plan(
        &mut self,
        next: &[&Destination],
        current: &[Destination],
        draining: &[u64],
        now: Duration,
    ) {
        let has_failed = |it: &&Destination| {
            !draining.contains(&it.id) && next.iter().all(|next| next.id != it.id)
        };
        for share in current.iter().filter(has_failed) {
            let record = self.0.entry(share.address).or_default();
            let is_recent = now < record.admitted_at + FORGET_AFTER;
            record.failures = if is_recent { record.failures + 1 } else { 1 };
            record.is_suspect = record.failures > 1;
        }
        for share in next.iter().filter(|share| current.iter().all(|it| it.id != share.id)) {
            if let Some(record) = self.0.get_mut(&share.address) {
                (record.admitted_at, record.is_suspect, record.out_until) = (now, false, None);
            }
        }
    }

    pub fn ends(&self) -> impl Iterator<Item = Duration> {
        self.0.values().filter_map(|record| record.out_until)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::{super::*, *};

    fn daemon(id: u64, port: u16) -> Destination {
        let (ip, server) = (Ipv4Addr::LOCALHOST.into(), Server::Daemon(Default::default()));
        let route = Route { to: ip, from: ip, mac: 0, mtu: 1500 };
        Destination {
            id,
            address: (ip, port).into(),
            route,
            key: id,
            terms: Default::default(),
            room: crate::membership::Room { slots: 1, buffer: 1 },
            server,
        }
    }

    #[test]
    fn each_failure_doubles_the_wait_and_a_drain_costs_none() {
        let (mut probation, mut now) = (Probation::default(), Duration::ZERO);
        let mut seconds_out = |id: u64, drains: bool| {
            let ([steady, old, new], lost_at) =
                ([daemon(0, 1), daemon(id, 2), daemon(id + 1, 2)], now);
            probation.note_plan(
                &[&steady],
                &[steady.clone(), old],
                drains.then_some(id).as_slice(),
                now,
            );
            let (usable, current) = ([&steady, &new], [steady.clone()]);
            while probation.admit(&usable, &current, now).len() < 2 {
                assert_eq!(probation.admit(&[&new], &[], now).len(), 1, "it is better than none");
                now += Duration::from_secs(1);
            }
            probation.note_plan(&usable, &current, &[], now);
            (now - lost_at).as_secs()
        };
        let drains = [false, false, false, true, false];
        let waits: Vec<_> = (1..).zip(drains).map(|(id, drains)| seconds_out(id, drains)).collect();
        assert_eq!(waits, [0, 2, 4, 0, 8]);
    }
}
