//! How the controller has a core run a function.

use std::{any::Any, io, time::Duration};

use crossbeam_queue::ArrayQueue;
use swml_switch::Nanos;

use crate::{Clock, doorbell::Doorbell};

trait Task<C>: Any + Send {
    fn run(&mut self, core: &mut C);
}

struct Errand<S, C> {
    state: S,
    function: fn(&mut S, &mut C),
}

impl<S: Send + 'static, C: 'static> Task<C> for Errand<S, C> {
    fn run(&mut self, core: &mut C) {
        (self.function)(&mut self.state, core);
    }
}

/// Carries one task at a time to a core `C`, and back so that the caller frees it.
pub(crate) struct Mailbox<C> {
    asked: ArrayQueue<Box<dyn Task<C>>>,
    answered: ArrayQueue<Box<dyn Task<C>>>,
    caller: Doorbell,
}

impl<C: 'static> Mailbox<C> {
    pub fn new() -> io::Result<Self> {
        let (asked, answered) = (ArrayQueue::new(1), ArrayQueue::new(1));
        Ok(Self { asked, answered, caller: Doorbell::new()? })
    }

    /// Callers must take turns.
    pub fn send<S: Send + 'static>(
        &self,
        core: &Doorbell,
        state: S,
        function: fn(&mut S, &mut C),
    ) -> S {
        assert!(self.asked.push(Box::new(Errand { state, function })).is_ok());
        core.ring();
        loop {
            if let Some(task) = self.answered.pop() {
                let task: Box<dyn Any> = task;
                return task.downcast::<Errand<S, C>>().expect("the task that was sent").state;
            }
            self.caller.wait(Duration::MAX, || !self.answered.is_empty());
        }
    }

    pub fn has_task(&self) -> bool {
        !self.asked.is_empty()
    }

    /// Runs the task that waits, if one does, and returns how long that took.
    pub fn serve(&self, core: &mut C, clock: Clock) -> Nanos {
        let Some(mut task) = self.asked.pop() else { return 0 };
        let began = clock.now();
        task.run(core);
        let took = clock.now() - began;
        assert!(self.answered.push(task).is_ok());
        self.caller.ring();
        took
    }
}
