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
    error::{During, retry_while_held},
    ethtool::XdpFeatures,
    interface::Interface,
    interfaces::Interfaces,
};

/// Attaches in the driver if that works. If not, also returns why.
pub fn attach(
    program: &Program,
    interfaces: &Interfaces,
    interface: &Interface,
) -> Result<(Attachment, Option<String>), OpenError> {
    let is_taken = |error: &Errno| matches!(error, Errno::EBUSY | Errno::EEXIST);
    let on = |hook| match retry_while_held(|| program.attach(interface.index, hook), is_taken) {
        Err(error) if is_taken(&error) => Err(OpenError::OtherXdpProgram(interface.name.clone())),
        attached => Ok(attached),
    };
    let mut log = KernelLog::open();
    let why_generic = match interfaces.needs_generic_xdp(interface) {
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
    /// Whether a frame may have several descriptors.
    pub gathers: bool,
    pub geometry: Geometry,
}

impl Mode {
    /// In copy mode the kernel takes a new page for each further descriptor, and copies anyway.
    pub fn shares_bodies(&self) -> bool {
        self.gathers && self.zero_copy
    }

    fn bind_flags(&self) -> u16 {
        let copying = if self.zero_copy { libc::XDP_ZEROCOPY } else { libc::XDP_COPY };
        copying | if self.gathers { libc::XDP_USE_SG } else { 0 }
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
                ("generic", Some(why), self.bind_copying(info)?)
            }
            None => match self.bind_zero_copy(info) {
                Ok(bound) => ("zero-copy", None, bound),
                Err(why) => ("copy", Some(why), self.bind_copying(info)?),
            },
        };
        (info.mode, info.slower_because) = (mode.into(), slower_because);

        let geometry = bound.0.geometry;
        if geometry.max_frame < info.max_frame() {
            info.mtu -= info.max_frame() - geometry.max_frame;
            info.warnings.push(format!(
                "{name} carries packets of only {} B, less than its MTU: longer ones need \
                 multi-buffer AF_XDP, from Linux 6.6",
                info.mtu
            ));
        }
        Ok(bound)
    }

    /// In zero-copy mode the host's own frames pass through our buffers too, so they must fit the
    /// MTU.
    fn bind_zero_copy(&self, info: &PortInfo) -> Result<(Mode, Bound), String> {
        let geometry = Geometry::new(info.max_frame(), info.ring_size, Some(self.hardware_ring));
        let features = XdpFeatures::of(self.interface.index);
        match features {
            Some(has) if !has.zero_copy => return Err("the driver has no zero-copy".into()),
            Some(has) if geometry.is_multi_buffer() && !has.zero_copy_multi_buffer => {
                return Err(format!(
                    "the driver has no zero-copy for an MTU of {}: `swml doctor --interface {}` \
                     gives one that has",
                    info.mtu, self.interface.name
                ));
            }
            _ => {}
        }
        let gathers =
            geometry.is_multi_buffer() || features.is_some_and(|has| has.zero_copy_multi_buffer);
        let mut log = KernelLog::open();
        self.bind_queues(Mode { zero_copy: true, gathers, geometry }, info).map_err(|error| {
            match error {
                OpenError::System { cause, .. } => {
                    format!(
                        "the driver refused zero-copy ({})",
                        log.explain(self.interface, &cause)
                    )
                }
                other => format!("zero-copy failed: {other}"),
            }
        })
    }

    /// Binds for frames of the whole MTU if it can, and else for those that fit one buffer.
    fn bind_copying(&self, info: &PortInfo) -> Result<(Mode, Bound), OpenError> {
        let bind = |max_frame| {
            let geometry = Geometry::new(max_frame, info.ring_size, None);
            let gathers = geometry.is_multi_buffer();
            self.bind_queues(Mode { zero_copy: false, gathers, geometry }, info)
        };
        match bind(info.max_frame()) {
            Err(OpenError::System { .. }) if info.max_frame() > SINGLE_BUFFER_FRAME => {
                bind(SINGLE_BUFFER_FRAME)
            }
            result => result,
        }
    }

    fn bind_queues(&self, mode: Mode, info: &PortInfo) -> Result<(Mode, Bound), OpenError> {
        let queues = (0..info.queues).map(|queue| self.bind_queue(&mode, queue, info.queues));
        Ok((mode, queues.collect::<Result<_, _>>()?))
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
        retry_while_held(attempt, is_held).map_err(|cause| match cause.raw_os_error() {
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
