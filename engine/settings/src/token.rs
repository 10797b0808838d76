//! The secret that named jobs must show, from `--token-file`.

use std::{
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use swml_limits::trim_token;

use crate::ConfigError;

const MAX_BYTES: u64 = 4096;
const RECIPE: &str = "write one line of text to it, such as the output of `openssl rand -hex 32`";

/// Printing it never shows its secret, and neither does an error in reading it.
#[derive(Clone, PartialEq)]
pub struct Token {
    pub(crate) path: PathBuf,
    secret: String,
}

impl Token {
    pub(crate) fn read(path: &Path) -> Result<Self, ConfigError> {
        let refuse = |problem: &str, fix: &str| {
            ConfigError::at(path, None, format!("the token file {problem}: {fix}"))
        };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| {
                let fix = "give --token-file a file that the daemon's user can read";
                refuse(&format!("cannot be read ({cause})"), fix)
            })?;
        // This goes by a byte-order mark, if there is one.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        let secret = trim_token(&text);
        let problem = if bytes.len() as u64 > MAX_BYTES {
            &format!("has over {MAX_BYTES} bytes")
        } else if secret.is_empty() {
            "is empty"
        } else if is_malformed || secret.contains(|c: char| c.is_control() && !c.is_whitespace()) {
            "is not UTF-8 text"
        } else if secret.contains(['\n', '\r']) {
            "has more than one line"
        } else {
            return Ok(Self { path: path.into(), secret: secret.into() });
        };
        Err(refuse(problem, RECIPE))
    }

    pub fn secret(&self) -> &str {
        &self.secret
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Token").field("path", &self.path).finish_non_exhaustive()
    }
}
