use std::{
    fs::File,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
};

use crate::ConfigError;

const MAX_BYTES: u64 = 1 << 20;

/// A file's text, without the traces that editors leave: byte-order marks, UTF-16 and CR.
pub struct Source {
    pub(crate) path: PathBuf,
    pub(crate) text: String,
    /// Whether it had any of those traces but CRLF, which another program may trip over.
    pub(crate) was_cleaned: bool,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| ConfigError::at(path, None, format!("cannot read it: {cause}")))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(ConfigError::at(path, None, "over 1 MiB is too long for a settings file"));
        }
        Ok(Self::decode(path, &bytes))
    }

    /// Bytes that are not text become U+FFFD, which is harmless in a comment.
    pub fn decode(path: &Path, bytes: &[u8]) -> Self {
        // This goes by a byte-order mark, if there is one.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let text: String = text.split_inclusive('\n').map(plain_spaces).collect();
        let was_cleaned = text != String::from_utf8_lossy(bytes).replace("\r\n", "\n");
        Self { path: path.into(), text, was_cleaned }
    }

    pub(crate) fn error(&self, line: Option<usize>, message: impl Into<String>) -> ConfigError {
        ConfigError::at(&self.path, line, message)
    }

    /// A parser's complaint makes sense only beside the line that it is about.
    pub(crate) fn syntax_error(&self, line: Option<usize>, message: &str) -> ConfigError {
        match line.and_then(|line| self.text.lines().nth(line.checked_sub(1)?)) {
            Some(text) => self.error(line, format!("{message}, in {:?}", format!("{text:.100}"))),
            None => self.error(line, message),
        }
    }

    pub(crate) fn line_of(&self, span: Range<usize>) -> usize {
        1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count()
    }
}

/// Text that is copied from a web page has no-break spaces. Quoted values keep theirs.
fn plain_spaces(line: &str) -> String {
    let (bare, quoted) = line.split_at(line.find(['"', '\'']).unwrap_or(line.len()));
    bare.replace('\u{a0}', " ") + quoted
}
