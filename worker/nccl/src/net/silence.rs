//! How to tell a host that has vanished from a peer that is late, or stopped.

use std::{fs, mem::MaybeUninit, os::fd::AsRawFd, sync::LazyLock, time::Duration};

use nix::libc;
use socket2::{Socket, TcpKeepalive};

const DEFAULT_RETRIES: u32 = 15;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// The kernel allows no more.
const MAX_PROBES: u32 = 127;

/// NCCL's sockets last until the kernel gives up resending, and this is one resend more than that.
pub static LIMIT: LazyLock<Duration> = LazyLock::new(|| {
    let setting = fs::read_to_string("/proc/sys/net/ipv4/tcp_retries2").ok();
    let retries = setting.and_then(|it| it.trim().parse().ok()).unwrap_or(DEFAULT_RETRIES);
    let pause = |resend| LONGEST_PAUSE.min(FIRST_PAUSE * 2_u32.saturating_pow(resend));
    (0..=retries + 1).map(pause).sum()
});

/// A live host answers these, even if its process is stopped. They go on for four times the
/// [`LIMIT`], so that an outage rarely ends a comm for which nobody is waiting.
pub fn probes() -> TcpKeepalive {
    let interval = (*LIMIT / 32).max(Duration::from_secs(1));
    TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(MAX_PROBES)
}

/// Whether the peer's kernel has left our data or probes unanswered for the [`LIMIT`].
///
/// `TCP_USER_TIMEOUT` is no substitute, as it also ends a peer that is merely late to read.
pub fn is_too_long(socket: &Socket) -> bool {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    let mut info = MaybeUninit::<libc::tcp_info>::zeroed();
    // SAFETY: The kernel writes at most `len` bytes, and any bytes are a valid `tcp_info`.
    let info = unsafe {
        let place = info.as_mut_ptr().cast();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len);
        info.assume_init()
    };
    let is_unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    let millis = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    is_unanswered && Duration::from_millis(millis.into()) >= *LIMIT
}
