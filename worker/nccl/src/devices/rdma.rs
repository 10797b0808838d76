//! Whether NCCL has a better network than the kernel's TCP, which the plugin would take from it.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    fs,
    path::Path,
    ptr::NonNull,
    sync::{Once, OnceLock},
};

use nix::libc;

use super::settings::{self, NameList};
use crate::abi::NAME;

/// Tells the user why, the first time that it is so.
pub fn steps_aside() -> bool {
    static ONCE: Once = Once::new();
    let say = |reason: &&str| ONCE.call_once(|| swml_front::summary::warn(reason));
    reason_to_step_aside().inspect(say).is_some()
}

pub fn reason_to_step_aside() -> Option<&'static str> {
    static REASON: OnceLock<Option<String>> = OnceLock::new();
    REASON.get_or_init(find_reason).as_deref()
}

fn find_reason() -> Option<String> {
    let network = settings::text("NCCL_NET").unwrap_or_default();
    if [NAME.as_str(), "Socket"].iter().any(|it| network.eq_ignore_ascii_case(it)) {
        return None;
    }
    let (port, settings) = match efa_device() {
        // NCCL reaches EFA through another plugin, which ignores the settings for InfiniBand.
        Some(device) => (format!("EFA on {device}"), "NCCL_NET=swml"),
        None => (verbs_port()?, "NCCL_NET=swml or NCCL_IB_DISABLE=1"),
    };
    Some(format!(
        "the NCCL plugin steps aside, because NCCL can use {port}, and the plugin would move every \
         collective to the kernel's sockets. Set {settings} on all nodes to use swml all the same."
    ))
}

fn efa_device() -> Option<String> {
    fs::read_dir("/sys/class/infiniband_verbs").ok()?.flatten().find_map(|entry| {
        let is_efa = fs::read_link(entry.path().join("device/driver")).ok()?.ends_with("efa");
        // A container sees the host's devices in sysfs, even if it was given none.
        let is_given = Path::new("/dev/infiniband").join(entry.file_name()).exists();
        let name = fs::read_to_string(entry.path().join("ibdev")).ok()?;
        (is_efa && is_given).then(|| name.trim().to_owned())
    })
}

/// The first port that NCCL would take. Only libibverbs knows whether it has a driver and access.
fn verbs_port() -> Option<String> {
    if settings::number("NCCL_IB_DISABLE").is_some_and(|it| it != 0) {
        return None;
    }
    let wanted = settings::text("NCCL_IB_HCA").unwrap_or_default();
    let (wanted, verbs) = (NameList::parse(&wanted), Verbs::load()?);
    verbs.ports().into_iter().find_map(|(device, port, attributes)| {
        let link = match attributes.link_layer {
            INFINIBAND => "InfiniBand",
            ETHERNET => "RoCE",
            _ => return None,
        };
        (attributes.state == ACTIVE && wanted.admits(&device, Some(port)))
            .then(|| format!("{link} on {device}:{port}"))
    })
}

const ACTIVE: u32 = 4;
const INFINIBAND: u8 = 1;
const ETHERNET: u8 = 2;

/// `ibv_port_attr`, with room for the fields that later versions add.
#[repr(C)]
#[derive(Default)]
struct PortAttributes {
    state: u32,
    between: [u16; 21],
    link_layer: u8,
    after: [u32; 20],
}

type Opaque = NonNull<c_void>;

/// libibverbs, which stays loaded.
struct Verbs {
    fork_init: unsafe extern "C" fn() -> c_int,
    get_device_list: unsafe extern "C" fn(&mut c_int) -> Option<NonNull<Opaque>>,
    free_device_list: unsafe extern "C" fn(NonNull<Opaque>),
    get_device_name: unsafe extern "C" fn(Opaque) -> *const c_char,
    open_device: unsafe extern "C" fn(Opaque) -> Option<Opaque>,
    close_device: unsafe extern "C" fn(Opaque) -> c_int,
    query_port: unsafe extern "C" fn(Opaque, u8, &mut PortAttributes) -> c_int,
}

impl Verbs {
    fn load() -> Option<Self> {
        let chosen = settings::text("NCCL_IBVERBS_LIB").and_then(|it| CString::new(it).ok());
        let mut names = chosen.as_deref().into_iter().chain([c"libibverbs.so", c"libibverbs.so.1"]);
        // SAFETY: NCCL loads the same library, and each field has its function's type.
        unsafe {
            let library =
                names.find_map(|it| NonNull::new(libc::dlopen(it.as_ptr(), libc::RTLD_NOW)))?;
            Some(Self {
                fork_init: function(library, c"ibv_fork_init")?,
                get_device_list: function(library, c"ibv_get_device_list")?,
                free_device_list: function(library, c"ibv_free_device_list")?,
                get_device_name: function(library, c"ibv_get_device_name")?,
                open_device: function(library, c"ibv_open_device")?,
                close_device: function(library, c"ibv_close_device")?,
                query_port: function(library, c"ibv_query_port")?,
            })
        }
    }

    /// The ports of the devices that this process may open.
    fn ports(&self) -> Vec<(String, u8, PortAttributes)> {
        let (mut ports, mut count) = (Vec::new(), 0);
        // SAFETY: The list has `count` devices, and nothing is used after it is closed or freed.
        unsafe {
            // NCCL's own call of this may fail once a device has been open.
            (self.fork_init)();
            let Some(list) = (self.get_device_list)(&mut count) else { return ports };
            for &device in std::slice::from_raw_parts(list.as_ptr(), count as usize) {
                let Some(context) = (self.open_device)(device) else { continue };
                let name = CStr::from_ptr((self.get_device_name)(device)).to_string_lossy();
                ports.extend((1..=u8::MAX).map_while(|port| {
                    let mut attributes = PortAttributes::default();
                    let exists = (self.query_port)(context, port, &mut attributes) == 0;
                    exists.then(|| (name.to_string(), port, attributes))
                }));
                (self.close_device)(context);
            }
            (self.free_device_list)(list);
        }
        ports
    }
}

/// # Safety
///
/// `library` comes from `dlopen`, and `F` is the type of a pointer to the function.
unsafe fn function<F>(library: Opaque, name: &CStr) -> Option<F> {
    // SAFETY: The caller has promised it.
    unsafe {
        let address = libc::dlsym(library.as_ptr(), name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}
