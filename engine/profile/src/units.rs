//! Numbers as people read them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    BitsPerSecond,
    Bytes,
    Share,
    Count,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        match self {
            Self::Seconds => time(value),
            Self::BitsPerSecond => rate(value),
            Self::Bytes => size(value),
            Self::Share => percent(value),
            Self::Count => count(value.round() as u64),
        }
    }

    pub fn show_difference(self, difference: f64) -> String {
        if difference == 0.0 {
            return "same".into();
        }
        let sign = if difference < 0.0 { '−' } else { '+' };
        format!("{sign}{}", self.show(difference.abs()))
    }
}

pub fn time(seconds: f64) -> String {
    if seconds == 0.0 {
        return "0".into();
    }
    scaled(seconds * 1e9, 1000.0, &["ns", "µs", "ms", "s"])
}

pub fn rate(bits_per_s: f64) -> String {
    scaled(bits_per_s, 1000.0, &["bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"])
}

pub fn size(bytes: f64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn percent(share: f64) -> String {
    let decimals = usize::from(share > 0.0 && share < 0.0995);
    format!("{:.decimals$}%", share * 100.0)
}

pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// A quotient that is 0, not NaN, where nothing was measured.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// Three significant digits, in the largest unit that keeps the number at 1 or above.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step - 0.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let scale = match value {
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => 1.0,
    };
    format!("{} {}", (value * scale).round() / scale, units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits_across_a_change_of_unit() {
        assert_eq!([time(0.02), time(0.000_999_9), time(3600.0)], ["20 ms", "1 ms", "3600 s"]);
        assert_eq!([size(1024.0), rate(12.345e9)], ["1 KiB", "12.3 Gbit/s"]);
        assert_eq!([count(1_002_003), percent(0.042)], ["1,002,003", "4.2%"]);
        assert_eq!(Unit::Seconds.show_difference(-0.0015), "−1.5 ms");
    }
}
