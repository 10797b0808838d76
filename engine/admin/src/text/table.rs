//! Lays reports out as tables.

use comfy_table::{CellAlignment, presets};
use swml_profile::printable;

/// A column's heading, and one row's text in it. A heading that starts with `>` is that of a column
/// of numbers.
pub type Cell = (&'static str, String);

/// A report that is a row of a table.
pub trait Listed {
    /// What to say in place of a table with no rows.
    const NONE: &str;

    fn cells(&self) -> Vec<Cell>;
}

pub fn table_of<'a, T: Listed + 'a>(rows: impl IntoIterator<Item = &'a T>) -> String {
    table(rows.into_iter().map(T::cells), T::NONE)
}

/// Lays out `rows`, which all have the same headings, or says `none` if there are no rows.
pub fn table(rows: impl IntoIterator<Item: AsRef<[Cell]>>, none: &str) -> String {
    let rows = Vec::from_iter(rows);
    let Some(first) = rows.first().map(AsRef::as_ref) else { return none.into() };
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(first.iter().map(|(heading, _)| heading.trim_start_matches('>')));
    for (column, (heading, _)) in table.column_iter_mut().zip(first) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.add_rows(rows.iter().map(|row| row.as_ref().iter().map(|(_, text)| printable(text))));
    table.trim_fmt()
}

/// Writes a number with at most four digits and an SI prefix.
pub(super) fn si(number: u64) -> String {
    if number < 10_000 {
        return number.to_string();
    }
    let power = (number as f64 * 1.0005).log10() as usize / 3;
    format!("{:.1}{}", number as f64 / 1000_f64.powi(power as i32), &" kMGTPE"[power..=power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_names_stay_text() {
        let row = |port: &str, rate| [("PORT", port.into()), (">RATE", si(rate))];
        let rows = [row("\x1b[2J", 999_999), row("a", 7)];
        assert_eq!(table(&rows[..0], "None."), "None.");
        assert_eq!(table(&rows, "None."), "PORT       RATE\n\\u{1b}[2J  1.0M\na             7");
        assert_eq!([si(12_345), si(u64::MAX)], ["12.3k", "18.4E"]);
    }
}
