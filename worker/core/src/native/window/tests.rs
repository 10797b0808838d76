use super::{super::Thread, *};

const PATH: Duration = Duration::from_millis(8);

/// A rank whose results all come back, and bring its own signal with them.
struct Rank {
    window: Window,
    next: u64,
    now: Duration,
}

impl Rank {
    /// Its window has grown to the buffers' 100 packets, and then gone through a `queue`.
    fn behind(queue: Duration) -> Self {
        let (thread, is_own) = (Thread::ONLY, false);
        let [workers, payload, slots, buffer, run] = [4, 1024, 100, 100, 100];
        let plan = Plan {
            first_slot: 0,
            key: 1,
            rank: 0,
            workers,
            payload,
            slots,
            buffer,
            run,
            is_own,
            thread,
            first_round: 0,
        };
        let mut rank = Self { window: Window::new(plan), next: 0, now: Duration::ZERO };
        (0..12).for_each(|_| rank.fly(PATH));
        (0..12).for_each(|_| rank.fly(PATH + queue));
        assert_eq!(rank.window.packets(), 100);
        rank
    }

    fn fly(&mut self, took: Duration) {
        let packets = self.window.packets() as u64;
        for number in self.next..self.next + packets {
            self.now += took / packets as u32;
            self.window.on_result(self.window.signal(), number, number + packets, true);
            self.window.on_latency(took, number, number + packets, self.now);
        }
        self.next += packets;
    }

    /// Returns the size once all ranks have heard of the losses, or of as many mistakes.
    fn lose(&mut self, count: usize) -> usize {
        (0..count).for_each(|_| self.window.on_loss(self.next));
        self.hear()
    }

    fn regret(&mut self, count: usize) -> usize {
        (0..count).for_each(|_| self.window.on_mistake());
        self.hear()
    }

    fn hear(&mut self) -> usize {
        self.window.on_result(self.window.signal(), self.next, self.next + 100, false);
        self.window.packets()
    }
}

#[test]
fn a_lone_loss_takes_only_the_packets_that_stand_in_a_queue() {
    let left = [0, 1, 3].map(|queue| Rank::behind(Duration::from_millis(queue)).lose(1));
    assert_eq!(left, [100, 100, 85]);
}

#[test]
fn a_burst_of_losses_shrinks_the_window_once_although_no_queue_shows() {
    let mut rank = Rank::behind(Duration::ZERO);
    assert_eq!([9, 9].map(|count| rank.lose(count)), [70, 70]);
}

#[test]
fn a_shrink_is_undone_if_all_of_its_losses_were_mistakes() {
    let mut rank = Rank::behind(Duration::ZERO);
    assert_eq!([rank.lose(9), rank.regret(8), rank.regret(1)], [70, 70, 100]);
}

#[test]
fn another_ranks_mistake_does_not_undo_this_ones_loss() {
    let mut rank = Rank::behind(Duration::ZERO);
    rank.lose(9);
    rank.window.on_result(Signal::Mistake, rank.next, rank.next + 100, false);
    assert_eq!(rank.window.packets(), 70);
}
