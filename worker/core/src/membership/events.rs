//! Takes each answer of the system, and each controller's news, to the part that it concerns.

use std::time::Duration;

use swml_proto::{Ended, job_news::News};

use super::{Event, Membership, Miss, MissKind, Stage, Stream, System, joining};
use crate::{Error, printable};

impl Membership {
    pub fn handle(&mut self, event: Event, now: Duration, system: &mut dyn System) {
        let Self { config, controllers, epochs, stage, .. } = self;
        let mut outcome = Ok(());
        match event {
            Event::News(stream, news) => outcome = self.hear(stream, news, system),
            Event::Closed(stream, miss) => controllers.note_closed(stream, miss, now, system),
            Event::Host(host) => {
                if let Stage::Joining(joining) = stage {
                    joining.host = Some(host);
                }
            }
            Event::Echo(path, datagram) => {
                let daemons = controllers.all.iter_mut().filter_map(|it| it.reach.as_mut());
                let embedded =
                    epochs.iter_mut().flat_map(|it| it.embedding.reaches().map(|it| it.1));
                daemons.chain(embedded).for_each(|reach| reach.handle(path, &datagram));
            }
            Event::Resolved(..) | Event::Described(..) => {
                if let Event::Described(address, Err(Miss { kind: MissKind::Stopped, .. })) = event
                {
                    outcome = controllers.note_stopped(config, address, system);
                }
                controllers.discovery.handle(event, now);
            }
        }
        outcome.unwrap_or_else(|error| self.fail(error));
    }

    /// The end of the job is an error.
    fn hear(&mut self, stream: Stream, news: News, system: &mut dyn System) -> Result<(), Error> {
        let Some(controller) = self.controllers.of_stream(stream) else { return Ok(()) };
        let address = controller.address;
        match news {
            // The Tofino's format cannot move to other slots.
            News::Admitted(new)
                if self.config.claim.roce
                    && self.epochs.is_some()
                    && controller.key != Some(new.key) =>
            {
                return Err(Error::SwitchStopped { address });
            }
            News::Admitted(admitted) => controller.note_admitted(admitted, system.paths()),
            News::Withdrawn(withdrawn) => controller.note_withdrawn(withdrawn, system.paths()),
            News::Met(met) => {
                controller.note_met();
                joining::note_met(&self.config, &mut self.controllers, met)?;
            }
            News::Formed(formed) => controller.note_formed(formed, &self.config)?,
            News::Standing(standing) => {
                self.coordinator.iter_mut().for_each(|it| it.hear(standing.clone()))
            }
            News::Order(order) if order.serial > self.order.serial => self.order = order,
            News::Report(report) => controller.report = Some(report),
            News::Absent(absent) => controller.absent = absent.ranks,
            News::Left(left) if left.rank != self.config.claim.rank => self.departures.hear(&left),
            News::Over(_) => self.is_over = true,
            News::Awaited(awaited) if awaited.text != self.awaited && self.epochs.is_none() => {
                let job = &self.config.claim.name;
                tracing::info!("job {job:?} at {address} waits for {}", printable(&awaited.text));
                self.awaited = awaited.text;
            }
            News::Awaited(awaited) => controller.awaited = awaited.text,
            News::Order(_) | News::Left(_) => {}
            News::Ended(Ended { reason, is_over_limit }) => {
                let reason = format!("{} (at {address})", printable(&reason));
                self.is_over = true;
                return Err(match is_over_limit {
                    true => Error::OverLimit(reason),
                    false => Error::JobEnded(format!("the daemon has ended the job: {reason}")),
                });
            }
        }
        Ok(())
    }
}
