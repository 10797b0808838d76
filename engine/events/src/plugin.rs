//! The daemon's side of `plugin/swml_plugin.h`.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    io,
    path::Path,
    ptr,
    time::UNIX_EPOCH,
};

use libloading::Library;

use crate::{
    event::Record,
    sink::{PLUGIN_VERSION, Sink, SinkError},
};

#[repr(C)]
struct CField {
    name: *const c_char,
    text: *const c_char,
    number: u64,
}

#[repr(C)]
struct CEvent {
    name: *const c_char,
    time_ns: u64,
    json: *const c_char,
    field_count: usize,
    fields: *const CField,
}

type Create = unsafe extern "C" fn(*mut *mut c_void) -> c_int;
type Report = unsafe extern "C" fn(*mut c_void, *const CEvent);
type Delete = unsafe extern "C" fn(*mut c_void);

/// A library of the right version.
pub struct Plugin {
    create: Create,
    report: Report,
    delete: Delete,
    _library: Library,
}

/// A created plugin. It is not `Send`, which keeps the header's promise of a single thread.
pub struct Instance {
    plugin: Plugin,
    state: *mut c_void,
}

impl Plugin {
    pub fn load(path: &Path) -> Result<Self, SinkError> {
        let unloadable = |cause| SinkError::Load { path: path.into(), cause };
        // SAFETY: the operator who names a plugin trusts its initialisers. The leading `./` stops
        // the loader from searching for another library of that name.
        let library = unsafe { Library::new(Path::new(".").join(path)) }.map_err(unloadable)?;
        // SAFETY: every version of the header declares this symbol as a `uint32_t`.
        let found =
            unsafe { **library.get::<*const u32>(b"swml_plugin_version").map_err(unloadable)? };
        if found != PLUGIN_VERSION {
            return Err(SinkError::Version { path: path.into(), found });
        }
        // SAFETY: these are the types in this version of the header, and `Self` keeps the library
        // loaded for as long as it keeps the pointers.
        let (create, report, delete) = unsafe {
            (
                *library.get::<Create>(b"swml_plugin_create").map_err(unloadable)?,
                *library.get::<Report>(b"swml_plugin_report").map_err(unloadable)?,
                *library.get::<Delete>(b"swml_plugin_delete").map_err(unloadable)?,
            )
        };
        Ok(Self { create, report, delete, _library: library })
    }

    /// Fails with the status that the plugin returned.
    pub fn create(self) -> Result<Instance, i32> {
        let mut state = ptr::null_mut();
        // SAFETY: `state` is writable.
        match unsafe { (self.create)(&mut state) } {
            0 => Ok(Instance { plugin: self, state }),
            status => Err(status),
        }
    }
}

impl Sink for Instance {
    fn report(&mut self, record: &Record) -> io::Result<()> {
        let mut strings = Vec::new();
        let mut keep = |text: &str| {
            strings.push(CString::new(text).unwrap_or_default());
            strings[strings.len() - 1].as_ptr()
        };
        let object = serde_json::to_value(record)?;
        let fields: Vec<CField> = (object.as_object().into_iter().flatten())
            .map(|(name, value)| {
                let number = value.as_u64().or(value.as_bool().map(u64::from));
                let text = match value.as_str() {
                    Some(text) => keep(text),
                    None if number.is_some() => ptr::null(),
                    None => keep(&value.to_string()),
                };
                CField { name: keep(name), text, number: number.unwrap_or(0) }
            })
            .collect();
        let event = CEvent {
            name: keep(object["event"].as_str().unwrap_or_default()),
            time_ns: record.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
            json: keep(&serde_json::to_string(record)?),
            field_count: fields.len(),
            fields: fields.as_ptr(),
        };
        // SAFETY: `state` came from create, and `strings` and `fields` outlive the call.
        unsafe { (self.plugin.report)(self.state, &event) };
        Ok(())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: `state` came from create, and is not used again.
        unsafe { (self.plugin.delete)(self.state) }
    }
}
