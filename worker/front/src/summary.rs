//! The lines by which a front end's rank 0 tells an unedited program's user what swml does.

use std::{
    io::{Write, stderr},
    sync::Once,
};

use bytesize::ByteSize;
use swml_worker::{Environment, Worker};
use tracing::level_filters::LevelFilter;

/// A program that moves less than this has nothing to gain.
const WORTH_A_WARNING: u64 = 64 << 20;

pub fn announce(worker: &Worker) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| say(LevelFilter::INFO, &worker.to_string()));
}

pub fn report(through_swml: u64, bypassed: u64, other: &str) {
    let (through_swml, bypassed) = (ByteSize(through_swml), ByteSize(bypassed));
    say(
        LevelFilter::INFO,
        &format!("{through_swml} went through swml, and {bypassed} through {other}"),
    );
}

pub fn warn_of_bypass(through_swml: u64, bypassed: u64, other: &str, advice: &str) {
    static ONCE: Once = Once::new();
    if bypassed > through_swml && bypassed >= WORTH_A_WARNING {
        let percent =
            u128::from(bypassed) * 100 / (u128::from(bypassed) + u128::from(through_swml));
        let text = format!("{percent}% of the bytes bypass swml, through {other}: {advice}");
        ONCE.call_once(|| warn(&text));
    }
}

pub fn warn(text: &str) {
    say(LevelFilter::WARN, &format!("warning: {text}"));
}

pub fn error(text: &str) {
    say(LevelFilter::ERROR, &format!("error: {text}"));
}

/// One write keeps the line whole among other ranks' output.
fn say(level: LevelFilter, text: &str) {
    if Environment::read().log.ok().flatten().is_none_or(|chosen| chosen >= level) {
        stderr().write_all(format!("swml: {text}\n").as_bytes()).ok();
    }
}
