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
    Pages::default().lay_out(&Vec::from_iter(rows)).unwrap_or_else(|| none.into())
}

/// Lays out one table in several parts. A column can grow from one to the next, but never shrinks.
#[derive(Default)]
pub struct Pages {
    widths: Vec<u16>,
}

impl Pages {
    /// Only the first page has the headings. Returns `None` if there are no rows.
    pub fn lay_out(&mut self, rows: &[impl AsRef<[Cell]>]) -> Option<String> {
        let first = rows.first()?.as_ref();
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING);
        table.set_header(first.iter().enumerate().map(|(index, (heading, _))| {
            let blank = self.widths.get(index).map(|&width| " ".repeat(width.into()));
            blank.unwrap_or_else(|| heading.trim_start_matches('>').into())
        }));
        for (column, (heading, _)) in table.column_iter_mut().zip(first) {
            column.set_padding((0, 2));
            if heading.starts_with('>') {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.add_rows(rows.iter().map(|row| row.as_ref().iter().map(|(_, text)| printable(text))));
        let is_later =
            !std::mem::replace(&mut self.widths, table.column_max_content_widths()).is_empty();
        let lines = table.lines().skip(is_later.into()).map(|line| line.trim_end().to_owned());
        Some(lines.collect::<Vec<_>>().join("\n"))
    }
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
        let mut pages = Pages::default();
        pages.lay_out(&rows[..1]);
        assert_eq!(pages.lay_out(&rows[1..]).unwrap(), "a             7");
        assert_eq!([si(12_345), si(u64::MAX)], ["12.3k", "18.4E"]);
    }
}
