//! A controller with a clock that the test moves, and the ranks' ends of its streams.

use std::{collections::BTreeMap, io, net::SocketAddr};

use swml_limits::Refusal;
use swml_membership::{Event, Loss, NamedJob, NamedJobs, SETTLE_TIME, Switch, Ticket};
use swml_proto::{
    Cause, Claim, JobNews, Leave, Left, Offer, Terms, job_news::News, join_step::Step,
};
use swml_switch::{Change, JobId, JobSpec, Nanos};
use swml_wire::native;
use tokio::sync::mpsc::Receiver;

pub const PORT: u16 = 50099;
pub const MTU: usize = 9000;
pub const SETTLE: Nanos = SETTLE_TIME.as_nanos() as Nanos;
pub const SECOND: Nanos = 1_000_000_000;
/// The call timeout that every claim gives.
pub const TIMEOUT: Nanos = 60 * SECOND;
pub const SMALL: Terms = terms(128, 8, 1);

#[derive(Default)]
pub struct Cores {
    pub jobs: BTreeMap<JobId, JobSpec>,
    pub is_out_of_memory: bool,
    pub log: Vec<String>,
}

impl Switch for Cores {
    fn apply(&mut self, changes: &[Change]) -> io::Result<()> {
        for change in changes {
            match change {
                Change::Job(_, Some(_)) if self.is_out_of_memory => {
                    return Err(io::ErrorKind::OutOfMemory.into());
                }
                Change::Job(id, Some(spec)) => drop(self.jobs.insert(*id, spec.clone())),
                Change::Job(id, None) => drop(self.jobs.remove(id)),
                Change::Member(id, sender, _) => assert!(*sender < self.jobs[id].workers),
                _ => {}
            }
        }
        Ok(())
    }

    fn record(&mut self, _: &NamedJob, event: Event<'_>) {
        self.log.push(match event {
            Event::Joined { rank, .. } => format!("{rank} joined"),
            Event::Left { rank, why, .. } => format!("{rank} left: {why}"),
            Event::Ended { why } => format!("ended: {why}"),
            Event::NoPlace => "no place".into(),
        });
    }
}

#[derive(Debug)]
pub struct Rank {
    pub ticket: Ticket,
    pub channel: Receiver<JobNews>,
}

impl Rank {
    /// All news since it was last asked.
    pub fn all_news(&mut self) -> Vec<News> {
        std::iter::from_fn(|| self.channel.try_recv().ok()?.news).collect()
    }

    /// The latest news since it was last asked.
    pub fn news(&mut self) -> Option<News> {
        self.all_news().pop()
    }

    #[track_caller]
    pub fn assert_ended(&mut self, words: &str) {
        let news = self.news();
        assert!(matches!(&news, Some(News::Ended(it)) if it.reason.contains(words)), "{news:?}");
        assert!(self.channel.is_closed());
    }

    /// The departures that it has been told of since it was last asked.
    pub fn departures(&mut self) -> Vec<Left> {
        let news = self.all_news().into_iter();
        news.filter_map(|it| if let News::Left(left) = it { Some(left) } else { None }).collect()
    }

    /// The absent ranks, if they are its latest news.
    pub fn absent(&mut self) -> Option<Vec<(u32, Cause)>> {
        let News::Absent(absent) = self.news()? else { return None };
        Some(absent.ranks.iter().map(|left| (left.rank, left.cause())).collect())
    }

    #[track_caller]
    pub fn terms(&mut self) -> Terms {
        let Some(News::Formed(formed)) = self.news() else { panic!("its job has not formed") };
        formed.terms.unwrap()
    }
}

pub struct Rig {
    pub jobs: NamedJobs,
    pub cores: Cores,
    pub now: Nanos,
    claims: u16,
}

/// Each rank is always the same process, unless a test gives it another nonce.
pub fn claim(name: &str, rank: u32, num_workers: u32) -> Claim {
    Claim {
        name: name.into(),
        rank,
        num_workers,
        nonce: rank.into(),
        native_version: native::VERSION,
        timeout_seconds: (TIMEOUT / SECOND) as u32,
        ..Claim::default()
    }
}

pub const fn terms(payload: usize, window: usize, packets_per_message: u32) -> Terms {
    Terms {
        payload: payload as u32,
        window: window as u32,
        packets_per_message,
        threads: 1,
        lone_window: None,
        slots: 0,
    }
}

impl Rig {
    pub fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let jobs = NamedJobs::new(move || rng.u64(..));
        Self { jobs, cores: Cores::default(), now: 0, claims: 0 }
    }

    /// A running job over UDP, whose news and log have been read.
    pub fn running(ranks: usize) -> (Self, Vec<Rank>) {
        let mut rig = Self::new();
        let mut ranks = rig.form(false, &vec![SMALL; ranks]);
        ranks.iter_mut().for_each(|rank| assert_eq!(rank.terms(), SMALL));
        rig.cores.log.clear();
        (rig, ranks)
    }

    /// The `n`th claim comes from port `n`.
    pub fn claim_on(&mut self, port: u16, claim: &Claim) -> Result<Rank, Refusal> {
        self.claims += 1;
        let peer = SocketAddr::from(([198, 18, 0, 1], self.claims));
        let (ticket, channel) = self.jobs.claim(port, claim, peer, self.now, &mut self.cores)?;
        Ok(Rank { ticket, channel })
    }

    pub fn admit(&mut self, claim: &Claim) -> Rank {
        self.claim_on(PORT, claim).unwrap()
    }

    pub fn join(&mut self, name: &str, rank: u32, workers: u32) -> Rank {
        self.admit(&claim(name, rank, workers))
    }

    pub fn refusal(&mut self, claim: &Claim) -> Refusal {
        self.claim_on(PORT, claim).unwrap_err()
    }

    pub fn step(&mut self, rank: &Rank, step: Step) {
        self.jobs.step(rank.ticket, step, MTU, self.now, &mut self.cores);
    }

    pub fn offer(&mut self, rank: &Rank, terms: Terms) {
        self.step(rank, Step::Offer(Offer { terms: Some(terms), ..Offer::default() }));
    }

    /// The rank says why it leaves, and closes its stream.
    pub fn leave(&mut self, rank: &Rank, error: &str) {
        self.step(rank, Step::Leave(Leave { error: error.into(), ..Leave::default() }));
        self.lose(rank, Loss::Closed);
    }

    pub fn lose(&mut self, rank: &Rank, loss: Loss) {
        self.jobs.lose(rank.ticket, loss, self.now, &mut self.cores);
    }

    /// As a controller does, it ticks only if that is asked for.
    pub fn wait(&mut self, time: Nanos) {
        self.now += time;
        if self.jobs.needs_ticks() {
            self.jobs.tick(self.now, &mut self.cores);
        }
    }

    /// Forms a job with a rank for each offer.
    pub fn form(&mut self, roce: bool, offers: &[Terms]) -> Vec<Rank> {
        let mut ranks = Vec::new();
        for (rank, &terms) in (0..).zip(offers) {
            let rank = self.admit(&Claim { roce, ..claim("job", rank, offers.len() as u32) });
            self.offer(&rank, terms);
            ranks.push(rank);
        }
        self.wait(SETTLE);
        ranks
    }

    pub fn only_job(&self) -> &NamedJob {
        let [job] = self.jobs.iter().collect::<Vec<_>>()[..] else { panic!("there is not one") };
        job
    }
}
