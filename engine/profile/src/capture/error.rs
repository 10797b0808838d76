//! Why a capture cannot be profiled.

use std::io;
use std::net::IpAddr;

use swml_wire::MAX_WORKERS;

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is not a regular file. The capture is read twice, so save it to one first")]
    NotAFile,
    #[error(
        "it is not a pcap or pcapng capture, or its header is truncated. If it is compressed, \
         unpack it first"
    )]
    NotACapture,
    #[error(
        "the capture is truncated after {frames} whole packets. `editcap IN OUT` saves those to a \
         new file"
    )]
    Truncated { frames: u64 },
    #[error(
        "the capture is damaged after {frames} packets ({cause}). `editcap -r IN OUT 1-{frames}` \
         saves those to a new file. To join captures, use `mergecap` and not `cat`"
    )]
    Damaged { frames: u64, cause: pcap_file::PcapError },
    #[error("its link type is {0:?}. Capture on an Ethernet interface, or on `any`")]
    LinkType(pcap_file::DataLink),
    #[error(
        "it holds no SwitchML requests (UDP to ports 48864 to 48879, or RoCE writes to a switch's \
         queue pairs). Capture what the workers send, with a snap length of 128 or more"
    )]
    NoRequests,
    #[error(
        "more than {MAX_WORKERS} workers seem to send to {0}. Filter the capture down to one job"
    )]
    TooManyWorkers(IpAddr),
}
