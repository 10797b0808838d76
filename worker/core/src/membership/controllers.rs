//! All controllers of a rank: how each is found and lost, and what they say together.

use std::{net::SocketAddr, time::Duration};

use swml_limits::MAX_DAEMONS;
use swml_membership::BROKEN_STREAM;
use swml_proto::{Cause, DescribeResponse, Leave, Left, join_step::Step};

use swml_wire::native;

use super::{
    Config, Miss, MissKind, Stream, System, controller::Controller, discovery::Discovery,
    reach::too_narrow, statement::Statement,
};
use crate::{Error, printable};

pub(super) struct Controllers {
    pub discovery: Discovery,
    /// They are in the order of their instances.
    pub all: Vec<Controller>,
    pub statement: Statement,
    /// The streams on which the rank has left, until the other end has taken note.
    pub closing: Vec<Stream>,
    /// It names rank 0, once the job's meeting point has closed.
    pub closed_meeting_point: Option<Left>,
    /// The length of the job's IP packets, once that is settled.
    pub needed_payload: usize,
}

impl Controllers {
    pub fn new(config: &Config, now: Duration) -> Self {
        let (all, statement, closing, closed_meeting_point, needed_payload) = Default::default();
        Self {
            discovery: Discovery::new(config, now),
            all,
            statement,
            closing,
            closed_meeting_point,
            needed_payload,
        }
    }

    /// Claims a place with each controller that has answered, if this rank can work with it.
    pub fn claim_found(
        &mut self,
        config: &Config,
        now: Duration,
        system: &mut dyn System,
    ) -> Result<(), Error> {
        for (address, description) in self.discovery.take_found(now) {
            let instance = description.map(|it| it.instance);
            if self.lost(address).is_some_and(|it| Some(it.description.instance) != instance) {
                self.note_stopped(config, address, system)?;
            }
            match self.place_with(config, address, description, system) {
                Ok(Some(index)) => {
                    let is_spare = !self.all[index].is_daemon() && self.discovery.has_daemons();
                    let claim = if is_spare { &config.spare_claim() } else { &config.claim };
                    self.all[index].claim(claim, self.statement.met.as_ref(), now, system);
                    continue;
                }
                Ok(None) => self.discovery.note_alias(address),
                Err(miss) => self.discovery.note_miss(address, Some(miss), now),
            }
            system.hang_up(address);
        }
        Ok(())
    }

    /// Returns the index of the controller that needs a claim, unless the rank has enough without.
    fn place_with(
        &mut self,
        config: &Config,
        address: SocketAddr,
        description: Option<DescribeResponse>,
        system: &mut dyn System,
    ) -> Result<Option<usize>, Miss> {
        let unfit = |why: String| Miss { kind: MissKind::Unfit, error: Error::Refused(why) };
        let description =
            description.ok_or_else(|| unfit("it has only the Tofino's format".into()))?;
        let mtu = description.mtu as usize;
        let index = self.all.partition_point(|it| it.description.instance < description.instance);
        match self.all.get(index).filter(|it| it.description.instance == description.instance) {
            Some(known) if known.stream.is_some() => return Ok(None),
            Some(_) => self.all[index].address = address,
            None if config.claim.roce && self.open().next().is_some() => return Ok(None),
            None if !self.is_of_this_job(&description) => {
                return Err(unfit("it is another job's".into()));
            }
            None if !description.is_meeting_point && self.daemons().count() == MAX_DAEMONS => {
                return Err(unfit(format!("a job uses at most {MAX_DAEMONS} daemons")));
            }
            None => {
                let is_spare = self.discovery.has_daemons();
                let mut new =
                    Controller::new(config, address, description, is_spare, system.paths())?;
                new.prefer_routes_for(self.needed_payload);
                // Only a new description would show that its MTU has been raised.
                if new.is_daemon()
                    && native::payload_towards(new.route().to, mtu) < self.needed_payload
                {
                    let error = too_narrow(new.route().to, mtu, self.needed_payload);
                    return Err(Miss { kind: MissKind::Unfit, error });
                }
                self.all.insert(index, new);
            }
        }
        Ok(Some(index))
    }

    /// Once the ranks have met, they know which meeting point is theirs.
    fn is_of_this_job(&self, description: &DescribeResponse) -> bool {
        let is_own =
            self.statement.meeting_point().is_some_and(|it| it.instance == description.instance);
        is_own || !description.is_meeting_point || self.statement.met.is_none()
    }

    fn lost(&self, address: SocketAddr) -> Option<&Controller> {
        self.all.iter().find(|it| it.address == address && it.stream.is_none())
    }

    /// The controller at `address` has ended, if the rank had lost its stream with one.
    pub fn note_stopped(
        &mut self,
        config: &Config,
        address: SocketAddr,
        system: &mut dyn System,
    ) -> Result<(), Error> {
        let Some(lost) = self.lost(address) else { return Ok(()) };
        let has_met = self.statement.met.is_some();
        // Otherwise rank 0 may still have had the meeting point of its last job open.
        if !lost.is_daemon() && (has_met || config.claim.is_introduced) {
            let (address, reason, cause) =
                (address.ip().to_string(), BROKEN_STREAM.into(), Cause::Died.into());
            self.closed_meeting_point =
                Some(Left { rank: 0, address, reason, cause, ..Left::default() });
        }
        self.remove(|it| it.address == address && it.stream.is_none(), system);
        // The Tofino's format cannot move to another switch.
        if config.claim.roce && has_met { Err(Error::SwitchStopped { address }) } else { Ok(()) }
    }

    pub fn note_closed(
        &mut self,
        stream: Stream,
        miss: Option<Miss>,
        now: Duration,
        system: &mut dyn System,
    ) {
        self.closing.retain(|&other| other != stream);
        let Some(controller) = self.of_stream(stream) else { return };
        let address = controller.address;
        controller.note_closed(now);
        if miss.as_ref().is_some_and(|miss| !miss.may_pass()) {
            self.remove(|it| it.address == address, system);
        }
        self.discovery.note_miss(address, miss, now);
    }

    /// Leaves the controllers that `chosen` picks, but not the job.
    pub fn move_from(
        &mut self,
        chosen: impl Fn(&Controller) -> bool,
        now: Duration,
        system: &mut dyn System,
    ) {
        for controller in self.all.iter().filter(|it| it.stream.is_some() && chosen(it)) {
            controller.send(Step::Leave(Leave { moves: true, ..Leave::default() }), system);
            self.discovery.note_miss(controller.address, controller.trouble(), now);
        }
        self.remove(chosen, system);
    }

    /// Sends every controller the rank's last step.
    pub fn leave(&mut self, leave: &Leave, system: &mut dyn System) {
        self.tell(system);
        self.open().for_each(|controller| controller.send(Step::Leave(leave.clone()), system));
        self.closing = self.open().filter_map(|controller| controller.stream).collect();
        self.remove(|_| true, system);
    }

    fn remove(&mut self, chosen: impl Fn(&Controller) -> bool, system: &mut dyn System) {
        for mut controller in self.all.extract_if(.., |it| chosen(it)) {
            controller.forget_place(system.paths());
        }
    }

    /// First probes end by `deadline`.
    pub fn poll(&mut self, deadline: Duration, now: Duration, system: &mut dyn System) {
        let is_forgotten =
            |it: &Controller| it.stream.is_none() && !self.discovery.lists(it.address);
        let is_stray = |it: &Controller| !self.is_of_this_job(&it.description);
        let unwanted = self.all.iter().filter(|it| is_forgotten(it) || is_stray(it));
        let unwanted: Vec<_> = unwanted.map(|it| it.description.instance).collect();
        self.move_from(|it| unwanted.contains(&it.description.instance), now, system);
        self.all
            .iter_mut()
            .for_each(|controller| controller.poll(self.needed_payload, deadline, now, system));
    }

    pub fn tell(&mut self, system: &mut dyn System) {
        self.all.iter_mut().for_each(|controller| controller.tell(&self.statement, system));
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.all.iter().filter_map(Controller::next_tick).chain(self.discovery.next_tick()).min()
    }

    pub fn of_stream(&mut self, stream: Stream) -> Option<&mut Controller> {
        self.all.iter_mut().find(|controller| controller.stream == Some(stream))
    }

    pub fn open(&self) -> impl Iterator<Item = &Controller> {
        self.all.iter().filter(|controller| controller.stream.is_some())
    }

    pub fn daemons(&self) -> impl Iterator<Item = &Controller> {
        self.open().filter(|controller| controller.is_daemon())
    }

    pub fn meeting_point(&self) -> Option<&Controller> {
        self.open().find(|controller| !controller.is_daemon())
    }

    /// Why each daemon is of no use to this rank, and which name or address that is.
    pub fn troubles(&self) -> Vec<(String, Miss)> {
        let own = self.daemons().filter_map(|it| Some((it.address.to_string(), it.trouble()?)));
        self.discovery.misses(false).into_iter().chain(own).collect()
    }

    /// The first rank that has died, or else one that is silent. One controller may only be cut off
    /// from it, so each of those that `is_trusted` must miss it too.
    pub fn absent(&self, is_trusted: impl Fn(&Controller) -> bool) -> Option<&Left> {
        let witnesses = || self.open().filter(|it| it.formed.is_some() && is_trusted(it));
        let is_missed =
            |left: &&Left| witnesses().all(|it| it.absent.iter().any(|it| it.rank == left.rank));
        let accused = self.all.iter().flat_map(|it| &it.absent).chain(&self.closed_meeting_point);
        accused.filter(is_missed).min_by_key(|left| left.cause() != Cause::Died)
    }

    /// What the daemons have said of why the job waits.
    pub fn diagnosis(&self) -> String {
        let has_several = self.daemons().count() > 1;
        let texts = self.daemons().filter_map(|Controller { address, report, .. }| {
            let text = Some(printable(&report.as_ref()?.diagnosis)).filter(|it| !it.is_empty())?;
            let place = if has_several { format!(" at {address}") } else { String::new() };
            Some(format!(" The daemon{place} says: {text}"))
        });
        texts.collect()
    }
}
