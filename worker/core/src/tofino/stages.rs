//! Keeps each channel in one of a few queues, and moves it between them in constant time.

/// Where a round is, from when it has been sent until its result comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It counts against the window.
    InFlight,
    /// A later round has its result, so this one has left the network or is about to.
    Overtaken,
    /// It is to be sent again when the window has room.
    Lost,
    /// It is to be sent again at once.
    Urgent,
}

const STAGES: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Node {
    previous: usize,
    next: usize,
    stage: Option<Stage>,
}

/// A circular list for each stage. Their heads are the first nodes, and the channels follow.
#[derive(Debug)]
pub struct Stages {
    nodes: Vec<Node>,
    lens: [usize; STAGES],
}

impl Stages {
    pub fn new(channels: usize) -> Self {
        let alone = |node| Node { previous: node, next: node, stage: None };
        Self { nodes: (0..STAGES + channels).map(alone).collect(), lens: [0; STAGES] }
    }

    pub fn len(&self, stage: Stage) -> usize {
        self.lens[stage as usize]
    }

    /// The channel that has been in `stage` the longest.
    pub fn first(&self, stage: Stage) -> Option<usize> {
        self.nodes[stage as usize].next.checked_sub(STAGES)
    }

    pub fn last(&self, stage: Stage) -> Option<usize> {
        self.nodes[stage as usize].previous.checked_sub(STAGES)
    }

    /// Makes `channel` the last of `stage`.
    pub fn put(&mut self, channel: usize, stage: Stage) {
        self.remove(channel);
        let (node, head) = (STAGES + channel, stage as usize);
        let previous = std::mem::replace(&mut self.nodes[head].previous, node);
        self.nodes[previous].next = node;
        self.nodes[node] = Node { previous, next: head, stage: Some(stage) };
        self.lens[head] += 1;
    }

    pub fn remove(&mut self, channel: usize) {
        let Node { previous, next, .. } = self.nodes[STAGES + channel];
        if let Some(stage) = self.nodes[STAGES + channel].stage.take() {
            (self.nodes[previous].next, self.nodes[next].previous) = (next, previous);
            self.lens[stage as usize] -= 1;
        }
    }
}
