//! The sink of `--events`, which appends a line of JSON for each event.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileTypeExt,
    path::Path,
};

use crate::{
    event::Record,
    sink::{Sink, SinkError},
};

pub struct JsonLines(File);

impl JsonLines {
    pub fn open(path: &Path) -> Result<Self, SinkError> {
        // Opening a pipe for writing alone would wait for its reader.
        let is_pipe = path.metadata().is_ok_and(|file| file.file_type().is_fifo());
        let file = File::options().create(true).append(true).read(is_pipe).open(path);
        file.map(Self).map_err(|cause| SinkError::File { path: path.into(), cause })
    }
}

impl Sink for JsonLines {
    fn report(&mut self, record: &Record) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        let whole_lines = self.0.metadata()?.len();
        self.0.write_all(&line).inspect_err(|_| {
            // A full disk takes part of a line. Devices cannot be cut back, and need not be.
            self.0.set_len(whole_lines).ok();
        })
    }
}
