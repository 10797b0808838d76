//! What a rank tells its controllers. Any of them may be new, or may have lost its stream.

use swml_proto::{
    Embedding, Leave, MeetingPoint, Met, Offer, Order, Proposal, Standing, join_step::Step,
};

/// All that a rank has to say. Each stream gets each part once, and again when that changes.
#[derive(Default)]
pub(super) struct Statement {
    pub proposal: Option<Proposal>,
    pub met: Option<Met>,
    pub embedding: Option<Embedding>,
    pub standing: Option<Standing>,
    /// Only rank 0 gives any.
    pub order: Option<Order>,
    pub leave: Option<Leave>,
}

/// How much of the statement a stream has had.
#[derive(Default)]
pub(super) struct Sent {
    pub met: bool,
    /// Whether the offer had its embedding.
    pub offer: Option<bool>,
    standing: u64,
    order: u64,
    leave: bool,
}

impl Statement {
    /// The job's meeting point, once the ranks have met.
    pub fn meeting_point(&self) -> Option<MeetingPoint> {
        self.met.as_ref()?.agreed?.meeting_point
    }

    /// Gives `send` what a stream has not had yet. `offer` is what the rank can do at its other end.
    pub fn tell(&self, offer: Option<&Offer>, sent: &mut Sent, mut send: impl FnMut(Step)) {
        let Self { proposal, met, embedding, standing, order, leave } = self;
        if let Some(met) = met.as_ref().filter(|_| !sent.met) {
            sent.met = true;
            send(Step::Met(met.clone()));
        }
        if let Some(offer) =
            offer.filter(|_| proposal.is_some() && sent.offer != Some(embedding.is_some()))
        {
            sent.offer = Some(embedding.is_some());
            send(Step::Offer(Offer {
                proposal: *proposal,
                embedding: embedding.clone(),
                ..offer.clone()
            }));
        }
        if let Some(standing) = standing.as_ref().filter(|it| it.serial > sent.standing) {
            sent.standing = standing.serial;
            send(Step::Standing(standing.clone()));
        }
        if let Some(order) = order.as_ref().filter(|it| it.serial > sent.order) {
            sent.order = order.serial;
            send(Step::Order(order.clone()));
        }
        if let Some(leave) = leave.as_ref().filter(|_| !sent.leave) {
            sent.leave = true;
            send(Step::Leave(leave.clone()));
        }
    }
}
