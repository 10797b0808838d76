//! The path of a rank that joins a named job over RoCE.

use std::{
    net::{IpAddr, SocketAddr},
    os::fd::BorrowedFd,
    sync::Arc,
};

use swml_proto::DescribeResponse;
use swml_wire::{Datagram, MacAddr, Transport, roce};
use swml_worker_core::{
    Error,
    host::Link,
    membership::{Agreement, Path, Paths, Route},
    native::Thread,
    tofino::roce::Registration,
};

use super::{DataPath, offer::Offer, roce::RocePath, role::TofinoSender};
use crate::{
    options::Options,
    run::Pollable,
    sys::routes,
    transport::{EmbeddedShare, Probes, steering},
};

/// Probes travel as RoCE packets, which meet the firewalls and the routes that the data will. A
/// path's id is its source port.
pub struct RoceProbes<'a> {
    options: &'a Options,
    /// There is one daemon, and this is there from its route until the rank has joined.
    way: Option<Way>,
}

struct Way {
    path: RocePath,
    daemon: DescribeResponse,
    route: swml_wire::Route,
    most: Offer,
    own: Registration,
    latest_port: u16,
    /// A source port for each of the daemon's cores, where one was found.
    steered: Vec<Option<u16>>,
}

impl<'a> RoceProbes<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, way: None }
    }

    fn way(&mut self) -> &mut Way {
        self.way.as_mut().expect("the route comes first")
    }
}

impl Paths for RoceProbes<'_> {
    fn route(&mut self, to: IpAddr, daemon: Option<&DescribeResponse>) -> Result<Route, Error> {
        let switch = routes::require_ipv4(to)?;
        let attachment = self.options.ipv4_attachment(to)?;
        let (found, daemon) = (attachment.route(to), daemon.copied().unwrap_or_default());
        let (mut path, most) = RocePath::open(self.options, Some(&daemon), attachment)?;
        let (route, own) =
            (path.route(switch, MacAddr::from_u64(daemon.mac))?, path.registration());
        self.way =
            Some(Way { path, daemon, route, most, own, latest_port: 0, steered: Vec::new() });
        Ok(found)
    }

    fn open(&mut self, route: Route, _: u16, _: usize) -> Result<Path, Error> {
        let (Way { path, most, .. }, end) = (self.way(), |ip| SocketAddr::new(ip, roce::PORT));
        Ok(Path {
            id: (*roce::SOURCE_PORTS.start()).into(),
            from: end(route.from),
            to: end(route.to),
            mtu: path.mtu(),
            most: most.payload.bytes() + Transport::Roce.overhead(),
            overhead: Datagram::HEADERS_LEN + roce::send::OVERHEAD,
        })
    }

    fn probe(&mut self, port: usize, datagram: &[u8]) {
        let way = self.way();
        way.latest_port = port as u16;
        way.path.send_probe(&way.route, way.latest_port, datagram);
    }

    fn offer(
        &mut self,
        daemon: &DescribeResponse,
        key: u64,
        _: Route,
        mtu: usize,
    ) -> Result<swml_proto::Offer, Error> {
        self.way().steered =
            steering::search(daemon.cores as usize, key, self.options.rank as u8, |attempt| {
                let port = fastrand::u16(roce::SOURCE_PORTS);
                Some((port, attempt.core_of(self, port.into())?))
            });
        let Registration { rkey, first_qpn, first_psn, .. } = self.way().own;
        let terms = Some(Offer::new(self.options, Some(daemon), mtu)?.into());
        Ok(swml_proto::Offer { terms, rkey, first_qpn, first_psn, ..Default::default() })
    }
}

impl Probes for RoceProbes<'_> {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.way.iter().flat_map(|way| way.path.descriptors()).collect()
    }

    fn receive(&mut self, take: &mut dyn FnMut(usize, &[u8])) {
        let Way { path, latest_port, .. } = self.way();
        path.receive_echoes(&mut |echo| take((*latest_port).into(), echo));
    }

    fn connect(
        &mut self,
        agreement: &Arc<Agreement>,
        _: Thread,
        _: Option<&Arc<EmbeddedShare>>,
        _: Option<Box<dyn Link>>,
    ) -> Result<Box<dyn Pollable>, Error> {
        let lacking = || Error::Refused("it settled on packets that RoCE lacks".into());
        let plan =
            Offer::from_terms(agreement.terms).ok_or_else(lacking)?.plan(self.options.workers);
        let Way { mut path, daemon, route, own, steered, .. } =
            self.way.take().expect("it has one thread");
        path.connect_to_named_job(plan, route, own, agreement.partition, &steered);
        Ok(Box::new(TofinoSender::new(Box::new(path), plan, self.options, Some(&daemon))))
    }
}
