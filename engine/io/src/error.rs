use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

/// How long the kernel may take to free a killed process's ports, queues and locked memory.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a port did not open. Each message gives the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("there is no interface named {name:?}: give --interface one of {}", .known.join(", "))]
    NoInterface { name: String, known: Vec<String> },

    #[error("interface {0} is down: bring it up with `ip link set {0} up`")]
    InterfaceDown(String),

    #[error("{0} is not an Ethernet interface: choose another, or use --backend udp")]
    NotEthernet(String),

    #[error(
        "no permission to {action}: run as root, or grant the capabilities with \
         `setcap {capabilities}+ep` on this program, or use --backend udp, which needs none"
    )]
    Permission { action: &'static str, capabilities: &'static str },

    #[error(
        "the memlock limit is too low for {mebibytes} MiB of packet buffers: raise it with \
         `ulimit -l unlimited`, grant CAP_IPC_LOCK, or lower --ring-size"
    )]
    Memlock { mebibytes: usize },

    #[error(
        "UDP port {} is already in use on {}: stop the program that `ss -ulpn` shows there, or \
         give each daemon an --ip of its own", .0.port(), .0.ip()
    )]
    PortInUse(SocketAddr),

    #[error(
        "{0} is not an address of this host, which the udp back end needs: leave out --ip, or \
         add the address with `ip address add`"
    )]
    AddressNotLocal(IpAddr),

    #[error(
        "the udp back end cannot switch between ports: give one --interface, or another --backend"
    )]
    UdpCannotBridge,

    #[error(
        "queue {queue} of {interface} is in use by another AF_XDP socket: stop the program that \
         `ss --xdp -p` shows there, or use --backend af-packet"
    )]
    QueueBusy { interface: String, queue: usize },

    #[error(
        "{0} is in use by another XDP program: `swml doctor --interface {0}` names the process to \
         stop or the command that removes it; or use --backend af-packet"
    )]
    OtherXdpProgram(String),

    #[error(
        "{interface} has fewer queues ({queues}) than there are poll cores ({cores}): give \
         --cores a shorter list, or add queues with `ethtool -L {interface} {channels}`"
    )]
    TooFewQueues { interface: String, queues: usize, cores: usize, channels: String },

    #[error(
        "this kernel cannot {action} ({cause}): use Linux 5.9 or later, or --backend af-packet"
    )]
    NoXdp { action: &'static str, cause: io::Error },

    #[error(
        "this build has no DPDK back end: install libdpdk-dev and pkg-config, then run `cargo build --release --features dpdk`"
    )]
    NoDpdk,

    #[error("DPDK did not start with the arguments {0}. Its messages above say why: correct --eal")]
    Eal(String),

    #[error(
        "DPDK has no port {name:?}, only [{}]: give --interface one of those, set the NIC up as \
         `swml doctor --backend dpdk --interface {name}` says, or add a device with \
         --eal '--vdev ...'", .known.join(", ")
    )]
    NoDpdkPort { name: String, known: Vec<String> },

    #[error(
        "{port} has fewer queues ({queues}) than there are poll cores ({cores}): give --cores a \
         shorter list, or a virtual device more queues (qpairs={cores} for net_af_packet)"
    )]
    TooFewDpdkQueues { port: String, queues: u16, cores: usize },

    #[error(
        "DPDK has too little memory for the packet buffers: reserve the hugepages that \
         `swml doctor --backend dpdk --interface IF` asks for, raise -m in --eal if it runs \
         without them, or lower --ring-size"
    )]
    DpdkMemory,

    #[error(
        "DPDK cannot {action} {port}: {cause}. Its messages above say more: check the device's \
         arguments in --eal, and start a memif server before its client"
    )]
    Dpdk { action: &'static str, port: String, cause: io::Error },

    #[error(
        "DPDK would take the host's own traffic on {interface}, where it has the address {ip}: \
         remove that and give the daemon --host-port, or use --backend af-xdp"
    )]
    HostUsesDpdkPort { interface: String, ip: Ipv4Addr },

    #[error("the interface behind DPDK's {0} is gone: restart the daemon once it exists again")]
    DpdkPortGone(String),

    #[error("the host port has been deleted: restart the daemon")]
    HostPortGone,

    #[error("an interface named {0} exists already: give --host-port another name")]
    HostPortExists(String),

    #[error("{0}")]
    HostPortName(String),

    #[error(
        "the host port needs /dev/net/tun ({0}): run `modprobe tun`, or give a container \
         `--device /dev/net/tun`"
    )]
    NoTun(io::Error),

    #[error("cannot {action}: {cause}; `swml doctor --interface IF` checks this host's set-up")]
    System { action: &'static str, cause: io::Error },
}

/// Names the step of opening a port at which a system call failed.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, OpenError>;

    /// Does the same for a step that needs `capabilities`, and names them if permission was denied.
    fn needing(self, capabilities: &'static str, action: &'static str) -> Result<T, OpenError>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, OpenError> {
        self.map_err(|cause| OpenError::System { action, cause: cause.into() })
    }

    fn needing(self, capabilities: &'static str, action: &'static str) -> Result<T, OpenError> {
        self.map_err(Into::into).map_err(|cause| match cause.kind() {
            io::ErrorKind::PermissionDenied => OpenError::Permission { action, capabilities },
            _ => OpenError::System { action, cause },
        })
    }
}

/// Repeats `attempt` for a while if it fails for want of something that a daemon that has just
/// been killed may still hold.
pub(crate) fn retry_while_held<T, E>(
    attempt: impl Fn() -> Result<T, E>,
    is_held: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        match attempt() {
            Err(error) if is_held(&error) && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(10));
            }
            result => return result,
        }
    }
}
