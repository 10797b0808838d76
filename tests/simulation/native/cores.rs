//! The real pipelines of a daemon.

use std::io;

use swml_membership::{Event, NamedJob, Switch};
use swml_switch::{Change, Pipeline, Settings, Steering, Verdicts};
use swml_wire::{
    Datagram,
    native::{Header, Kind},
};

use super::{network::Network, switch};
use crate::{outbox::Outbox, rank::SWITCH_MAC};

pub struct Cores {
    switch: usize,
    pipelines: Vec<(Steering, Pipeline)>,
}

impl Cores {
    pub fn new(switch: usize, cores: usize, stripe: usize) -> Self {
        let core = |core| {
            let steering = Steering { core, cores, stripe };
            let settings =
                Settings { steering, ..Settings::new(SWITCH_MAC, switch::ip_of(switch)) };
            (steering, Pipeline::new(settings))
        };
        Self { switch, pipelines: (0..cores).map(core).collect() }
    }

    pub fn receive(&mut self, core: usize, frame: Vec<u8>, network: &mut Network) {
        let ((_, pipeline), mut outbox) = (&mut self.pipelines[core], Outbox::default());
        pipeline.set_time(network.now);
        pipeline.process(0, &frame, &mut outbox);
        for (_, reply) in outbox.sent {
            check_length(&reply, &frame);
            network.send_down(self.switch, reply);
        }
        if let Some(owner) = outbox.handed_to {
            network.hand_off(self.switch, owner, frame);
        }
    }

    pub fn verdicts(&self) -> Verdicts {
        let mut verdicts = Verdicts::default();
        self.pipelines.iter().for_each(|(_, pipeline)| verdicts += &pipeline.verdicts);
        verdicts
    }
}

impl Switch for Cores {
    fn apply(&mut self, changes: &[Change]) -> io::Result<()> {
        for (steering, pipeline) in &mut self.pipelines {
            for change in changes {
                pipeline.apply(&mut change.prepare(*steering)?);
            }
        }
        Ok(())
    }

    fn record(&mut self, _: &NamedJob, _: Event<'_>) {}
}

/// Only an all-gather's result may be longer than the packet that it answers.
pub fn check_length(reply: &[u8], frame: &[u8]) {
    let [reply, datagram] = [reply, frame].map(|it| Datagram::in_frame(it).unwrap().payload);
    let is_gathered = Header::parse(reply).is_some_and(|(header, _)| {
        header.kind == Kind::Result && header.block.operation.pattern.is_gather()
    });
    assert!(is_gathered || reply.len() <= datagram.len(), "a reply is longer than its request");
}
