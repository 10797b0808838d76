//! Keeps a call's embedded shares in step with its daemons, and with each other.
//!
//! A block only ever waits for blocks of its own call or an earlier one. Another host may not make
//! its next call until this one has ended.

use std::ops::Range;

use super::{Exchange, meter::Load};

/// Embedded shares may be ahead of the daemons by this part of a call.
const HEAD_START: f64 = 0.03;
/// One may be ahead of the slowest by this many of its windows.
const WINDOWS_AHEAD: f64 = 2.0;
/// Blocks with owners load only one direction of a link, so what a share lags shows in full.
const WINDOWS_AHEAD_IF_OWNED: f64 = 0.75;

/// Sets the limits of the exchanges after the first `daemons`. `calls` has the load of each running
/// call, whether its embedded shares have their own hosts' blocks, and the numbers of its blocks in
/// each exchange.
pub fn limit<'a>(
    exchanges: &mut [Exchange],
    daemons: usize,
    calls: impl Iterator<Item = (Load, bool, &'a [Range<u64>])> + Clone,
) {
    let (daemons, embedded) = exchanges.split_at_mut(daemons);
    if embedded.is_empty() {
        return;
    }
    let calls =
        calls.map(|(load, are_owned, numbers)| (load, are_owned, numbers.split_at(daemons.len())));

    // Left alone, the embedded shares would take the hosts' links first, and the daemons would
    // finish with those links half empty.
    let allowed = calls.clone().find_map(|(load, _, (of_daemons, numbers))| {
        let (count, head_start): (fn(&Exchange) -> u64, _) = match load {
            Load::Light => return None,
            Load::Full => (Exchange::sent, HEAD_START),
            Load::Calibration => (Exchange::done, -1.0),
        };
        let part = progress(daemons, of_daemons, count);
        (part < 1.0).then_some(((part + head_start).clamp(0.0, 1.0), numbers))
    });
    for (share, exchange) in embedded.iter_mut().enumerate() {
        exchange.set_limit(allowed.map_or(u64::MAX, |(part, numbers)| at(part, &numbers[share])));
    }

    // A share whose window a loss has shrunk would fall behind, and end the call alone with all
    // hosts on its one link. When the others wait for it, their queues drain and it catches up.
    let slowest = calls.clone().find_map(|(_, are_owned, (_, numbers))| {
        let each = embedded.chunks(1).zip(numbers.chunks(1));
        let part =
            each.map(|(it, numbers)| progress(it, numbers, Exchange::sent)).fold(1.0, f64::min);
        let windows = if are_owned { WINDOWS_AHEAD_IF_OWNED } else { WINDOWS_AHEAD };
        (part < 1.0).then_some((part, numbers, windows))
    });

    // A host that sent its values faster than it got those for its own share would fill its link,
    // and so hold up the receipts that the others need to send theirs.
    let own = embedded.iter().position(|it| it.plan().is_own);
    let incoming = own.and_then(|own| {
        calls.filter(|&(_, are_owned, _)| are_owned).find_map(|(_, _, (_, numbers))| {
            let part = progress(&embedded[own..=own], &numbers[own..], Exchange::answered);
            (part < 1.0).then_some((part, numbers, WINDOWS_AHEAD_IF_OWNED))
        })
    });
    for (part, numbers, windows) in slowest.into_iter().chain(incoming) {
        embedded
            .iter_mut()
            .zip(numbers)
            .for_each(|(it, numbers)| it.stay_near(at(part, numbers), windows));
    }
}

/// The number that lies this `part` of the way through `numbers`.
fn at(part: f64, numbers: &Range<u64>) -> u64 {
    numbers.start + (part * (numbers.end - numbers.start) as f64).ceil() as u64
}

/// The part of some shares' blocks that `count` has got past, which is 1 if they have none.
fn progress(exchanges: &[Exchange], numbers: &[Range<u64>], count: fn(&Exchange) -> u64) -> f64 {
    let (mut past, mut all) = (0, 0);
    for (exchange, &Range { start, end }) in exchanges.iter().zip(numbers) {
        past += count(exchange).clamp(start, end) - start;
        all += end - start;
    }
    if all == 0 { 1.0 } else { past as f64 / all as f64 }
}
