//! Writes a profile's three files, and leaves earlier ones whole unless all three could be written.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::summary::FILE_NAME as SUMMARY;
use crate::{BaselineError, Profile, Summary, baseline, report, trace};

const TRACE: &str = "trace.json";
const REPORT: &str = "report.html";

#[derive(Debug, thiserror::Error)]
pub enum OutputError {
    #[error(transparent)]
    Baseline(#[from] BaselineError),
    #[error(
        "cannot write {path:?}: {cause}. Earlier output is untouched; {} choose another directory",
        if cause.kind() == io::ErrorKind::StorageFull { "free some space or" } else { "fix that or" }
    )]
    Write { path: PathBuf, cause: io::Error },
}

/// A directory that is ready for a profile.
#[derive(Debug)]
pub struct Output {
    directory: PathBuf,
    baseline: Option<Summary>,
}

impl Output {
    /// Finds out what can go wrong before the time is spent on recording.
    pub fn prepare(directory: &Path, baseline: Option<&Path>) -> Result<Self, OutputError> {
        let baseline = baseline.map(baseline::load).transpose()?;
        let output = Self { directory: directory.into(), baseline };
        fs::create_dir_all(directory).map_err(failed(directory))?;
        for name in [SUMMARY, TRACE, REPORT] {
            output.stage(name, |file| file.write_all(b"\n"))?;
        }
        Ok(output)
    }

    pub fn report_path(&self) -> PathBuf {
        self.directory.join(REPORT)
    }

    /// Adds the comparison with the baseline to `profile`, and writes it.
    pub fn write(&self, profile: &mut Profile) -> Result<(), OutputError> {
        if let Some(baseline) = &self.baseline {
            baseline::compare(&mut profile.summary, baseline);
        }
        let page = report::render(profile, self.baseline.as_ref());
        let staged = [
            self.stage(TRACE, |file| trace::write(profile, file))?,
            self.stage(REPORT, |file| file.write_all(page.as_bytes()))?,
            self.stage(SUMMARY, |file| {
                serde_json::to_writer_pretty(&mut *file, &profile.summary)?;
                writeln!(file)
            })?,
        ];
        for (file, path) in staged {
            file.persist(&path).map_err(|error| failed(&path)(error.error))?;
        }
        Ok(())
    }

    /// Fills a temporary file beside `name`. It vanishes unless it is persisted.
    fn stage(
        &self,
        name: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(NamedTempFile, PathBuf), OutputError> {
        let path = self.directory.join(name);
        let write = || {
            if path.is_dir() {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            let file = tempfile::Builder::new()
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(&self.directory)?;
            let mut buffered = BufWriter::new(file.as_file());
            fill(&mut buffered)?;
            buffered.into_inner()?.sync_all()?;
            Ok(file)
        };
        Ok((write().map_err(failed(&path))?, path))
    }
}

fn failed(path: &Path) -> impl FnOnce(io::Error) -> OutputError + use<> {
    let path = path.to_owned();
    |cause| OutputError::Write { path, cause }
}
