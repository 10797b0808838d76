//! Accepts a bounded number of connections, for the admin socket and for HTTP.

use std::{
    io,
    net::Shutdown,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use socket2::Socket;

pub const MAX_CONNECTIONS: usize = 32;
/// How long a client may take over its whole request.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A thread that accepts connections until this is dropped.
pub struct Acceptor {
    listener: Arc<Socket>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    /// Gives each connection a thread that runs `serve`, or if there are too many sends it `busy`.
    pub fn start(
        name: &'static str,
        listener: impl Into<Socket>,
        busy: Vec<u8>,
        serve: impl Fn(Socket) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let named = move || thread::Builder::new().name(name.into());
        let (listener, serve) = (Arc::new(listener.into()), Arc::new(serve));
        let socket = listener.clone();
        let accept = move || {
            loop {
                match socket.accept() {
                    Ok((connection, _)) if Arc::strong_count(&serve) > MAX_CONNECTIONS => {
                        connection.send(&busy).ok();
                    }
                    Ok((connection, _)) => {
                        let serve = serve.clone();
                        named().spawn(move || serve(connection)).ok();
                    }
                    // The listener has been shut down.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    // Descriptors or memory have run out, and may come back.
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        };
        Ok(Self { listener, thread: Some(named().spawn(accept)?) })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if self.listener.shutdown(Shutdown::Both).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}
