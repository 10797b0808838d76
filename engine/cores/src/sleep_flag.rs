//! Decides whether a thread must be woken, without losing a wake-up.

#[cfg(not(test))]
use std::sync::atomic::{AtomicBool, Ordering, fence};

#[cfg(test)]
use loom::sync::atomic::{AtomicBool, Ordering, fence};

/// Spares producers a system call while the consumer is awake.
///
/// Each side writes, fences, then reads what the other writes, so at least one sees the other.
#[derive(Default)]
pub(crate) struct SleepFlag(AtomicBool);

impl SleepFlag {
    /// The consumer calls this, and then looks for work once more before it sleeps.
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn lower(&self) {
        self.0.store(false, Ordering::Relaxed);
    }

    /// A producer calls this after it has queued work, and wakes the consumer if it is true.
    pub fn is_raised(&self) -> bool {
        fence(Ordering::SeqCst);
        self.0.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use loom::{sync::Arc, thread};

    use super::*;

    #[test]
    fn a_consumer_sees_the_work_or_is_woken() {
        loom::model(|| {
            let shared = Arc::new((SleepFlag::default(), AtomicBool::new(false)));
            let producer = thread::spawn({
                let shared = shared.clone();
                move || {
                    shared.1.store(true, Ordering::Release);
                    shared.0.is_raised()
                }
            });
            shared.0.raise();
            let saw_work = shared.1.load(Ordering::Acquire);
            let is_woken = producer.join().unwrap();
            assert!(saw_work || is_woken);
        });
    }
}
