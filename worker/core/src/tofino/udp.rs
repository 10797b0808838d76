//! Blocks as UDP payloads. A channel's number is its slot.

use std::time::Duration;

use swml_wire::{
    PayloadSize,
    switchml::{HEADER_LEN, Header},
};

use super::{Exchange, Request, Tag, Values};
use crate::Error;

pub fn datagram_len(payload: PayloadSize) -> usize {
    HEADER_LEN + payload.bytes()
}

/// Fills `datagram`, which has [`datagram_len`] bytes.
pub fn write(exchange: &Exchange, request: &Request, values: &Values, datagram: &mut [u8]) {
    let (head, body) = datagram.split_at_mut(HEADER_LEN);
    head.copy_from_slice(
        &header(exchange, request.channel, request.tag, request.exponents).to_bytes(),
    );
    exchange.write(request, 0, values, body);
}

/// Takes in a datagram from the switch.
pub fn read(
    exchange: &mut Exchange,
    datagram: &[u8],
    values: &mut Values,
    now: Duration,
) -> Result<(), Error> {
    if let Ok((reply, sums)) = Header::parse(datagram) {
        let channel = usize::from(reply.slot);
        if let Some(tag) = exchange.awaited(channel)
            && reply == header(exchange, channel, tag, reply.exponents)
            // This tells most replies that are 256 calls late, whose headers are otherwise the same.
            && exchange.may_include_own(channel, reply.exponents)
            && sums.len() == exchange.plan().payload.bytes()
        {
            return exchange.accept(channel, reply.exponents, sums, values, now);
        }
        exchange.schedule().on_stray_result(channel, reply.tsi as u16, now);
    }
    exchange.ignore_reply();
    Ok(())
}

fn header(exchange: &Exchange, channel: usize, tag: Tag, exponents: [i8; 2]) -> Header {
    Header {
        size_code: exchange.plan().payload.code(),
        job_number: tag.call as u8,
        tsi: tag.tsi,
        slot: channel as u16,
        set: tag.set,
        exponents,
    }
}
