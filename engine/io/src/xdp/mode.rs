//! Takes the fastest mode that a driver offers, and keeps its reason for refusing a faster one.

use std::io;

use nix::errno::Errno;

use super::{
    CAPABILITIES,
    bpf::{Attachment, Hook, Program},
    refusal::{KernelLog, ask_driver},
    socket::{self, Geometry, RxRings, SINGLE_BUFFER_FRAME, TxRings},
};
use crate::{
    OpenError, PortInfo,
    error::{During, patiently},
    ethtool::XdpFeatures,
    host::Host,
    interface::Interface,
};

/// Intel's drivers round a zero-copy buffer down to whole KiB.
const ZERO_COPY_FRAME: usize = SINGLE_BUFFER_FRAME / 1024 * 1024;

/// Attaches in the driver if that works. If not, also returns why.
pub fn attach(
    program: &Program,
    host: &Host,
    interface: &Interface,
) -> Result<(Attachment, Option<String>), OpenError> {
    let is_taken = |error: &Errno| matches!(error, Errno::EBUSY | Errno::EEXIST);
    let on = |hook| match patiently(|| program.attach(interface.index, hook), is_taken) {
        Err(error) if is_taken(&error) => Err(OpenError::OtherXdpProgram(interface.name.clone())),
        attached => Ok(attached),
    };
    let mut log = KernelLog::open();
    let why_generic = match host.needs_generic_xdp(interface) {
        Some(why) => why,
        None => match on(Hook::Driver)? {
            Ok(attachment) => return Ok((attachment, None)),
            Err(error) => {
                let reason = ask_driver(program, interface)
                    .unwrap_or_else(|| log.explain(interface, &error.into()));
                format!("the driver of {} refused XDP ({reason})", interface.name)
            }
        },
    };
    Ok((on(Hook::Generic)?.needing(CAPABILITIES, "attach an XDP filter")?, Some(why_generic)))
}

#[derive(Clone, Copy)]
pub struct Mode {
    pub zero_copy: bool,
    pub geometry: Geometry,
}

impl Mode {
    fn bind_flags(&self) -> u16 {
        let copying = if self.zero_copy { libc::XDP_ZEROCOPY } else { libc::XDP_COPY };
        copying | if self.geometry.is_multi_buffer() { libc::XDP_USE_SG } else { 0 }
    }
}

/// The rings of each queue. The first queue of each lane is the one that it transmits on.
pub type Bound = Vec<(RxRings, Option<TxRings>)>;

pub struct Binder<'a> {
    pub interface: &'a Interface,
    pub cores: usize,
    /// Descriptors in each of the NIC's receive rings.
    pub hardware_ring: usize,
}

impl Binder<'_> {
    /// Binds a socket to each of `info.queues`, and enters the mode that they got in `info`.
    /// `why_generic` comes from [`attach`].
    pub fn bind(
        &self,
        why_generic: Option<String>,
        info: &mut PortInfo,
    ) -> Result<(Mode, Bound), OpenError> {
        let name = &self.interface.name;
        let (mode, slower_because, bound) = match why_generic {
            Some(why) => {
                info.warnings.push(if self.interface.is_loopback {
                    format!("workers cannot reach XDP on {name}: use --backend udp")
                } else {
                    format!(
                        "{why}, so it runs in the slower generic mode: `swml doctor --interface \
                         {name}` lists any fix"
                    )
                });
                ("generic", Some(why), self.bind_frames(info, false)?)
            }
            None => match self.bind_zero_copy(info) {
                Ok(bound) => ("zero-copy", None, bound),
                Err(why) => ("copy", Some(why), self.bind_frames(info, false)?),
            },
        };
        (info.mode, info.slower_because) = (mode.into(), slower_because);

        let Mode { zero_copy, geometry } = bound.0;
        if geometry.max_frame < info.max_frame() {
            info.mtu -= info.max_frame() - geometry.max_frame;
            let need = if zero_copy {
                "multi-buffer zero-copy, which its driver lacks, or --backend af-packet"
            } else {
                "multi-buffer AF_XDP, from Linux 6.6"
            };
            info.warnings.push(format!(
                "{name} carries packets of only {} B, less than its MTU: longer ones need {need}",
                info.mtu
            ));
        }
        Ok(bound)
    }

    fn bind_zero_copy(&self, info: &PortInfo) -> Result<(Mode, Bound), String> {
        if XdpFeatures::of(self.interface.index).is_some_and(|features| !features.zero_copy) {
            return Err("the driver has no zero-copy".into());
        }
        let mut log = KernelLog::open();
        self.bind_frames(info, true).map_err(|error| match error {
            OpenError::System { cause, .. } => {
                format!("the driver refused zero-copy ({})", log.explain(self.interface, &cause))
            }
            other => format!("zero-copy failed: {other}"),
        })
    }

    /// Binds for frames of the whole MTU if it can, and else for those that fit one buffer.
    fn bind_frames(&self, info: &PortInfo, zero_copy: bool) -> Result<(Mode, Bound), OpenError> {
        let bind = |max_frame| {
            let hardware_ring = zero_copy.then_some(self.hardware_ring);
            let geometry = Geometry::new(max_frame, info.ring_size, hardware_ring);
            let mode = Mode { zero_copy, geometry };
            let queues = (0..info.queues).map(|queue| self.bind_queue(&mode, queue, info.queues));
            queues.collect::<Result<Bound, _>>().map(|bound| (mode, bound))
        };
        let one_buffer = if zero_copy { ZERO_COPY_FRAME } else { SINGLE_BUFFER_FRAME };
        match bind(info.max_frame()) {
            Err(OpenError::System { .. }) if info.max_frame() > SINGLE_BUFFER_FRAME => {
                bind(one_buffer)
            }
            result => result,
        }
    }

    fn bind_queue(
        &self,
        mode: &Mode,
        queue: usize,
        queues: usize,
    ) -> Result<(RxRings, Option<TxRings>), OpenError> {
        let attempt = || {
            let (rx, tx) = socket::create(&mode.geometry, queue < self.cores)?;
            socket::bind(&rx.endpoint, self.interface.index, queue, mode.bind_flags())?;
            Ok((rx, tx))
        };
        let is_held = |e: &io::Error| matches!(e.raw_os_error(), Some(libc::EBUSY | libc::ENOBUFS));
        patiently(attempt, is_held).map_err(|cause| match cause.raw_os_error() {
            Some(libc::EBUSY) => {
                OpenError::QueueBusy { interface: self.interface.name.clone(), queue }
            }
            Some(libc::ENOBUFS) => {
                OpenError::Memlock { mebibytes: mode.geometry.mebibytes(queues, self.cores) }
            }
            _ => OpenError::System { action: "bind an AF_XDP socket", cause },
        })
    }
}
