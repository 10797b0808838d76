//! Lays reports out as tables.

use std::fmt::{self, Display};

use comfy_table::{CellAlignment, presets};
use swml_profile::printable;

/// A report that is a row of a table.
pub trait Listed {
    /// A heading that starts with `>` is that of a column of numbers.
    const HEADINGS: &[&str];
    /// What to say in place of a table with no rows.
    const NONE: &str;

    fn cells(&self) -> Vec<String>;
}

pub fn table_of<'a, T: Listed + 'a>(rows: impl IntoIterator<Item = &'a T>) -> String {
    let mut table = Table::new(T::HEADINGS, T::NONE);
    rows.into_iter().for_each(|row| table.row(row.cells()));
    table.to_string()
}

pub struct Table {
    table: comfy_table::Table,
    none: &'static str,
}

impl Table {
    /// Takes what [`Listed`] has as constants.
    pub fn new(headings: &[&str], none: &'static str) -> Self {
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING);
        table.set_header(headings.iter().map(|heading| heading.trim_start_matches('>')));
        for (column, heading) in table.column_iter_mut().zip(headings) {
            column.set_padding((0, 2));
            if heading.starts_with('>') {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        Self { table, none }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item: Display>) {
        self.table.add_row(cells.into_iter().map(|cell| printable(&cell.to_string())));
    }
}

impl Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.table.is_empty() {
            out.write_str(self.none)
        } else {
            self.table.trim_fmt().fmt(out)
        }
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
        let mut table = Table::new(&["PORT", ">RATE"], "None.");
        assert_eq!(table.to_string(), "None.");
        table.row(["\x1b[2J", &si(999_999)]);
        table.row(["a", &si(7)]);
        assert_eq!(table.to_string(), "PORT       RATE\n\\u{1b}[2J  1.0M\na             7");
        assert_eq!([si(12_345), si(u64::MAX)], ["12.3k", "18.4E"]);
    }
}
