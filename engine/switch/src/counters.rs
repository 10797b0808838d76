//! How counters are declared, and what a core counts for each rank and queue pair.
//!
//! A counter is one entry in a [`counters!`](crate::counters!) list: a rank's here, and a port's or
//! a core's in `swml-cores`. A poll core raises it as a plain integer. The controller adds up the
//! cores' copies, and the admin crate publishes each total where its entry says, under the field's
//! name. So a new counter takes its entry and the line that raises it.

use std::ops::AddAssign;

use crate::{Nanos, Setback, Streak, Verdict, Verdicts, run::Tally};

/// Where an operator sees a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Published {
    /// It is seen only through figures that are worked out from it.
    Indirectly,
    /// It is a key in `swml show --json`.
    Json,
    /// It is a JSON key and a metric, whose help is the counter's doc comment.
    Metric,
    /// It is a JSON key, a metric, and a field of the `port_data` event.
    PortData,
    /// It is a JSON key, a metric, and a field of the `port_errors` event.
    PortErrors,
    /// It is a JSON key, a metric in seconds, and a field of the `port_wait` event. Its name ends
    /// in `_ns`.
    PortWait,
    /// It is a reason in `swml show drops`, which its doc comment explains. This is for ports and
    /// ranks.
    Drop,
}

/// One counter's entry in its list, with its value.
#[derive(Clone, Copy, Debug)]
pub struct Counter {
    pub name: &'static str,
    pub help: &'static str,
    pub published: Published,
    pub value: u64,
}

/// Declares a struct of `u64` counters that can be added up, listed and sent as JSON.
///
/// Each entry is a doc comment and `name: PUBLISHED`, with a variant of [`Published`].
#[macro_export]
macro_rules! counters {
    (
        $(#[$doc:meta])*
        $name:ident { $($(#[doc = $help:literal])+ $field:ident: $published:ident,)+ }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
        // Counters that are not JSON keys are never sent, so a reader takes them as 0.
        #[serde(default)]
        pub struct $name {
            $($(#[doc = $help])+ pub $field: u64,)+
        }

        impl $name {
            /// Lists the counters in the order of their declaration.
            pub fn list(&self) -> impl Iterator<Item = $crate::Counter> + use<> {
                [$($crate::Counter {
                    name: stringify!($field),
                    help: concat!($($help),+).trim_start(),
                    published: $crate::Published::$published,
                    value: self.$field,
                }),+]
                .into_iter()
            }
        }

        impl std::ops::AddAssign<&Self> for $name {
            fn add_assign(&mut self, other: &Self) {
                $(self.$field += other.$field;)+
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                use $crate::Published::{Drop, Indirectly};
                let keys = self.list().filter(|it| !matches!(it.published, Indirectly | Drop));
                out.collect_map(keys.map(|counter| (counter.name, counter.value)))
            }
        }
    };
}

counters! {
    /// A rank's counters. In the help of a metric, "it" is the rank.
    MemberTotals {
        /// The results that were sent to the rank.
        replies: Indirectly,
        /// The bytes of values from the rank in the native protocol, whose packets vary in size.
        rx_value_bytes: Indirectly,
        /// The bytes of values in its native results.
        tx_value_bytes: Indirectly,
        /// A RoCE result that would have landed at the wrong offset, in a current job. The worker
        /// must ask again.
        reply_withheld: Drop,
        /// Its RoCE packets that came marked CE.
        ce_marked: Metric,
        /// Congestion notifications for it.
        cnps_sent: Metric,
        /// Congestion notifications from it.
        cnps_received: Metric,
    }
}

/// All that a core records about one rank's traffic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberCounters {
    /// The verdicts of the frames that came from this rank.
    pub verdicts: Verdicts,
    pub totals: MemberTotals,
    /// When the rank's latest frame came, whatever the verdict.
    pub last_heard: Option<Nanos>,
    pub last_drop: Option<(Nanos, Verdict)>,
    /// Its requests for what was lost, and its dropped frames. Only a sum leaves out the streaks
    /// that new data has ended.
    pub asking: Option<Streak>,
    pub dropping: Option<Streak>,
}

impl MemberCounters {
    #[inline(always)]
    pub(crate) fn heard(&mut self, verdict: Verdict, now: Nanos) {
        self.verdicts.count(verdict);
        self.last_heard = Some(now);
        if !matches!(verdict, Verdict::Added | Verdict::Completed) {
            self.note_setback(verdict, now);
        }
    }

    #[inline(always)]
    pub(crate) fn heard_run(&mut self, tally: Tally, now: Nanos) {
        tally.add_to(&mut self.verdicts);
        self.heard(tally.last, now);
    }

    #[cold]
    fn note_setback(&mut self, verdict: Verdict, now: Nanos) {
        match verdict {
            Verdict::Resent | Verdict::HeldOff => self.asked(Setback::ResultLost, now),
            // A stock worker sends these whether or not anything is wrong.
            Verdict::StaleTimer => {}
            _ if verdict.is_drop() => {
                self.last_drop = Some((now, verdict));
                let new_data = self.new_data();
                Streak::extend(&mut self.dropping, Setback::Dropped(verdict), now, new_data);
            }
            _ => {}
        }
    }

    pub(crate) fn asked(&mut self, setback: Setback, now: Nanos) {
        let new_data = self.new_data();
        Streak::extend(&mut self.asking, setback, now, new_data);
    }

    /// How many of its packets have been summed.
    pub fn new_data(&self) -> u64 {
        self.verdicts[Verdict::Added] + self.verdicts[Verdict::Completed]
    }
}

impl AddAssign<&Self> for MemberCounters {
    fn add_assign(&mut self, other: &Self) {
        self.verdicts += &other.verdicts;
        self.totals += &other.totals;
        self.last_heard = self.last_heard.max(other.last_heard);
        self.last_drop = self.last_drop.max(other.last_drop);
        self.asking = self.asking.max(Streak::unbroken(other.asking, other.new_data()));
        self.dropping = self.dropping.max(Streak::unbroken(other.dropping, other.new_data()));
    }
}

/// A queue pair has one owner core, so these are never added up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueuePairCounters {
    pub packets: u64,
    pub messages: u64,
    pub sequence_violations: u64,
}
