//! Copies frames between a kernel interface and a DPDK device, so that a raw peer can reach a
//! daemon on `net_memif`. It is a program because DPDK starts only once in a process.
//!
//! Usage: `memif_relay INTERFACE DEVICE EAL_ARGUMENT...`

use std::{collections::VecDeque, env, error::Error, thread, time::Duration};

use nix::sched::sched_getcpu;
use swml_io::{Backend, Filter, Lane, LinkState, PortOptions};

/// Passes frames on without losing any, and returns whether there were some.
fn copy(from: &mut Lane, backlog: &mut VecDeque<Vec<u8>>, to: &mut Lane) -> bool {
    let received = from.receiver.receive(64, &mut |frame| backlog.push_back(frame.to_vec()));
    while let Some(frame) = backlog.front()
        && let Some(room) = to.transmitter.reserve(frame.len())
    {
        room.copy_from_slice(frame);
        backlog.pop_front();
    }
    to.transmitter.flush();
    received > 0
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().collect();
    let [_, interface, device, eal_args @ ..] = &arguments[..] else {
        return Err("usage: memif_relay INTERFACE DEVICE EAL_ARGUMENT...".into());
    };
    let cores = vec![sched_getcpu()?];
    let open = |backend, interface: &str| {
        swml_io::open(&PortOptions {
            backend,
            interface: interface.into(),
            filter: Filter::Everything,
            cores: cores.clone(),
            ring_size: 4096,
            eal_args: eal_args.to_vec(),
        })
    };
    let (mut kernel, mut memif) =
        (open(Backend::AfPacket, interface)?, open(Backend::Dpdk, device)?);
    while memif.device.status().link != LinkState::Up {
        thread::sleep(Duration::from_millis(10));
    }
    eprintln!("relaying");

    let (kernel, memif) = (&mut kernel.lanes[0], &mut memif.lanes[0]);
    let (mut inbound, mut outbound) = Default::default();
    loop {
        if !(copy(kernel, &mut inbound, memif) | copy(memif, &mut outbound, kernel)) {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
