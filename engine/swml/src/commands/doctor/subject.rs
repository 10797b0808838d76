//! The interface that a check looks at.

use super::{
    facts::{Facts, Nic},
    finding::Finding,
};

pub type Check<'a> = fn(&Subject<'a>) -> Option<Finding>;

/// The port's interface, or a NIC under it.
pub struct Subject<'a> {
    pub facts: &'a Facts,
    pub nic: &'a Nic,
    /// The interface's name, quoted for a shell.
    pub name: String,
}

impl<'a> Subject<'a> {
    pub fn new(facts: &'a Facts, nic: &'a Nic) -> Self {
        Self { facts, nic, name: nic.interface.quoted_name() }
    }

    /// Runs `check`. A finding about a NIC under the port's interface names that NIC.
    pub fn run(&self, check: Check<'a>) -> Option<Finding> {
        let mut finding = check(self)?;
        if self.port().interface != self.nic.interface {
            finding.detail = format!("{}: {}", self.name, finding.detail);
        }
        Some(finding)
    }

    pub fn port(&self) -> &Nic {
        self.facts.nic.as_ref().unwrap_or(self.nic)
    }
}
