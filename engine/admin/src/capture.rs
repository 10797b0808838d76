//! Copies of the frames that the cores receive and send, for `swml capture` and `swml trace`.

use std::{
    io, mem, thread,
    time::{Duration, UNIX_EPOCH},
};

use swml_control::Switch;
use swml_cores::{Capture, CapturedFrame, Direction};

use crate::{connection::Connection, report::Frame};

const COLLECT_EVERY: Duration = Duration::from_millis(20);
/// The size of all cores' buffers together. Frames that come faster than the client reads them fill
/// the buffers, and the rest are missed.
const BUFFER_BYTES: usize = 32 << 20;
const SHORTEST_FRAME: usize = 64;

/// Sends the next `frames` frames. Only one client may do so at a time.
pub fn stream(switch: &Switch, frames: u64, client: &Connection) -> io::Result<()> {
    let outcome = send_frames(switch, frames, client);
    swap_captures(switch, || None);
    outcome
}

fn send_frames(switch: &Switch, mut wanted: u64, client: &Connection) -> io::Result<()> {
    let bytes = BUFFER_BYTES / switch.cpus().len();
    let frames = wanted.min((bytes / SHORTEST_FRAME) as u64) as usize;
    let empty_capture = || Some(Capture::new(frames, bytes));
    swap_captures(switch, empty_capture);
    client.send(())?;

    let mut missed = 0;
    while wanted > 0 {
        thread::sleep(COLLECT_EVERY);
        client.keep_alive()?;
        let captures = swap_captures(switch, empty_capture);
        let mut frames: Vec<_> = captures.iter().flat_map(Capture::frames).collect();
        frames.sort_by_key(|frame| frame.time);
        for frame in frames.into_iter().take(wanted.try_into().unwrap_or(usize::MAX)) {
            client.send(report(switch, frame, mem::take(&mut missed)))?;
            wanted -= 1;
        }
        missed += captures.iter().map(|capture| capture.lost).sum::<u64>();
    }
    Ok(())
}

/// Gives each core a new capture, or none, and returns those that they had.
fn swap_captures(switch: &Switch, new: impl Fn() -> Option<Capture>) -> Vec<Capture> {
    let dataplane = switch.dataplane();
    let swap = |core| dataplane.run_on(core, new(), |capture, core| core.swap_capture(capture));
    (0..dataplane.cores()).filter_map(swap).collect()
}

fn report(switch: &Switch, frame: CapturedFrame<'_>, missed: u64) -> Frame {
    let time = switch.dataplane().clock().wall_time(frame.time);
    Frame {
        time_ns: time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
        port: switch.port_names()[usize::from(frame.port)].clone(),
        verdict: match frame.direction {
            Direction::Received(verdict) => Some(verdict.name().into()),
            Direction::Sent => None,
        },
        missed,
        bytes: frame.bytes.into(),
    }
}
