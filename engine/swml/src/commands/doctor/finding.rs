//! What a check has found, and how that is printed.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    #[serde(rename = "ok")]
    Fine,
    /// Something is worth knowing, or worth doing for speed.
    Note,
    /// Some traffic will be lost or slow.
    Warning,
    /// The daemon will not start, or nothing will reach it.
    Problem,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub detail: String,
    /// The shell commands that fix it, in order.
    pub fix: Vec<String>,
}

impl Level {
    pub fn of(self, check: &'static str, detail: impl Into<String>) -> Finding {
        Finding { check, level: self, detail: detail.into(), fix: Vec::new() }
    }
}

impl Finding {
    pub fn fix(mut self, command: impl Into<String>) -> Self {
        self.fix.push(command.into());
        self
    }

    pub fn fixes(mut self, commands: impl IntoIterator<Item = String>) -> Self {
        self.fix.extend(commands);
        self
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Fine => "ok",
            Level::Note => "note",
            Level::Warning => "WARNING",
            Level::Problem => "PROBLEM",
        };
        // An interface's name may hold control characters.
        let printable = |text: &str| text.replace(char::is_control, "?");
        writeln!(out, "{level:<8} {:<13} {}", self.check, printable(&self.detail))?;
        self.fix.iter().try_for_each(|command| writeln!(out, "{:23}$ {}", "", printable(command)))
    }
}

/// Quotes `word` as one word of a shell command.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.into(), Into::into)
}
