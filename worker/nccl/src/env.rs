//! `ncclEnv`: answers NCCL's questions about its variables, so that one of them turns the plugin on.
//!
//! A variable that is set, in the environment or in `nccl.conf`, keeps its value.

use std::{
    env,
    ffi::{CStr, CString, c_char},
    os::unix::ffi::OsStringExt,
    sync::{Once, OnceLock},
};

use nix::libc;
use swml_front::summary;

use crate::{
    abi::{NAME, Name, Status, guard},
    devices::{self, settings},
    net, wire,
};

/// They must not depend on the node: NCCL hangs if its ranks differ in these.
const DEFAULTS: [(&CStr, &CStr); 2] = [
    (c"NCCL_COLLNET_ENABLE", c"1"),
    // Otherwise NCCL 2.28 forgets the plugin when its last communicator ends.
    (c"NCCL_NET_PLUGIN_REF_COUNT", c"1"),
];
/// NCCL reads this only after it has chosen its network.
const READ_LATE: &CStr = c"NCCL_ALGO";

/// The answer for `NCCL_NET_PLUGIN`, once the plugin is on.
static NET_PLUGINS: OnceLock<CString> = OnceLock::new();
/// NCCL's major and minor version.
static VERSION: OnceLock<(u8, u8)> = OnceLock::new();

/// `ncclEnv_t`. The versions differ only in arguments of `init` that the plugin ignores.
#[repr(C)]
struct Table {
    name: Name,
    init: extern "C" fn(u8, u8) -> Status,
    finalize: extern "C" fn() -> Status,
    get_env: unsafe extern "C" fn(*const c_char) -> *const c_char,
}

const TABLE: Table = Table { name: NAME, init, finalize, get_env };

#[unsafe(export_name = "ncclEnvPlugin_v1")]
static V1: Table = TABLE;
#[unsafe(export_name = "ncclEnvPlugin_v2")]
static V2: Table = TABLE;

extern "C" fn init(major: u8, minor: u8) -> Status {
    VERSION.get_or_init(|| (major, minor));
    guard(|| {
        // NCCL may never give the plugin a sum to refuse.
        if *wire::IS_ASKED_FOR {
            summary::warn(wire::REFUSAL);
        }
        let chosen = |name| settings::text(name).filter(|it| !it.is_empty());
        if let Some(net) = chosen("NCCL_NET").filter(|it| !it.eq_ignore_ascii_case(NAME.as_str())) {
            summary::warn(&format!("NCCL runs without swml, since NCCL_NET is {net:?}"));
        } else if chosen("NCCL_NET_PLUGIN").is_some_and(|it| it.eq_ignore_ascii_case("none")) {
            summary::warn("NCCL runs without swml, since NCCL_NET_PLUGIN is \"none\"");
        } else if !devices::steps_aside() {
            NET_PLUGINS.get_or_init(net_plugins);
        }
        Ok(())
    })
}

extern "C" fn finalize() -> Status {
    Status::Success
}

/// NCCL takes the first that works. A site's own may well be faster than TCP, so it stays in front.
fn net_plugins() -> CString {
    let others = env::var_os("NCCL_NET_PLUGIN").filter(|it| !it.is_empty());
    let others = others.map_or(b"libnccl-net.so".into(), OsStringExt::into_vec);
    // The loader knows this library by its soname. A path might be too long, or have a comma.
    CString::new([&others, &b",libnccl-net-swml.so"[..]].concat()).expect("it was a C string")
}

unsafe extern "C" fn get_env(name: *const c_char) -> *const c_char {
    // SAFETY: NCCL passes a name that ends with a zero.
    let (name, value) = unsafe { (CStr::from_ptr(name), libc::getenv(name).cast_const()) };
    let Some(net_plugins) = NET_PLUGINS.get() else { return value };
    if name == READ_LATE && !net::has_started() {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            summary::warn(
                "NCCL runs without swml, since another network plugin has come first: set \
                 NCCL_NET=swml to pass that over",
            );
        });
    }
    match DEFAULTS.iter().find(|default| default.0 == name) {
        _ if name == c"NCCL_NET_PLUGIN" => net_plugins.as_ptr(),
        Some(default) if value.is_null() => default.1.as_ptr(),
        _ => value,
    }
}

/// Whether NCCL has been told to use CollNet, by this plugin or by the user.
pub fn enables_collnet() -> bool {
    settings::number("NCCL_COLLNET_ENABLE").map_or(NET_PLUGINS.get().is_some(), |it| it == 1)
}

/// From 2.31 on, NCCL gives CollNet to splits, but wants a device of it for each GPU of a node.
pub fn is_nccl_2_31_or_later() -> bool {
    VERSION.get().is_some_and(|&version| version >= (2, 31))
}

/// `swml run` asks this before it gives CUDA tensors to PyTorch's back end, which has only UDP too.
#[unsafe(no_mangle)]
extern "C" fn swml_nccl_steps_aside() -> bool {
    devices::steps_aside()
}
