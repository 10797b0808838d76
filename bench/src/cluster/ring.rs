//! Open MPI's best algorithm for a call, on the cluster's hosts.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, time::Duration};

use anyhow::Result;
use swml_tests::{Netns, Process, Station};
use tempfile::TempDir;

use crate::{rows::mpi, turns::Spread};

/// Open MPI's name for a call, and the algorithms to try, each with a size of segment.
pub type Call = (&'static str, &'static [(u32, u32)]);
/// The plain ring, and the segmented one.
pub const ALLREDUCE: Call = ("allreduce", &[(4, 0), (5, 32 << 10), (5, 128 << 10)]);
/// Recursive halving, the ring and the butterfly.
pub const REDUCE_SCATTER: Call = ("reduce_scatter", &[(2, 0), (3, 0), (4, 0)]);
/// Bruck's, recursive doubling, the ring and neighbour exchange.
pub const ALL_GATHER: Call = ("allgather", &[(2, 0), (3, 0), (4, 0), (5, 0)]);
const CALLS: usize = 2;

pub struct Ring<'a> {
    hosts: &'a [Netns],
    ranks_per_host: usize,
    call: &'static str,
    bytes: usize,
    directory: TempDir,
    program: PathBuf,
    tuning: (u32, u32),
}

impl<'a> Ring<'a> {
    /// Tries each tuning once, and keeps the fastest. `hosts` are a [`Lan`](swml_tests::Lan)'s first.
    pub fn tuned(
        hosts: &'a [Netns],
        ranks_per_host: usize,
        (call, tunings): Call,
        bytes: usize,
    ) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let program = mpi::compile(directory.path())?;
        // This stands in for ssh. Each host gets a name and a /tmp of its own, as Open MPI expects.
        let mut agent = String::from("#!/bin/sh\nhost=$1; shift\ncase $host in\n");
        for (index, host) in hosts.iter().enumerate() {
            agent += &format!("{}) netns={};;\n", Station::worker(index).ip, host.path());
        }
        agent += r#"esac
export TMPDIR="${0%/*}/$host"; mkdir -p "$TMPDIR"
exec nsenter --net="$netns" unshare --uts sh -c "hostname h${host##*.}; $*"
"#;
        let path = directory.path().join("agent");
        fs::write(&path, agent)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;

        let mut ring =
            Self { hosts, ranks_per_host, call, bytes, directory, program, tuning: tunings[0] };
        let mut best = (0.0, tunings[0]);
        for &tuning in tunings {
            ring.tuning = tuning;
            let rate = ring.turn()?;
            best = if rate > best.0 { (rate, tuning) } else { best };
        }
        ring.tuning = best.1;
        Ok(ring)
    }

    /// Returns the Mbit/s of one rank's values.
    pub fn turn(&self) -> Result<f64> {
        let slots = |index| format!("{}:{}", Station::worker(index).ip, self.ranks_per_host);
        let hosts: Vec<_> = (0..self.hosts.len()).map(slots).collect();
        let Self { call, tuning: (algorithm, segment), .. } = self;
        let options = format!(
            "--allow-run-as-root --host {} --bind-to none --mca plm_rsh_no_tree_spawn 1 --mca routed direct \
             --mca pml ob1 --mca btl tcp,vader,self --mca btl_tcp_if_include eth0 --mca oob_tcp_if_include eth0 \
             --mca mpi_yield_when_idle 1 --mca coll_tuned_use_dynamic_rules 1 \
             --mca coll_tuned_{call}_algorithm {algorithm} \
             --mca coll_tuned_{call}_algorithm_segmentsize {segment} --mca plm_rsh_agent",
            hosts.join(",")
        );
        let mut command = self.hosts[0].command("mpirun");
        command.args(options.split_whitespace()).arg(self.directory.path().join("agent"));
        command
            .arg(&self.program)
            .args([self.bytes / 4, CALLS].map(|number| number.to_string()))
            .arg(call);
        let output = Process::spawn(command).wait_within(Duration::from_secs(120)).success();
        let seconds: Vec<f64> = output.lines().map(str::parse).collect::<Result<_, _>>()?;
        Ok(self.bytes as f64 * 8e-6 / Spread::of(seconds).median)
    }
}
