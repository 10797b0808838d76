//! How the controller has a core run a function.

use std::{any::Any, io, time::Duration};

use crossbeam_queue::ArrayQueue;

use crate::{Core, doorbell::Doorbell};

trait Task: Any + Send {
    fn run(&mut self, core: &mut Core);
}

struct Call<S> {
    state: S,
    function: fn(&mut S, &mut Core),
}

impl<S: Send + 'static> Task for Call<S> {
    fn run(&mut self, core: &mut Core) {
        (self.function)(&mut self.state, core);
    }
}

/// Carries one task at a time to a core, and back so that the caller frees it.
pub(crate) struct Mailbox {
    asked: ArrayQueue<Box<dyn Task>>,
    answered: ArrayQueue<Box<dyn Task>>,
    caller: Doorbell,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let (asked, answered) = (ArrayQueue::new(1), ArrayQueue::new(1));
        Ok(Self { asked, answered, caller: Doorbell::new()? })
    }

    /// Callers must take turns.
    pub fn call<S: Send + 'static>(
        &self,
        core: &Doorbell,
        state: S,
        function: fn(&mut S, &mut Core),
    ) -> S {
        assert!(self.asked.push(Box::new(Call { state, function })).is_ok());
        core.ring();
        loop {
            if let Some(task) = self.answered.pop() {
                let task: Box<dyn Any> = task;
                return task.downcast::<Call<S>>().expect("the task that was sent").state;
            }
            self.caller.wait(Duration::MAX, || !self.answered.is_empty());
        }
    }

    pub fn has_task(&self) -> bool {
        !self.asked.is_empty()
    }

    pub fn serve(&self, core: &mut Core) {
        if self.has_task()
            && let Some(mut task) = self.asked.pop()
        {
            task.run(core);
            assert!(self.answered.push(task).is_ok());
            self.caller.ring();
        }
    }
}
