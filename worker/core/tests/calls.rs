//! The table of calls, with real drivers and roles that do only what a test says.

// A call's descriptor takes pointers.
#![allow(unsafe_code)]

use std::{ops::Range, ptr::without_provenance_mut, sync::Arc, task::Waker, time::Duration};

use swml_wire::native::{Op, Operation, ValueType};
use swml_worker_core::{
    Activity, Calls, Collective, Driver, Error, Format, Next, Piece, Place, Role, Statistics,
};

const FORMAT: Format = Format { block: 1024, tofino: None, place: Place { rank: 0, ranks: 1 } };
/// Two threads both take part in a call of this many values.
const LONG: usize = 32 << 10;

#[derive(Default)]
struct Puppet {
    begun: Vec<u32>,
    finishing: usize,
    error: Option<Error>,
}

impl Role for Puppet {
    fn begin(&mut self, call: u64, _: Operation) {
        self.begun.push(call as u32);
    }

    fn poll(&mut self, _: &mut [Piece], _: Duration) -> Result<Activity, Error> {
        self.error.take().map_or(Ok(Activity::Silence), Err)
    }

    fn finished(&mut self, _: Option<&Piece>) -> bool {
        self.finishing.checked_sub(1).map(|left| self.finishing = left).is_some()
    }

    fn note_departure(&mut self, _: Duration) -> bool {
        true
    }

    fn next_tick(&self) -> Option<Duration> {
        None
    }

    fn statistics(&self) -> Statistics {
        Statistics::default()
    }

    fn fractions(&self) -> &[f32] {
        &[1.0]
    }
}

struct Rig {
    calls: Arc<Calls>,
    threads: Vec<(Driver, Puppet)>,
}

/// The ranges count values. No role touches them, so they need no memory.
fn collective(input: Range<usize>, output: usize, op: Op) -> Collective {
    let [from, to] = [input.start, output].map(|it| without_provenance_mut::<u8>(4 * (it + 1)));
    // SAFETY: nothing follows the pointers.
    unsafe { Collective::allreduce(from, to, input.len(), ValueType::I32, op) }.unwrap()
}

impl Rig {
    fn new(threads: usize, format: Format) -> Self {
        let calls = Calls::new(Waker::noop().clone());
        calls.open(format, 1, (0..threads).map(|_| Waker::noop().clone()));
        let thread =
            |index| (Driver::new(calls.clone(), index, Duration::from_secs(1)), Puppet::default());
        Self { threads: (0..threads).map(thread).collect(), calls }
    }

    fn submit(&self, input: Range<usize>, output: usize) -> u64 {
        self.calls.submit(collective(input, output, Op::Sum), None, false).unwrap()
    }

    /// Has a thread finish its oldest pieces, and then look for new ones.
    fn finish(&mut self, thread: usize, pieces: usize) -> Next {
        let (driver, puppet) = &mut self.threads[thread];
        puppet.finishing = pieces;
        driver.poll(puppet, Duration::ZERO);
        driver.poll(puppet, Duration::ZERO)
    }

    fn begun(&mut self, thread: usize) -> &[u32] {
        self.finish(thread, 0);
        &self.threads[thread].1.begun
    }

    fn outcomes(&self, calls: Range<u64>) -> Vec<String> {
        let word = |call| match self.calls.outcome(call) {
            Some(Err(error)) => format!("{error:?}").split('(').next().unwrap().into(),
            Some(Ok(())) => "Ok".into(),
            None => "Running".into(),
        };
        calls.map(word).collect()
    }
}

#[test]
fn a_call_waits_only_if_it_or_an_earlier_one_writes_what_both_use() {
    for (input, output, must_wait) in [
        (17..21, 40, true),
        (40..44, 17, true),
        (40..44, 7, true),
        (10..14, 40, false),
        (16..20, 24, false),
        (24..28, 16, false),
    ] {
        let mut rig = Rig::new(1, FORMAT);
        rig.submit(10..14, 20);
        rig.submit(input.clone(), output);
        assert_eq!(rig.begun(0) == [0], must_wait, "{input:?} into {output}");
        rig.finish(0, 1);
        assert_eq!(rig.begun(0), [0, 1]);
    }
}

#[test]
fn no_call_overtakes_one_that_waits() {
    let mut rig = Rig::new(1, FORMAT);
    [0, 0, 4].into_iter().for_each(|at| _ = rig.submit(at..at + 4, at));
    assert_eq!(rig.begun(0), [0]);
    rig.finish(0, 1);
    assert_eq!(rig.begun(0), [0, 1, 2]);
}

#[test]
fn a_thread_is_given_a_bounded_number_of_calls() {
    let mut rig = Rig::new(1, FORMAT);
    (0..4000).for_each(|at| _ = rig.submit(at..at + 1, at));
    let most = rig.begun(0).len();
    assert!(most <= 256);
    rig.finish(0, 10);
    assert_eq!(rig.begun(0).len(), most + 10);
}

#[test]
fn calls_end_in_order_once_all_of_their_threads_have_finished() {
    let mut rig = Rig::new(2, FORMAT);
    rig.submit(0..LONG, 0);
    rig.submit(LONG..LONG + 1, LONG);
    assert_eq!(rig.begun(1), [0]);
    rig.finish(0, 2);
    assert_eq!(rig.outcomes(0..2), ["Running"; 2]);
    rig.finish(1, 1);
    assert_eq!(rig.outcomes(0..2), ["Ok"; 2]);
}

#[test]
fn a_failed_call_keeps_its_memory_until_every_thread_has_let_go() {
    let (mut rig, owner) = (Rig::new(2, FORMAT), Arc::new(()));
    rig.calls.submit(collective(0..LONG, 0, Op::Sum), Some(owner.clone()), false).unwrap();
    rig.begun(1);
    rig.threads[0].1.error = Some(Error::Mismatch);
    assert_eq!(rig.finish(0, 0), Next::Never);
    assert_eq!((rig.outcomes(0..1), Arc::strong_count(&owner)), (vec!["Running".into()], 2));
    assert_eq!(rig.finish(1, 0), Next::Never);
    assert_eq!(Arc::strong_count(&owner), 1);
    rig.submit(0..1, 0);
    assert_eq!(rig.outcomes(0..2), ["Mismatch", "Poisoned"]);
}

#[test]
fn one_threads_failure_lets_another_finish_the_calls_before_it() {
    let mut rig = Rig::new(2, FORMAT);
    [0, LONG].into_iter().for_each(|at| _ = rig.submit(at..at + LONG, at));
    rig.threads[0].1.error = Some(Error::Mismatch);
    assert_eq!(rig.finish(0, 1), Next::Never);
    assert_eq!(rig.finish(1, 0), Next::OnArrival);
    assert_eq!(rig.finish(1, 1), Next::Never);
    assert_eq!(rig.outcomes(0..2), ["Ok", "Mismatch"]);
}

#[test]
fn a_call_that_the_format_lacks_is_refused_and_only_later_ones_fail() {
    let mut rig = Rig::new(1, Format { tofino: Some("ask for another"), ..FORMAT });
    rig.submit(0..1, 0);
    let refusal = rig.calls.submit(collective(1..2, 1, Op::Max), None, false).unwrap_err();
    assert!(refusal.to_string().contains("ask for another"), "{refusal}");
    rig.submit(2..3, 2);
    assert_eq!(rig.begun(0), [0]);
    assert_eq!(rig.finish(0, 1), Next::Never);
    assert_eq!(rig.outcomes(0..2), ["Ok", "Poisoned"]);
}

#[test]
fn an_error_between_calls_goes_to_the_next_call_and_to_no_other() {
    let mut rig = Rig::new(1, FORMAT);
    rig.submit(0..1, 0);
    rig.finish(0, 1);
    rig.calls.end(Error::Cancelled);
    assert_eq!(rig.finish(0, 0), Next::Never);
    (0..2).for_each(|_| _ = rig.submit(0..1, 0));
    assert_eq!(rig.outcomes(0..3), ["Ok", "Cancelled", "Poisoned"]);
}

#[test]
fn a_new_timeout_is_for_later_calls_only() {
    let mut rig = Rig::new(1, FORMAT);
    rig.calls.set_timeout(Duration::from_secs(100));
    rig.submit(0..1, 0);
    rig.calls.set_timeout(Duration::from_secs(5));
    rig.submit(1..2, 1);
    let (driver, puppet) = &mut rig.threads[0];
    for (now, finishing, next) in [
        (0, 0, Next::OnArrival),
        (99, 0, Next::OnArrival),
        (99, 1, Next::Now),
        (103, 0, Next::OnArrival),
        (104, 0, Next::Never),
    ] {
        puppet.finishing = finishing;
        assert_eq!(driver.poll(puppet, Duration::from_secs(now)), next, "at {now} s");
    }
}
