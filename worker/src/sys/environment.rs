//! Every `SWML_` variable of the worker and its front ends. `docs/reference/variables.md` explains them.

use std::{env, io::stderr, time::Duration};

use swml_limits::MAX_THREADS;
use swml_worker_core::Error;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::log::Line;

/// One that is malformed is an error for whoever needs it.
type Parsed<T> = Result<Option<T>, Error>;

/// What the `SWML_` variables of these names say. One that is unset or blank is `None`.
///
/// [`Options`](crate::Options) take their defaults from here, so few programs need it.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Environment {
    pub controller: Option<String>,
    pub rendezvous: Option<String>,
    pub job: Option<String>,
    pub(crate) token: Option<String>,
    pub embed: Parsed<bool>,
    pub threads: Parsed<usize>,
    pub timeout: Parsed<Duration>,
    pub log: Parsed<LevelFilter>,
    pub mpi_min_bytes: Parsed<u64>,
}

impl Environment {
    /// Reads this process's.
    pub fn read() -> Self {
        let flag = |text: &str| matches!(text, "0" | "1").then_some(text == "1");
        let threads = |text: &str| text.parse().ok().filter(|it| (1..=MAX_THREADS).contains(it));
        let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
        let seconds = |text: &str| seconds(text).filter(|it| !it.is_zero());
        let bytes = "a number of bytes without a unit, such as 65536";
        Self {
            controller: text("SWML_CONTROLLER"),
            rendezvous: text("SWML_RENDEZVOUS"),
            job: text("SWML_JOB"),
            token: text("SWML_TOKEN"),
            embed: parsed("SWML_EMBED", "0 or 1", flag),
            threads: parsed("SWML_THREADS", &format!("1 to {MAX_THREADS} threads"), threads),
            timeout: parsed("SWML_TIMEOUT", "a number of seconds above zero", seconds),
            log: parsed("SWML_LOG", "off, error, warn or info", |text| text.parse().ok()),
            mpi_min_bytes: parsed("SWML_MPI_MIN_BYTES", bytes, |text| text.parse().ok()),
        }
    }

    /// Sends the worker's log to standard error, for a front end whose programs do not use `tracing`.
    /// It does nothing if the process has a subscriber.
    pub fn start_log(&self, default: LevelFilter) {
        // It would panic in reporting that standard error is closed.
        let lines = fmt::layer().with_writer(stderr).log_internal_errors(false);
        let lines = lines.with_ansi(false).event_format(Line);
        tracing_subscriber::registry().with(self.log_filter(default)).with(lines).try_init().ok();
    }

    /// Lets through what a worker and its meeting point log.
    pub fn log_filter(&self, default: LevelFilter) -> Targets {
        let level = self.log.clone().ok().flatten().unwrap_or(default);
        Targets::new().with_targets([("swml_worker", level), ("swml_rpc", level)])
    }
}

/// It leaves the token out.
impl std::fmt::Debug for Environment {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Environment").finish_non_exhaustive()
    }
}

fn text(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

fn parsed<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Parsed<T> {
    let Some(text) = text(name) else { return Ok(None) };
    parse(&text).map(Some).ok_or_else(|| {
        Error::Invalid(format!("{name} is {text:?}: set it to {expected}, or unset it"))
    })
}
