//! Serves `/metrics`, `/healthz` and `/readyz`.
//!
//! Reading the status waits for every poll core. So each connection has a thread and a runtime of
//! its own, where that wait holds nothing else up.

use std::{io, net::TcpListener, sync::Arc};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use socket2::Socket;
use tokio::{net::TcpStream, runtime, time::timeout};

use crate::{
    accept::{Acceptor, REQUEST_TIMEOUT},
    metrics,
    report::LinkState,
    reporter::Reporter,
};

const MAX_REQUEST_LEN: usize = 8192;
const BUSY: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n";

pub fn start(listener: TcpListener, reporter: Arc<Reporter>) -> io::Result<Acceptor> {
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .fallback((StatusCode::NOT_FOUND, "Try /metrics, /healthz or /readyz.\n"))
        .with_state(reporter);
    Acceptor::start("swml-metrics", listener, BUSY.into(), move |socket| {
        runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(serve(socket, &routes))
    })
}

/// This calls hyper directly, because `axum::serve` has no settings for a request's time or size.
async fn serve(socket: Socket, routes: &Router) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    let stream = TokioIo::new(TcpStream::from_std(socket.into())?);
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_REQUEST_LEN)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(stream, TowerToHyperService::new(routes.clone()));
    // A client that does not read its reply must not keep its place for ever.
    timeout(2 * REQUEST_TIMEOUT, connection).await?.map_err(io::Error::other)
}

async fn metrics(State(reporter): State<Arc<Reporter>>) -> impl IntoResponse {
    metrics::render(&reporter.status())
        .map(|text| ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")))
}

async fn readiness(reporter: State<Arc<Reporter>>) -> (StatusCode, String) {
    if reporter.switch.is_draining() {
        return (StatusCode::SERVICE_UNAVAILABLE, "draining\n".into());
    }
    health(reporter).await
}

/// Any answer shows that every core is running. One worker's pulled cable is not ill health.
async fn health(State(reporter): State<Arc<Reporter>>) -> (StatusCode, String) {
    let status = reporter.status();
    let cables = &status.ports[..reporter.switch.settings().interfaces.len()];
    let trouble = if let Some(port) = status.ports.iter().find(|p| p.link == LinkState::Gone) {
        format!("interface {:?} is gone\n", port.name)
    } else if let Some(fault) = status.ports.iter().find_map(|port| port.fault.as_ref()) {
        format!("{fault}\n")
    } else if cables.iter().all(|port| port.link == LinkState::Down) {
        "every link is down\n".into()
    } else {
        return (StatusCode::OK, "ok\n".into());
    };
    (StatusCode::SERVICE_UNAVAILABLE, trouble)
}
