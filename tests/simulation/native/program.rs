//! What a rank's program does with its worker: it computes, makes calls, and checks their results.

// The worker takes its calls' memory as pointers.
#![allow(unsafe_code)]

use std::{collections::VecDeque, ops::Range, slice, sync::Arc, task::Waker};

use swml_switch::Nanos;
use swml_wire::native::{Operation, Pattern};
use swml_worker_core::{Calls, Collective, Error, Place};

use super::{
    network::Network,
    scenario::{Launch, Trouble},
    workload::{Input, Workload},
};

/// Memory that is aligned for any type, and that calls write through pointers.
struct Buffer {
    start: *mut u8,
    len: usize,
    _words: Vec<u64>,
}

// SAFETY: a simulation runs on one thread.
unsafe impl Send for Buffer {}
// SAFETY: a simulation runs on one thread.
unsafe impl Sync for Buffer {}

impl Buffer {
    fn new(bytes: &[u8]) -> Self {
        let mut words = vec![0_u64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self { start: words.as_mut_ptr().cast(), len: bytes.len(), _words: words }
    }

    fn read<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: the words hold these bytes, and no call runs during a turn of the program.
        read(unsafe { slice::from_raw_parts(self.start, self.len) })
    }
}

struct Started {
    /// It has a number unless it was refused.
    number: Result<u64, Error>,
    /// These are the input and the output, which may be the same.
    buffers: Arc<[Arc<Buffer>; 2]>,
    /// Where the output lies in its buffer.
    output: Range<usize>,
}

pub struct Program<'a> {
    launch: &'a Launch,
    rank: usize,
    calls: Arc<Calls>,
    first_thread: Waker,
    /// The one buffer of all calls, if they form a chain.
    arena: Option<Arc<Buffer>>,
    started: VecDeque<Started>,
    next_call_at: Nanos,
    /// When it began each call, and when it finished each.
    pub starts: Vec<Nanos>,
    pub finishes: Vec<Nanos>,
    pub most_in_flight: usize,
}

impl<'a> Program<'a> {
    pub fn new(launch: &'a Launch, rank: usize, calls: Arc<Calls>, first_thread: Waker) -> Self {
        let (arena, started, next_call_at, starts, finishes, most_in_flight) = Default::default();
        Self {
            launch,
            rank,
            calls,
            first_thread,
            arena,
            started,
            next_call_at,
            starts,
            finishes,
            most_in_flight,
        }
    }

    pub fn began(&self) -> Option<Nanos> {
        self.starts.first().copied()
    }

    pub fn calls_begun(&self) -> usize {
        self.starts.len()
    }

    /// Whether the call that it waits for has ended.
    pub fn has_outcome(&self) -> bool {
        self.started.front().is_some_and(|call| self.outcome(call).is_some())
    }

    pub fn next_call_at(&self, workload: &Workload) -> Option<Nanos> {
        let has_more = self.calls_begun() < workload.inputs[self.rank].len();
        let gap = self.launch.gap_before(self.calls_begun());
        let depth = if gap.is_some() { 1 } else { self.launch.depth_of(self.rank) };
        (has_more && self.started.len() < depth).then_some(self.next_call_at)
    }

    /// Does all that is due. In the end it returns its first error, if it has any.
    pub fn work(
        &mut self,
        workload: &mut Workload,
        is_in_parts: bool,
        network: &mut Network,
    ) -> Option<Result<(), Error>> {
        loop {
            if let Some(outcome) = self.started.front().and_then(|call| self.outcome(call)) {
                let Started { buffers, output, .. } = self.started.pop_front().unwrap();
                let buffers = Arc::into_inner(buffers).expect("an ended call keeps its memory");
                if outcome.is_err() {
                    let is_ok = |call| matches!(self.outcome(call), Some(Ok(())));
                    assert!(!self.started.iter().any(is_ok), "a call ended well after an error");
                    return Some(outcome);
                }
                self.check(&buffers, output, workload, is_in_parts);
                self.finishes.push(network.now);
                self.compute(network);
            } else if self.next_call_at(workload).is_some_and(|time| network.now >= time) {
                self.start(workload, network);
                self.compute(network);
            } else {
                let cancels = self.launch.trouble_of(self.rank) == Some(Trouble::Cancels);
                let done = if cancels { self.calls_begun() } else { self.finishes.len() };
                return (done == workload.inputs[self.rank].len()).then_some(Ok(()));
            }
        }
    }

    fn outcome(&self, call: &Started) -> Option<Result<(), Error>> {
        call.number.clone().map_or_else(|error| Some(Err(error)), |it| self.calls.outcome(it))
    }

    fn check(
        &self,
        [input, output]: &[Arc<Buffer>; 2],
        at: Range<usize>,
        workload: &mut Workload,
        in_parts: bool,
    ) {
        let call = self.finishes.len();
        if let Some(chain) = &workload.chain {
            return output.read(|arena| chain.check(self.rank, call, arena));
        }
        output.read(|result| workload.check((call, self.rank), &result[at], in_parts));
        let is_kept = input.read(|bytes| *bytes == *workload.inputs[self.rank][call].bytes);
        assert!(is_kept || Arc::ptr_eq(input, output), "call {call} has changed its input");
    }

    fn start(&mut self, workload: &Workload, network: &mut Network) {
        let call = self.calls_begun();
        let input = &workload.inputs[self.rank][call];
        let (buffers, offsets) = if let Some(chain) = &workload.chain {
            let arena =
                self.arena.get_or_insert_with(|| Buffer::new(chain.arena(self.rank)).into());
            ([arena.clone(), arena.clone()], chain.offsets(call))
        } else {
            self.buffers_for(input, network.rng.bool())
        };
        let [from, to] = [0, 1].map(|it| buffers[it].start.wrapping_add(offsets[it]));
        let (buffers, Operation { pattern, value_type, op, len }) =
            (Arc::new(buffers), input.operation);
        let is_bad = self.launch.trouble_of(self.rank) == Some(Trouble::IsRefusedIn(call));
        let (from, len) = if is_bad { (std::ptr::null_mut(), 1) } else { (from, len as usize) };
        let place = Place { rank: self.rank as u16, ranks: self.launch.workers as u16 };
        // SAFETY: the buffers are long enough, the call keeps them, and only calls write them.
        let collective = unsafe {
            match pattern {
                Pattern::Allreduce => Collective::allreduce(from, to, len, value_type, op),
                Pattern::ReduceScatter(_) => {
                    Collective::reduce_scatter(from, to, len, value_type, op, place)
                }
                Pattern::AllGather(_) => Collective::all_gather(from, to, len, value_type, place),
            }
        };
        // A blocking call polls the first thread's driver itself.
        let will_drive = self.launch.depth_of(self.rank) == 1;
        let number = collective
            .inspect_err(|_| self.calls.refuse())
            .and_then(|it| self.calls.submit(it, Some(buffers.clone()), will_drive));
        if will_drive {
            self.first_thread.wake_by_ref();
        }
        self.started.push_back(Started {
            number,
            buffers,
            output: offsets[1]..offsets[1] + input.output_len(),
        });
        self.most_in_flight = self.most_in_flight.max(self.started.len());
        self.starts.push(network.now);
        if self.rank == 0 {
            network.note_call();
        }
    }

    /// Returns the input's and the output's buffer, and where each begins in it.
    fn buffers_for(&self, input: &Input, are_apart: bool) -> ([Arc<Buffer>; 2], [usize; 2]) {
        let (mut output, len) = (vec![0xa5; input.output_len()], input.bytes.len());
        let (only, offsets) = match input.operation.pattern {
            _ if are_apart => {
                return ([&*input.bytes, &output].map(|it| Buffer::new(it).into()), [0, 0]);
            }
            Pattern::Allreduce => (&*input.bytes, [0, 0]),
            Pattern::ReduceScatter(_) => (&*input.bytes, [0, self.rank * output.len()]),
            Pattern::AllGather(_) => {
                output[self.rank * len..][..len].copy_from_slice(&input.bytes);
                (&*output, [self.rank * len, 0])
            }
        };
        let only = Arc::new(Buffer::new(only));
        ([only.clone(), only], offsets)
    }

    fn compute(&mut self, network: &mut Network) {
        let longest = self.launch.gap_before(self.calls_begun()).unwrap_or(self.launch.compute);
        self.next_call_at = network.now + network.rng.u64(..=longest);
        if let Some(Trouble::IsLate(pause)) = self.launch.trouble_of(self.rank)
            && self.calls_begun() + 1 == self.launch.calls
        {
            self.next_call_at += pause;
        }
    }
}
