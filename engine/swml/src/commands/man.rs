//! `swml man`: the manual page.

use anyhow::Result;
use clap::Command;
use clap_mangen::Man;

use crate::output::print_line;

/// Prints swml(1), with a section for each command.
pub fn run(swml: Command) -> Result<()> {
    let mut swml = swml.disable_help_subcommand(true);
    swml.build();
    let mut page = Vec::new();
    let man = Man::new(swml.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    let mut page = String::from_utf8(page)?;
    swml.get_subcommands()
        .filter(|command| !command.is_hide_set())
        .try_for_each(|command| describe(command, &mut page))?;
    print_line(page.trim_end())
}

fn describe(command: &Command, page: &mut String) -> Result<()> {
    let (man, mut text) = (Man::new(command.clone()), Vec::new());
    man.render_synopsis_section(&mut text)?;
    man.render_description_section(&mut text)?;
    man.render_options_section(&mut text)?;
    let title = command.get_bin_name().unwrap_or_default().to_uppercase();
    // What would be the sections of a page of its own become subsections.
    *page += &format!(".SH \"{title}\"\n{}", String::from_utf8(text)?.replace(".SH ", ".SS "));
    command.get_subcommands().try_for_each(|command| describe(command, page))
}
