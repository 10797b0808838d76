//! The checks that every registration must pass, whether it comes by gRPC or from the Connection
//! Manager. They need no knowledge of the job's other members.

use swml_wire::{MAX_SLOTS, MAX_WORKERS, PayloadSize, Transport};

use crate::{MAX_JOB_NAME_LEN, Refusal, require};

pub fn check_job_name(name: &str) -> Result<(), Refusal> {
    require!(
        (1..=MAX_JOB_NAME_LEN).contains(&name.len()),
        Invalid,
        "a job's name has 1 to {MAX_JOB_NAME_LEN} bytes, not {}",
        name.len()
    );
    require!(
        !name.contains(char::is_control),
        Invalid,
        "the job's name {name:?} has a control character: take it out"
    );
    Ok(())
}

pub fn check_native_version(worker: u32, daemon: u32) -> Result<(), Refusal> {
    require!(
        worker == daemon,
        Unsuitable,
        "the worker speaks version {worker} of swml's protocol, and the daemon version {daemon}: \
         install the same release on both"
    );
    Ok(())
}

pub fn check_workers(workers: u32) -> Result<u8, Refusal> {
    require!(
        workers > 0,
        Invalid,
        "the worker count is 0: a job has from 1 to {MAX_WORKERS} workers"
    );
    require!(
        workers as usize <= MAX_WORKERS,
        OverLimit,
        "{workers} workers are more than a job's {MAX_WORKERS}"
    );
    Ok(workers as u8)
}

/// Returns the rank and the worker count.
pub fn check_rank(rank: u32, workers: u32) -> Result<(u8, u8), Refusal> {
    let count = check_workers(workers)?;
    require!(
        rank < workers,
        Invalid,
        "rank {rank} is not below the worker count, {workers}: ranks count from 0"
    );
    Ok((rank as u8, count))
}

/// `largest` is the largest payload that the switch's ports carry.
pub fn check_payload(
    size: PayloadSize,
    largest: PayloadSize,
    transport: Transport,
) -> Result<(), Refusal> {
    require!(
        size <= largest,
        PacketSize(largest),
        "packets of {size} do not fit the switch's ports: use a payload of at most {largest}, or \
         raise their MTU to {}",
        size.bytes() + transport.overhead()
    );
    Ok(())
}

/// Each RoCE queue pair has the slots of one message. Returns how many packets a message has.
pub fn check_queues(queues: usize, message_size: u32, size: PayloadSize) -> Result<usize, Refusal> {
    let packets = message_size as usize / size.bytes();
    require!(
        message_size.is_power_of_two() && packets > 0,
        Invalid,
        "a message size of {message_size} B is not a power-of-two number of packets of {size}"
    );
    require!(queues > 0, Invalid, "there are no QPNs: register at least one queue pair");
    require!(
        queues * packets <= MAX_SLOTS,
        OverLimit,
        "{queues} queue pairs with {packets} packets per message need more than a job's \
         {MAX_SLOTS} slots: use fewer queue pairs or smaller messages"
    );
    Ok(packets)
}
