//! [`Worker`], one rank of a job.

// Slices become pointers here, since a started call outlives its borrow.
#![allow(unsafe_code)]

use std::{
    fmt,
    net::SocketAddr,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use swml_wire::native::Op;
use swml_worker_core::{Calls, Collective, Error, Place, Statistics, membership::Agreement};

use super::{Call, Canceller, Element, Number, Reduction};
use crate::{
    control::{Control, MeetingPoint},
    options::{Options, check_timeout},
    run::Turns,
    sys::fork::ProcessLocal,
};

/// One rank of a job. Dropping it cancels its unfinished calls, and leaves the job. In the native
/// protocol, it first waits until the other ranks have their results.
///
/// Every rank must make the same calls in the same order, with the same type, operator and length.
/// All ranks get the same bits. After an error, a call's output is a mixture of what it held and
/// of results, and every later call fails.
///
/// A child that the process forks is no part of the job. Its calls fail, and its drop does nothing.
pub struct Worker {
    calls: ProcessLocal<Arc<Calls>>,
    threads: ProcessLocal<(Control, Arc<Turns>)>,
    agreement: Arc<Agreement>,
    place: Place,
}

/// A server that reduces a part of each call.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Share {
    /// A daemon's controller, or an embedded share's UDP socket.
    pub address: SocketAddr,
    /// Whether it runs inside one of the job's ranks.
    pub is_embedded: bool,
    /// The part of a large call that it gets now, from 0 to 1.
    pub fraction: f32,
}

impl Worker {
    /// Joins the job, and returns once every rank has.
    pub fn join(options: &Options) -> Result<Self, Error> {
        Self::join_unless(options, || false)
    }

    /// As [`Worker::join`], but it asks `should_stop` ten times a second, and fails with
    /// [`Error::Cancelled`] once that says so.
    pub fn join_unless(
        options: &Options,
        should_stop: impl FnMut() -> bool,
    ) -> Result<Self, Error> {
        Self::join_with(options.completed()?, None, should_stop)
    }

    pub(super) fn join_with(
        options: Options,
        meeting_point: Option<MeetingPoint>,
        should_stop: impl FnMut() -> bool,
    ) -> Result<Self, Error> {
        let place = Place { rank: options.rank as u16, ranks: options.workers as u16 };
        let (control, (agreement, turns)) = Control::join(options, meeting_point, should_stop)?;
        let calls = ProcessLocal::new(control.calls.clone());
        Ok(Self { calls, threads: ProcessLocal::new((control, turns)), agreement, place })
    }

    /// Replaces each value with its sum over all ranks.
    ///
    /// `i32` sums wrap. `docs/concepts/floats.md` has the error bound of `f32` sums.
    pub fn allreduce<T: Element>(&mut self, values: &mut [T]) -> Result<(), Error> {
        self.allreduce_with(values, Op::Sum)
    }

    /// As [`Worker::allreduce`], for every type and operator.
    pub fn allreduce_with<T: Number>(
        &mut self,
        values: &mut [T],
        reduction: impl Into<Reduction>,
    ) -> Result<(), Error> {
        self.allreduce_unless(values, reduction, || false)
    }

    /// As [`Worker::allreduce_with`], but it asks `should_stop` about ten times a second, and
    /// [cancels](Canceller::cancel) the worker once that says so.
    pub fn allreduce_unless<T: Number>(
        &mut self,
        values: &mut [T],
        reduction: impl Into<Reduction>,
        should_stop: impl FnMut() -> bool,
    ) -> Result<(), Error> {
        // SAFETY: `run` returns or unwinds only once the call has ended.
        let collective = unsafe { reduction.into().of(None, values) };
        self.run(collective.inspect_err(|_| self.refuse())?, should_stop)
    }

    /// Begins an allreduce of `input` into `output`, and returns at once. Any number of calls can
    /// be in progress, and a thread of the worker's own runs them.
    pub fn start<T, I, O>(
        &mut self,
        input: I,
        output: O,
        reduction: impl Into<Reduction>,
    ) -> Call<(I, O)>
    where
        T: Number,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.start_with((input, output), |(input, output)| {
            // SAFETY: the buffers stay in place, and nothing reaches them until the call has ended.
            unsafe { reduction.into().of(Some((*input).as_ref()), output.as_mut()) }
        })
    }

    /// As [`Worker::start`], with one buffer for the input and the output.
    pub fn start_in_place<T, B>(&mut self, values: B, reduction: impl Into<Reduction>) -> Call<B>
    where
        T: Number,
        B: AsMut<[T]> + Send + 'static,
    {
        // SAFETY: the buffer stays in place, and nothing reaches it until the call has ended.
        self.start_with(values, |values| unsafe { reduction.into().of(None, values.as_mut()) })
    }

    pub(super) fn start_with<B: Send + 'static>(
        &self,
        buffers: B,
        describe: impl FnOnce(&mut B) -> Result<Collective, Error>,
    ) -> Call<B> {
        let (owner, buffers) = (buffers, Arc::new(Mutex::new(None)));
        let collective = describe(buffers.lock().expect("it is new").insert(owner));
        let (collective, owner) = (collective.inspect_err(|_| self.refuse()), buffers.clone());
        let number = self.calls.get().and_then(|it| it.submit(collective?, Some(owner), false));
        Call { calls: self.calls.clone(), number, buffers }
    }

    /// Runs a call on this thread, after those that were started before. `should_stop` is as for
    /// [`Worker::allreduce_unless`]. Any thread may call this.
    pub fn run(
        &self,
        collective: Collective,
        should_stop: impl FnMut() -> bool,
    ) -> Result<(), Error> {
        self.threads.get()?.1.run(collective, should_stop)
    }

    /// Begins a call, and keeps `owner` until that has ended. Any thread may call this. A call whose
    /// memory overlaps an earlier one's runs after that one.
    pub fn submit<B: Send + 'static>(
        &self,
        collective: Collective,
        owner: B,
    ) -> Result<Call<B>, Error> {
        let call = self.start_with(owner, |_| Ok(collective));
        call.number.clone().map(|_| call)
    }

    /// Says that this rank cannot make its next call, which the other ranks may have made. Its
    /// earlier calls go on, its later ones fail, and it leaves the job.
    pub fn refuse(&self) {
        self.calls.get().into_iter().for_each(|calls| calls.refuse());
    }

    /// Does what dropping it does, from any thread. It asks `should_stop` ten times a second while
    /// it waits for the other ranks, and takes its share away once that says so.
    pub fn leave_unless(&self, should_stop: impl FnMut() -> bool) {
        if let Ok((control, _)) = self.threads.get() {
            control.calls.close();
            control.wait_until_gone(should_stop);
        }
    }

    /// Changes [`Options::call_timeout`] for the calls that are made from now on.
    pub fn set_call_timeout(&self, timeout: Duration) -> Result<(), Error> {
        check_timeout(timeout)?;
        self.calls.get().map(|calls| calls.set_timeout(timeout))
    }

    /// Returns a handle with which another thread can stop this worker's calls.
    pub fn canceller(&self) -> Canceller {
        Canceller(self.calls.clone())
    }

    /// This worker's rank, and the number of ranks.
    pub fn place(&self) -> Place {
        self.place
    }

    /// The job's name. It is empty in the Tofino's set-up.
    pub fn job(&self) -> &str {
        &self.agreement.name
    }

    /// Bytes of values in each packet, as the ranks agreed.
    pub fn payload(&self) -> usize {
        self.agreement.payload
    }

    /// The most packets in flight to the first share, as the ranks agreed. Congestion control may allow fewer.
    pub fn window(&self) -> usize {
        let agreement = self.latest_agreement();
        agreement.threads * agreement.shares[0].room.buffer
    }

    /// The threads that send a long call now. Unless [`Options::threads`] fixes that, it changes with
    /// what the job measures.
    pub fn threads(&self) -> usize {
        self.latest_agreement().threads
    }

    /// The most threads that the job may come to use.
    pub fn most_threads(&self) -> usize {
        self.agreement.most_threads
    }

    fn latest_agreement(&self) -> Arc<Agreement> {
        let latest = self.calls.get().ok().and_then(|calls| calls.split().0);
        latest.unwrap_or_else(|| self.agreement.clone())
    }

    /// The daemons and embedded shares that the job uses now, and how it splits its calls among them.
    pub fn shares(&self) -> Vec<Share> {
        let (agreement, fractions) =
            self.calls.get().map(|calls| calls.split()).unwrap_or_default();
        let agreement = agreement.as_ref().unwrap_or(&self.agreement);
        let shares = agreement.shares.iter().map(|it| (it.address, it.is_embedded()));
        let share = |((address, is_embedded), fraction)| Share { address, is_embedded, fraction };
        shares.zip(fractions).map(share).collect()
    }

    /// Returns the counts of packets from joining until the end of the latest call.
    pub fn statistics(&self) -> Statistics {
        self.calls.get().map(|calls| calls.statistics()).unwrap_or_default()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if thread::panicking() {
            self.canceller().cancel();
        }
        self.leave_unless(|| false);
    }
}

/// Describes the job, as in "4 ranks on 2 hosts, 1 daemon, up to 4 threads".
impl fmt::Display for Worker {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |n, noun| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
        let Agreement { leaders, most_threads, .. } = &*self.agreement;
        write!(out, "{}", counted(self.place.ranks.into(), "rank"))?;
        // Without embedded shares, the ranks do not learn of each other's hosts.
        if !leaders.is_empty() {
            write!(out, " on {}", counted(leaders.len(), "host"))?;
        }
        let daemons = self.shares().iter().filter(|share| !share.is_embedded).count();
        let bound = if self.agreement.is_measured() { "up to " } else { "" };
        write!(out, ", {}, {bound}{}", counted(daemons, "daemon"), counted(*most_threads, "thread"))
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Worker").field("shares", &self.shares()).finish_non_exhaustive()
    }
}
