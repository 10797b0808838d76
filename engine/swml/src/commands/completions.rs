//! `swml completions`: a completion script for a shell.

use anyhow::Result;
use clap_complete::Shell;

use crate::output::print_line;

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: Args, mut swml: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut swml, "swml", &mut script);
    print_line(String::from_utf8(script)?.trim_end())
}
