//! Measures two sides in turns, so that what else the machine is doing hits both sides alike.

use anyhow::Result;
use serde::Serialize;

/// The median and the quartiles of some measurements.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub lower_quartile: f64,
    pub upper_quartile: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let quartile = |which: usize| {
            let place = (values.len() - 1) * which;
            f64::midpoint(values[place / 4], values[place.div_ceil(4)])
        };
        Self { median: quartile(2), lower_quartile: quartile(1), upper_quartile: quartile(3) }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// The ratio of our rate in each turn to the baseline's rate in the turn next to it.
    pub ratio: Spread,
    pub ours: Spread,
    pub baseline: Spread,
    pub note: Option<String>,
}

impl Comparison {
    /// Each pair has our rate and the baseline's.
    pub fn of(pairs: &[(f64, f64)]) -> Self {
        Self {
            ratio: Spread::of(pairs.iter().map(|(ours, baseline)| ours / baseline)),
            ours: Spread::of(pairs.iter().map(|pair| pair.0)),
            baseline: Spread::of(pairs.iter().map(|pair| pair.1)),
            note: None,
        }
    }
}

/// Each side returns its rate in one turn. A first turn each warms up and is not counted.
pub fn compare(
    turns: usize,
    mut ours: impl FnMut() -> Result<f64>,
    mut baseline: impl FnMut() -> Result<f64>,
) -> Result<Comparison> {
    ours()?;
    baseline()?;
    let mut pairs = Vec::new();
    for turn in 0..turns {
        pairs.push(if turn % 2 == 0 {
            (ours()?, baseline()?)
        } else {
            let first = baseline()?;
            (ours()?, first)
        });
    }
    Ok(Comparison::of(&pairs))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warm_up_and_an_outlier_do_not_move_the_ratio() {
        let (mut ours, mut theirs) =
            ([0., 1., 2., 3., 400., 5.].into_iter(), [9., 2., 4., 6., 8., 10.].into_iter());
        let result =
            compare(5, || Ok(ours.next().unwrap()), || Ok(theirs.next().unwrap())).unwrap();
        assert_eq!((result.ratio.median, result.ratio.upper_quartile), (0.5, 0.5));
        assert_eq!(result.baseline, Spread { median: 6., lower_quartile: 4., upper_quartile: 8. });
    }
}
