//! The controllers that a rank has a stream with, and what each has said.

use std::net::SocketAddr;

use swml_membership::BROKEN_STREAM;
use swml_proto::{
    Cause, Claim, DescribeResponse, Ended, Formed, Inquiry, Leave, Offer, Reach, Report,
    job_news::News, join_step::Step,
};

use super::{Route, Stream, System, discovery::leave_out};
use crate::{Error, printable};

/// A daemon's controller, or a meeting point.
pub(super) struct Controller {
    pub address: SocketAddr,
    pub description: DescribeResponse,
    pub stream: Stream,
    /// There is at least one, the likeliest first.
    pub routes: Vec<Route>,
    pub heard: Heard,
    pub offer: Offer,
}

#[derive(Default)]
pub(super) struct Heard {
    pub key: Option<u64>,
    pub formed: Option<Formed>,
    pub agreed: Option<Reach>,
    pub report: Option<Report>,
    /// The errors that name ranks which have left.
    pub departures: Vec<(Error, Cause)>,
}

impl Controller {
    pub fn is_daemon(&self) -> bool {
        !self.description.is_meeting_point
    }

    pub fn key(&self) -> u64 {
        self.heard.key.unwrap_or_default()
    }

    pub fn inquire(&mut self, system: &mut dyn System) {
        self.heard.report = None;
        system.send(self.stream, Step::Inquiry(Inquiry {}));
    }
}

#[derive(Default)]
pub(super) struct Controllers {
    pub joined: Vec<Controller>,
    /// The streams on which the rank has left, until the other end has taken note.
    pub closing: Vec<Stream>,
    last_wait: String,
}

impl Controllers {
    pub fn claim(
        &mut self,
        claim: &Claim,
        address: SocketAddr,
        description: DescribeResponse,
        routes: Vec<Route>,
        system: &mut dyn System,
    ) {
        let claim = Claim { ipv4: routes[0].from.into(), mac: routes[0].mac, ..claim.clone() };
        let (stream, heard, offer) =
            (system.claim(address, claim), Heard::default(), Offer::default());
        self.joined.push(Controller { address, description, stream, routes, heard, offer });
    }

    /// The end of the job is an error.
    pub fn hear(&mut self, job: &str, stream: Stream, news: News) -> Result<(), Error> {
        let Some(Controller { address, heard, .. }) =
            self.joined.iter_mut().find(|it| it.stream == stream)
        else {
            return Ok(());
        };
        match news {
            News::Admitted(admitted) => heard.key = Some(admitted.key),
            News::Formed(formed) => heard.formed = Some(formed),
            News::Agreed(reach) => heard.agreed = Some(reach),
            News::Report(report) => heard.report = Some(report),
            News::Left(left) => {
                let (address, reason) = (printable(&left.address), printable(&left.reason));
                let (rank, is_mismatch) = (left.rank as usize, left.cause() == Cause::Mismatched);
                let error = Error::RankLeft { rank, address, reason, is_mismatch };
                heard.departures.push((error, left.cause()));
            }
            News::Awaited(awaited) if awaited.text != self.last_wait => {
                tracing::info!("job {job:?} at {address} waits for {}", printable(&awaited.text));
                self.last_wait = awaited.text;
            }
            News::Awaited(_) => {}
            News::Ended(Ended { reason, is_over_limit }) => {
                let reason = format!("{} (at {address})", printable(&reason));
                return Err(match is_over_limit {
                    true => Error::OverLimit(reason),
                    false => Error::JobEnded(format!("the daemon has ended the job: {reason}")),
                });
            }
        }
        Ok(())
    }

    /// Losing a controller is an error, unless it has refused the claim and others remain.
    pub fn note_closed(&mut self, stream: Stream, error: Option<Error>) -> Result<(), Error> {
        self.closing.retain(|&other| other != stream);
        let Some(index) = self.joined.iter().position(|it| it.stream == stream) else {
            return Ok(());
        };
        let lost @ Controller { address, .. } = self.joined.remove(index);
        match error {
            Some(Error::Refused(why)) if lost.heard.key.is_none() && !self.joined.is_empty() => {
                leave_out(&Error::Refused(format!("at {address}, {why}")));
                Ok(())
            }
            Some(refusal @ Error::Refused(_)) => Err(refusal),
            _ if !lost.is_daemon() => {
                let (address, reason) = (address.ip().to_string(), BROKEN_STREAM.into());
                Err(Error::RankLeft { rank: 0, address, reason, is_mismatch: false })
            }
            error => Err(error.unwrap_or(Error::SwitchStopped { address })),
        }
    }

    /// Leaves the controllers that `chosen` picks. Their news is ignored from then on.
    pub fn leave(
        &mut self,
        chosen: impl Fn(&Controller) -> bool,
        error: Option<&Error>,
        lingers: bool,
        system: &mut dyn System,
    ) {
        let is_mismatch = matches!(error, Some(Error::Mismatch));
        let leave =
            Leave { error: error.map(Error::to_string).unwrap_or_default(), lingers, is_mismatch };
        for Controller { stream, .. } in self.joined.extract_if(.., |it| chosen(it)) {
            system.send(stream, Step::Leave(leave.clone()));
            self.closing.push(stream);
        }
    }

    pub fn daemons(&mut self) -> impl Iterator<Item = &mut Controller> {
        self.joined.iter_mut().filter(|controller| controller.is_daemon())
    }

    /// What the controllers have said of why the job waits. A meeting point knows only who is missing.
    pub fn diagnosis(&mut self) -> String {
        let is_forming = |it: &Controller| !it.is_daemon() && it.heard.formed.is_none();
        if self.joined.iter().any(is_forming) && !self.last_wait.is_empty() {
            return format!(" The job waits for {}", printable(&self.last_wait));
        }
        let has_several = self.daemons().count() > 1;
        let texts = self.daemons().filter_map(|Controller { address, heard, .. }| {
            let text =
                Some(printable(&heard.report.as_ref()?.diagnosis)).filter(|it| !it.is_empty())?;
            let place = if has_several { format!(" at {address}") } else { String::new() };
            Some(format!(" The daemon{place} says: {text}"))
        });
        texts.collect()
    }
}
