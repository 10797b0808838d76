//! Calls in the Tofino's format, which take turns, and are sums of `i32` or `f32`.

use std::{collections::VecDeque, os::fd::BorrowedFd, time::Duration};

use bytemuck::cast_slice_mut;
use swml_wire::native::{Op, Operation, ValueType};

use super::Engine;
use crate::{
    Error, Statistics,
    datapath::DataPath,
    protocol::{Reducer, Values},
    tensor::Tensors,
};

pub struct TofinoEngine {
    path: Box<dyn DataPath>,
    reducer: Reducer,
    /// Says why this format is in use, and so what to change for the other types and operators.
    limitation: &'static str,
    /// The types of the unfinished calls, and whether the reducer has begun the first.
    queue: VecDeque<ValueType>,
    has_begun: bool,
}

impl TofinoEngine {
    pub fn new(path: Box<dyn DataPath>, reducer: Reducer, limitation: &'static str) -> Self {
        Self { path, reducer, limitation, queue: VecDeque::new(), has_begun: false }
    }
}

impl Engine for TofinoEngine {
    fn begin(&mut self, Operation { value_type, op, .. }: Operation) -> Result<(), Error> {
        if op != Op::Sum || !matches!(value_type, ValueType::I32 | ValueType::F32) {
            return Err(Error::Invalid(format!(
                "the Tofino's format has only the sum of i32 and f32, not the {op} of {value_type}; {}",
                self.limitation
            )));
        }
        self.queue.push_back(value_type);
        Ok(())
    }

    fn poll(&mut self, calls: &mut Tensors<'_>, now: Duration) -> Result<bool, Error> {
        let Some(call) = calls.front_mut() else { return Ok(false) };
        let (input, output) = call.buffers();
        if let Some(input) = input.filter(|_| !self.has_begun) {
            output.copy_from_slice(input);
        }
        let values = &mut match self.queue[0] {
            ValueType::I32 => Values::Integers(cast_slice_mut(output)),
            _ => Values::Floats(cast_slice_mut(output)),
        };
        if !self.has_begun {
            self.reducer.begin(values, now)?;
            self.has_begun = true;
        }

        let has_received = self.path.receive(&mut self.reducer, values, now)?;
        self.reducer.tick(now)?;
        self.path.send(&mut self.reducer, values, now)?;
        Ok(has_received)
    }

    fn finished(&mut self) -> bool {
        let is_finished = self.has_begun && self.reducer.is_done();
        if is_finished {
            self.queue.pop_front();
            self.has_begun = false;
        }
        is_finished
    }

    fn next_tick(&self) -> Option<Duration> {
        Some(if self.has_begun { self.reducer.next_tick() } else { Duration::ZERO })
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.path.descriptors()
    }

    fn statistics(&self) -> Statistics {
        self.reducer.statistics()
    }
}
