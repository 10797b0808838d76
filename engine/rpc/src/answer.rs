//! What every request goes through: the peer's admission, and the status of a refusal.

use swml_limits::{Refusal, RefusalKind::*};
use tonic::{Request, Response, Status};

use crate::{Peer, Venue};

pub type Reply<T> = Result<Response<T>, Status>;

/// Runs `method` for a peer that is admitted, and tells the venue of a refusal.
pub async fn answer<Q, R, F>(
    venue: &impl Venue,
    request: Request<Q>,
    method: impl FnOnce(Q, Peer) -> F,
) -> Reply<R>
where
    F: Future<Output = Result<R, Refusal>>,
{
    let peer = request.extensions().get::<Peer>().expect("every connection has one").clone();
    let client = peer.client.clone();
    let outcome = match peer.admission.clone() {
        Ok(()) => {
            peer.handshake.end();
            method(request.into_inner(), peer).await
        }
        Err(refusal) => Err(refusal),
    };
    outcome.map(Response::new).map_err(|refusal| {
        let role = client.role().clone();
        venue.refused(client.ip(), role, &refusal);
        status_of(refusal)
    })
}

fn status_of(Refusal { kind, text }: Refusal) -> Status {
    match kind {
        Forbidden => Status::permission_denied(text),
        Invalid | OverLimit => Status::invalid_argument(text),
        Taken => Status::already_exists(text),
        Full => Status::resource_exhausted(text),
        Unsuitable | PacketSize(_) | NoSuchJob | Transport | Stale | ClassVersion => {
            Status::failed_precondition(text)
        }
    }
}
