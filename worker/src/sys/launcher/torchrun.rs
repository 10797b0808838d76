//! Passes a name that rank 0 has just drawn to the other ranks, through the store of torchrun's
//! first node.
//!
//! None of torchrun's variables tells launches apart: ports and run ids repeat, and its nodes count
//! restarts differently. The store outlives restarts, and keeps what earlier attempts left. So each
//! rank draws a new ticket, and rank 0 answers tickets until all ranks have confirmed its name.

use std::{
    collections::BTreeSet,
    io, process,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use swml_membership::rank_list;
use swml_worker_core::{Error, failed_to, membership::QUIET_FOR};

use super::{Joiner, Launch, store::Store};

const MAX_PAUSE: Duration = Duration::from_millis(100);

/// Returns `None` if torchrun shares no store with its ranks. Only ranks of one `label` meet.
pub fn agree_on_name(
    launch: &Launch,
    label: &str,
    joiner: &Joiner<'_>,
) -> Result<Option<String>, Error> {
    let get = |name| launch.variables.get(name);
    let (Some("True"), Some(host), Some(Ok(port))) = (
        get("TORCHELASTIC_USE_AGENT_STORE"),
        get("MASTER_ADDR"),
        get("MASTER_PORT").map(str::parse),
    ) else {
        return Ok(None);
    };
    let _turn = Turn::take(label, joiner.rank)?;
    let agree = || {
        let store = Store::connect(host, port, joiner.timeout)?;
        let meeting = Meeting::enter(store, launch, label, joiner)?;
        if joiner.rank == 0 { meeting.offer_name() } else { meeting.take_name() }
    };
    agree().map(Some).map_err(|failure| match failure {
        Failure::Job(error) => error,
        Failure::Store(cause) => failed_to(&format!(
            "agree on the job's name through torchrun's store at {host}:{port}, which is gone \
                 if the first node's torchrun has ended"
        ))(cause),
    })
}

/// Each has a process id, since a forked child inherits the set.
static TURNS: Mutex<BTreeSet<(u32, String, usize)>> = Mutex::new(BTreeSet::new());

/// Ranks meet in the order in which they come, and two threads have no order.
struct Turn((u32, String, usize));

impl Turn {
    fn take(label: &str, rank: usize) -> Result<Self, Error> {
        let key = (process::id(), label.into(), rank);
        if TURNS.lock().expect("no holder panics").insert(key.clone()) {
            return Ok(Self(key));
        }
        Err(Error::Invalid(
            "another thread is joining as the same rank, and the two jobs could cross: give each \
             its own name in the option `job`"
                .into(),
        ))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        TURNS.lock().expect("no holder panics").remove(&self.0);
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Store(#[from] io::Error),
    #[error(transparent)]
    Job(#[from] Error),
}

struct Meeting<'a> {
    store: Store,
    launch: &'a Launch,
    joiner: &'a Joiner<'a>,
    attempt: u16,
    /// How the keys of this attempt's tickets for this label begin.
    prefix: String,
}

impl<'a> Meeting<'a> {
    /// The static rendezvous restarts a failed node alone, beside the others' ranks of the attempt
    /// before. Those are made to fail, so that their nodes restart too and the counts agree again.
    /// Any other rendezvous ends all ranks first, and counts the restart only where one failed.
    fn enter(
        store: Store,
        launch: &'a Launch,
        label: &str,
        joiner: &'a Joiner<'a>,
    ) -> io::Result<Self> {
        let get = |name| launch.variables.get(name).unwrap_or_default();
        // Only the static rendezvous keeps its own keys in the ranks' store.
        let is_static =
            store.has(&format!("/{}/torchelastic/role_info/0", get("TORCHELASTIC_RUN_ID")))?;
        let restarts = get("TORCHELASTIC_RESTART_COUNT").parse().ok().filter(|_| is_static);
        let attempt: u16 = restarts.unwrap_or(0);
        (0..attempt).try_for_each(|earlier| store.set(&format!("swml/{earlier}/over"), "1"))?;
        let prefix = format!("swml/{attempt}/job {label}");
        Ok(Self { store, launch, joiner, attempt, prefix })
    }

    fn offer_name(&self) -> Result<String, Failure> {
        let Self { store, prefix, .. } = self;
        let name = format!("torchrun-{:016x}", swml_io::random());
        let mut answered = store.add(&format!("{prefix}/answered"), 0)?;
        self.confirm(&name)?;
        self.wait(&name, || {
            // A ticket that is drawn after all have confirmed is for the next job.
            let tickets = store.add(&format!("{prefix}/tickets"), 0)?;
            if self.have_all_confirmed(&name)? {
                return Ok(Some(()));
            }
            let answer = format!("{name} {} {}", self.rank_age(), self.agent_age());
            for ticket in answered + 1..=tickets {
                store.set(&format!("{prefix}/answer/{ticket}"), &answer)?;
            }
            answered =
                store.add(&format!("{prefix}/answered"), tickets.saturating_sub(answered))?;
            Ok(None)
        })?;
        Ok(name)
    }

    fn take_name(&self) -> Result<String, Failure> {
        let (Self { store, prefix, .. }, own_age) = (self, self.rank_age());
        let ticket = store.add(&format!("{prefix}/tickets"), 1)?;
        let answer = self.wait("", || store.get(&format!("{prefix}/answer/{ticket}")))?;
        let mut words = answer.split(' ');
        let name = words.next().unwrap_or_default();
        let mut ages = words.map_while(|age| age.parse::<u128>().ok());
        // A rank of a dead launch can find a relaunch's store at the same address. But torchrun
        // starts ranks only once its nodes have met, so no rank is older than another's agent.
        if let Some((rank_age, agent_age)) = ages.next().zip(ages.next())
            && (own_age > agent_age || rank_age > self.agent_age())
        {
            let why = "this rank and rank 0 are of different torchrun launches: end what is left \
                       of the earlier launch";
            return Err(Error::JobEnded(why.into()).into());
        }
        self.confirm(name)?;
        self.wait(name, || Ok(self.have_all_confirmed(name)?.then_some(())))?;
        Ok(name.into())
    }

    fn confirm(&self, name: &str) -> io::Result<()> {
        self.store.set(&format!("swml/{name}/{}", self.joiner.rank), "1")?;
        self.store.add(&format!("swml/{name}"), 1).map(drop)
    }

    fn have_all_confirmed(&self, name: &str) -> io::Result<bool> {
        Ok(self.store.add(&format!("swml/{name}"), 0)? >= self.joiner.workers as u64)
    }

    /// `name` is empty until rank 0 has given it.
    fn wait<T>(
        &self,
        name: &str,
        mut poll: impl FnMut() -> io::Result<Option<T>>,
    ) -> Result<T, Failure> {
        let (began, mut has_told) = (Instant::now(), false);
        loop {
            if (self.joiner.is_cancelled)() {
                return Err(Error::Cancelled.into());
            }
            if self.store.has(&format!("swml/{}/over", self.attempt))? {
                let why = "torchrun has restarted another node's ranks: let this one restart too";
                return Err(Error::JobEnded(why.into()).into());
            }
            if let Some(outcome) = poll()? {
                return Ok(outcome);
            }
            if self.joiner.began.elapsed() >= self.joiner.timeout {
                let Joiner { workers, timeout: waited, .. } = *self.joiner;
                let diagnosis = format!("This rank {}.", self.describe_wait(name)?);
                return Err(Error::RanksMissing { workers, waited, diagnosis }.into());
            }
            if !has_told && began.elapsed() > QUIET_FOR {
                tracing::info!("this rank {}", self.describe_wait(name)?);
                has_told = true;
            }
            thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(1), MAX_PAUSE));
        }
    }

    fn describe_wait(&self, name: &str) -> io::Result<String> {
        let mut missing = Vec::new();
        for rank in 0..if name.is_empty() { 1 } else { self.joiner.workers } {
            missing.extend((!self.store.has(&format!("swml/{name}/{rank}"))?).then_some(rank));
        }
        let ranks = if missing.len() == 1 { "rank" } else { "ranks" };
        Ok(format!("waits in torchrun's store for {ranks} {}", rank_list(&missing)))
    }

    /// Milliseconds since torchrun started this rank, or 0 if the lineage does not show that.
    fn rank_age(&self) -> u128 {
        self.age_of_ancestor(0).unwrap_or(0)
    }

    /// The same for this node's torchrun, or else the greatest number.
    fn agent_age(&self) -> u128 {
        self.age_of_ancestor(1).unwrap_or(u128::MAX)
    }

    /// `level` counts up from the process that torchrun started.
    fn age_of_ancestor(&self, level: usize) -> Option<u128> {
        let Launch { variables, lineage } = self.launch;
        let names = ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"];
        let generations = Some(lineage.generations_with(variables, &names)).filter(|&it| it > 0)?;
        lineage.oldest(generations + level)?.age().map(|age| age.as_millis())
    }
}
