use std::{
    fmt,
    path::{Path, PathBuf},
};

/// What is wrong with the settings, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    pub file: Option<PathBuf>,
    /// Counted from 1.
    pub line: Option<usize>,
    pub message: String,
}

impl ConfigError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { file: None, line: None, message: message.into() }
    }

    pub(crate) fn at(file: &Path, line: Option<usize>, message: impl Into<String>) -> Self {
        Self { file: Some(file.into()), line, message: message.into() }
    }

    /// Blames `file`, unless another has the blame.
    pub fn within(self, file: &Path) -> Self {
        Self { file: self.file.or(Some(file.into())), ..self }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(out, "{}, line {line}: ", file.display())?,
            (Some(file), None) => write!(out, "{}: ", file.display())?,
            (None, _) => {}
        }
        out.write_str(&self.message)
    }
}

impl std::error::Error for ConfigError {}

/// The complaint about `key`, which names the most similar of `valid`.
pub(crate) fn unknown_key<'a>(key: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let lower = key.to_lowercase();
    let likeness = |candidate: &str| strsim::jaro_winkler(&lower, candidate);
    let nearest = valid.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    format!("unknown key {key:?}; the nearest valid key is {:?}", nearest.unwrap_or_default())
}
