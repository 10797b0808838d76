//! `/metrics` and `/healthz`.

use std::{
    io::{self, Write},
    net::TcpListener,
    sync::Arc,
};

use crate::{
    accept::{Acceptor, read_request},
    metrics,
    report::LinkState,
    watch::Watch,
};

const MAX_REQUEST_LEN: usize = 8192;
const OK: &str = "200 OK";
const UNAVAILABLE: &str = "503 Service Unavailable";

pub fn start(listener: TcpListener, watch: Arc<Watch>) -> io::Result<Acceptor> {
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    let busy = head(UNAVAILABLE, 0).into_bytes();
    Acceptor::start("swml-metrics", listener, busy, move |mut socket| {
        let is_whole = |bytes: &[u8]| !matches!(request_line(bytes), Ok(None));
        let request = read_request(socket, MAX_REQUEST_LEN, is_whole)?;
        let request = request_line(&request).ok().flatten();
        let (status, body) = match request {
            Some(("GET" | "HEAD", "/metrics")) => match metrics::render(&watch.status()) {
                Ok(text) => (OK, text),
                Err(error) => ("500 Internal Server Error", format!("{error}\n")),
            },
            Some(("GET" | "HEAD", "/healthz")) => health(&watch),
            Some(("GET" | "HEAD", _)) => ("404 Not Found", "Try /metrics or /healthz.\n".into()),
            Some(_) => ("405 Method Not Allowed", "Use GET.\n".into()),
            None => ("400 Bad Request", "That is not an HTTP request of up to 8 KiB.\n".into()),
        };
        let sent = if matches!(request, Some(("HEAD", _))) { "" } else { &body };
        socket.write_all((head(status, body.len()) + sent).as_bytes())
    })
}

/// The method, and the path without its query. `None` until the headers are whole.
fn request_line(bytes: &[u8]) -> Result<Option<(&str, &str)>, httparse::Error> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    let is_whole = request.parse(bytes)?.is_complete();
    let path = request.path.and_then(|target| target.split('?').next());
    Ok(request.method.zip(path).filter(|_| is_whole))
}

fn head(status: &str, body_len: usize) -> String {
    format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {body_len}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n"
    )
}

/// Any answer shows that every core is running. One worker's pulled cable is not ill health.
fn health(watch: &Watch) -> (&'static str, String) {
    let status = watch.status();
    let cables = &status.ports[..watch.switch.settings().interfaces.len()];
    if let Some(port) = status.ports.iter().find(|port| port.link == LinkState::Gone) {
        (UNAVAILABLE, format!("interface {:?} is gone\n", port.name))
    } else if let Some(fault) = status.ports.iter().find_map(|port| port.fault.as_ref()) {
        (UNAVAILABLE, format!("{fault}\n"))
    } else if cables.iter().all(|port| port.link == LinkState::Down) {
        (UNAVAILABLE, "every link is down\n".into())
    } else {
        (OK, "ok\n".into())
    }
}
