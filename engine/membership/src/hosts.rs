//! What a job's offers say of its hosts.

use swml_limits::{Refusal, require};
use swml_proto::{Embedding, Host, Offer};
use swml_wire::MAX_WORKERS;

/// Returns the hosts in the order of their lowest ranks, and the host of each rank. Unless the job
/// embeds shares, each rank counts as a host.
pub(crate) fn group(offers: &[Offer]) -> Result<(Vec<Host>, Vec<u8>), Refusal> {
    let (mut hosts, mut ids, mut places) = (Vec::new(), Vec::new(), Vec::new());
    for (leader, offer) in (0..).zip(offers) {
        let id = offer.embedding.as_ref().map(|embedding| embedding.host_id);
        let place = ids.iter().position(|known| id.is_some() && *known == id).unwrap_or(ids.len());
        if place == ids.len() {
            require!(
                place < MAX_WORKERS,
                OverLimit,
                "its ranks are on more than {MAX_WORKERS} hosts, which is the limit; ranks in \
                 separate network namespaces count as separate hosts"
            );
            let Embedding { location, ports, .. } = offer.embedding.clone().unwrap_or_default();
            hosts.push(Host { leader, location, ports });
            ids.push(id);
        }
        places.push(place as u8);
    }
    Ok((hosts, places))
}
