//! A share inside a worker's process: the daemon's own poll core, on one ordinary socket.

use std::{
    io,
    net::{Ipv4Addr, UdpSocket},
    time::Duration,
};

use swml_cores::{CorePlan, Dataplane, PortLane};
use swml_switch::{Change, JobId, JobSpec, MemberSpec, Settings};
use swml_wire::{Ethernet, MAX_MTU, MacAddr};

/// The frames that the back end makes up need addresses, which never reach the network.
const MAC: MacAddr = MacAddr::from_u64(0x0200_0000_0001);
const IP: Ipv4Addr = Ipv4Addr::LOCALHOST;

/// It knows one job's key, and drops everything else. Dropping it stops its thread.
pub struct EmbeddedShare {
    core: Dataplane,
    job: JobSpec,
}

impl EmbeddedShare {
    pub const JOB: JobId = 0;

    pub fn start(socket: UdpSocket, job: &JobSpec) -> io::Result<Self> {
        let packets = job.layout.map_or(0, |layout| layout.slots) * usize::from(job.workers);
        let lane = swml_io::udp_lane(socket, MAC, IP, packets)?;
        let ports = vec![PortLane::new(lane, Ethernet::HEADER_LEN + MAX_MTU)?];
        // The CPUs are the training's, so the core is not pinned and sleeps whenever it is idle.
        let plan = CorePlan { cpu: None, settings: Settings::new(MAC, IP), ports };
        let core = Dataplane::start(vec![plan], Duration::ZERO)?;
        let member = |host| Change::Member(Self::JOB, host, Some(MemberSpec::udp(IP)));
        let changes = [Change::Job(Self::JOB, Some(job.clone()))].into_iter();
        core.apply(&changes.chain((0..job.workers).map(member)).collect::<Vec<_>>())?;
        Ok(Self { core, job: job.clone() })
    }

    /// The hosts that some unfinished slot waits for.
    pub fn missing_hosts(&self) -> impl Iterator<Item = usize> {
        let hosts = self.core.read_job(Self::JOB, &self.job, None).ranks.into_iter().enumerate();
        hosts.filter_map(|(host, reading)| reading.owed_since.map(|_| host))
    }
}
