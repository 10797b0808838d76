//! The shares that a process sends to once its job has formed, and the one that it serves.

use std::net::Ipv4Addr;

use swml_membership::Host;
use swml_proto::Formed;
use swml_switch::{Change, JobId, JobSpec, Layout, MemberSpec, job_key};
use swml_worker::protocol::native::{Plan, Thread};

use super::{
    cores::Cores,
    scenario::{Launch, Scenario},
    switch,
};

const EMBEDDED_JOB: JobId = 0;
/// The worker divides this many slots among the embedded shares.
const WINDOW_OF_HOST: usize = 512;

#[derive(Clone, Copy)]
pub struct Destination {
    pub switch: usize,
    pub cores: usize,
    pub plan: Plan,
}

impl Destination {
    pub fn daemon(
        switch: usize,
        key: u64,
        formed: &Formed,
        launch: &Launch,
        &Scenario { cores, stripe, .. }: &Scenario,
    ) -> Self {
        let terms = formed.terms.unwrap();
        let (payload, slots) = (terms.payload as usize, terms.window as usize);
        // The worker's sockets choose their runs in this way.
        let per_socket = slots.div_ceil(launch.sockets);
        let is_one_stripe = cores == 1 || slots <= stripe;
        let run = if is_one_stripe { per_socket } else { stripe.min(1 << per_socket.ilog2()) };
        let (rank, workers) = (formed.host as u8, launch.workers);
        Self {
            switch,
            cores,
            plan: Plan { key, rank, workers, payload, slots, run, thread: Thread::ONLY },
        }
    }

    /// There is one for each host, unless the job embeds no shares.
    pub fn embedded(formed: &Formed) -> impl Iterator<Item = Self> {
        let (terms, workers) = (formed.terms.unwrap(), formed.hosts.len());
        formed.hosts.iter().map(move |host| {
            let (key, rank) = (job_key(EMBEDDED_JOB, formed.secret), formed.host as u8);
            let slots = (WINDOW_OF_HOST / workers).min(terms.window as usize);
            let plan = Plan {
                key,
                rank,
                workers,
                payload: terms.payload as usize,
                slots,
                run: slots,
                thread: Thread::ONLY,
            };
            Self { switch: switch::at(host.ipv4.into()), cores: 1, plan }
        })
    }

    /// Starts an embedded share, as its host does.
    pub fn serve(&self) -> Cores {
        let Plan { key, workers, payload, slots, .. } = self.plan;
        let job = JobSpec::native(workers as u8, key, Layout { payload, slots });
        let member =
            |host| Change::Member(EMBEDDED_JOB, host, Some(MemberSpec::udp(Ipv4Addr::LOCALHOST)));
        let mut changes = vec![Change::Job(EMBEDDED_JOB, Some(job))];
        changes.extend((0..workers as u8).map(member));
        let mut cores = Cores::new(self.switch, 1, 128);
        cores.apply(&changes).unwrap();
        cores
    }
}
