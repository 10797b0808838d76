//! Serves one TCP port, and limits what each connection may send.

use std::io;

use swml_proto::{
    DescribeRequest, DescribeResponse,
    jobs_server::JobsServer,
    switch_server::{Switch, SwitchServer},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, service::Routes, transport::Server};

use crate::{Reply, Venue, accept, answer, join::JoinService};

const MAX_STREAMS_PER_CONNECTION: u32 = 256;
/// A registration of one queue pair for each slot takes at most 160 KiB.
pub const MAX_MESSAGE: usize = 256 << 10;
/// A rank's gaps take about half of this, if every other share is lost under 256 calls in flight.
const MAX_STEP: usize = 1 << 20;

/// Opens a bound socket to workers. The future serves the `Jobs` and `Switch` services and `others`,
/// and accepts connections until it is dropped. Both steps need a Tokio runtime.
pub fn serve<V: Venue>(
    socket: std::net::TcpListener,
    venue: V,
    others: Routes,
) -> io::Result<impl Future<Output = ()>> {
    let listener = accept::listen(socket)?;
    let jobs = JoinService::new(venue.clone());
    let routes = others
        .add_service(JobsServer::new(jobs.clone()).max_decoding_message_size(MAX_STEP))
        .add_service(
            SwitchServer::new(Describer(venue.clone())).max_decoding_message_size(MAX_MESSAGE),
        );
    let server =
        Server::builder().max_concurrent_streams(MAX_STREAMS_PER_CONNECTION).add_routes(routes);
    let (accepted, connections) = mpsc::channel(1);
    Ok(async move {
        tokio::select! {
            _ = server.serve_with_incoming(ReceiverStream::new(connections)) => {}
            () = accept::run(listener, venue, accepted) => {}
            () = jobs.keep_time() => {}
        }
    })
}

struct Describer<V>(V);

#[tonic::async_trait]
impl<V: Venue> Switch for Describer<V> {
    async fn describe(&self, request: Request<DescribeRequest>) -> Reply<DescribeResponse> {
        answer(&self.0, request, |_, peer| async move { Ok(self.0.describe(&peer)) }).await
    }
}
