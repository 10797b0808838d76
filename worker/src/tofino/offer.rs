//! What one rank can do, and how the ranks settle on what all of them can.

use swml_proto::{DescribeResponse, Terms};
use swml_wire::{PayloadSize, Transport, roce, switchml};
use swml_worker_core::{Error, tofino::Plan};

use crate::{
    options::Options,
    transport::terms::{check_fit, window},
};

/// The largest payload, window and message that a rank can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub payload: PayloadSize,
    /// Packets in flight.
    pub window: usize,
    pub packets_per_message: usize,
}

impl Offer {
    /// The most that this rank can do over a path with `mtu`, if its buffers were no limit.
    pub fn new(
        options: &Options,
        switch: Option<&DescribeResponse>,
        mtu: usize,
    ) -> Result<Self, Error> {
        let payload = largest_payload(options, switch, mtu)?;
        let (window, packets_per_message) =
            (window(options, switch, payload.bytes(), 1), options.packets_per_message);
        Ok(Self { payload, window, packets_per_message })
    }

    /// The most that both ranks can do.
    pub fn shared_with(self, other: Self) -> Self {
        Self {
            payload: self.payload.min(other.payload),
            window: self.window.min(other.window),
            packets_per_message: self.packets_per_message.min(other.packets_per_message),
        }
    }

    pub fn plan(self, workers: usize) -> Plan {
        let Self { payload, window, packets_per_message } = self;
        Plan { workers, payload, channels: window / packets_per_message, packets_per_message }
    }

    /// Encodes the offer for a Broadcast, as a number that is greater than any session id.
    pub fn to_number(self) -> u64 {
        1 << 40
            | u64::from(self.payload.code()) << 32
            | (self.window as u64) << 16
            | self.packets_per_message as u64
    }

    pub fn from_number(number: u64) -> Option<Self> {
        let payload = PayloadSize::from_code((number >> 32) as u32 ^ 1 << 8)?.bytes() as u32;
        let [window, packets_per_message] = [number >> 16, number].map(|n| u32::from(n as u16));
        Self::from_terms(Terms {
            payload,
            window,
            packets_per_message,
            threads: 1,
            ..Terms::default()
        })
    }

    pub fn from_terms(terms: Terms) -> Option<Self> {
        let payload = PayloadSize::from_bytes(terms.payload as usize)?;
        let (window, packets_per_message) =
            (terms.window as usize, terms.packets_per_message as usize);
        let is_valid = packets_per_message.is_power_of_two() && window >= packets_per_message;
        is_valid.then_some(Self { payload, window, packets_per_message })
    }
}

impl From<Offer> for Terms {
    fn from(Offer { payload, window, packets_per_message }: Offer) -> Self {
        let [payload, window, packets_per_message] =
            [payload.bytes(), window, packets_per_message].map(|number| number as u32);
        Self { payload, window, packets_per_message, threads: 1, ..Self::default() }
    }
}

fn largest_payload(
    options: &Options,
    switch: Option<&DescribeResponse>,
    mtu: usize,
) -> Result<PayloadSize, Error> {
    /// A Tofino takes this much unless its pipes are folded, and cannot be asked.
    const TOFINO_PAYLOAD: usize = 256;

    let (overhead, served) = match options.transport {
        Transport::Udp => (switchml::OVERHEAD, switch.map(|s| s.max_udp_payload as usize)),
        Transport::Roce => (roce::OVERHEAD, switch.map(|s| s.max_roce_payload as usize)),
    };
    let limit = served.or(options.payload).unwrap_or(TOFINO_PAYLOAD);
    let payload = match options.payload {
        Some(bytes) => PayloadSize::from_bytes(bytes),
        None => PayloadSize::largest_within(mtu.min(limit + overhead), overhead),
    };
    let payload = payload.unwrap_or(PayloadSize::MIN);
    if limit == 0 && options.transport == Transport::Roce {
        return Err(Error::Invalid(
            "this switch does not serve RoCE: use UDP, or give `swml serve` a back end other than udp"
                .into(),
        ));
    }
    check_fit(payload.bytes(), overhead, limit, mtu).map(|()| payload)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn switch(max_udp_payload: u32) -> DescribeResponse {
        let (ring_size, max_slots, cores) = (2048, 16384, 1);
        DescribeResponse { max_udp_payload, ring_size, max_slots, cores, ..Default::default() }
    }

    fn offer(workers: usize, switch: Option<DescribeResponse>, mtu: usize) -> Offer {
        Offer::new(&Options::new("", 0, workers), switch.as_ref(), mtu).unwrap()
    }

    #[test]
    fn the_payload_is_the_largest_that_switch_and_path_carry() {
        assert_eq!(offer(2, Some(switch(4096)), 9000).payload.bytes(), 4096);
        assert_eq!(offer(2, Some(switch(4096)), 4133).payload.bytes(), 2048);
        assert_eq!(offer(2, Some(switch(1024)), 9000).payload.bytes(), 1024);
        assert_eq!(offer(2, None, 9000).payload.bytes(), 256);
    }

    #[test]
    fn all_windows_together_fit_the_ring() {
        assert_eq!(offer(8, Some(switch(1024)), 1500).window, 256);
        assert_eq!(offer(128, Some(switch(1024)), 1500).window, 16);
    }

    #[test]
    fn a_payload_that_does_not_fit_names_the_mtu_it_needs() {
        let mut options = Options::new("", 0, 2);
        options.payload = Some(2048);
        for (served, mtu) in [(1024, 9000), (4096, 1500)] {
            let error = Offer::new(&options, Some(&switch(served)), mtu).unwrap_err();
            assert!(error.to_string().contains("2086"), "{error}");
        }
    }

    #[test]
    fn offers_survive_a_broadcast() {
        let offer = Offer { payload: PayloadSize::MAX, window: 16384, packets_per_message: 16384 };
        assert_eq!(Offer::from_number(offer.to_number()), Some(offer));
        assert_eq!(Offer::from_number(0), None);
    }
}
