//! Axes and small shapes that the charts share.

use maud::{Markup, html};

use crate::units::{Unit, ratio};

pub const WIDE: f64 = 1080.0;
pub const HALF: f64 = 520.0;

const LEFT: f64 = 78.0;
const RIGHT: f64 = 26.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 24.0;

/// A drawing area that maps `x` from `left` to `right`, and `y` from 0 up to `top`.
#[derive(Clone, Copy, Debug)]
pub struct Plot {
    width: f64,
    height: f64,
    left: f64,
    right: f64,
    top: f64,
}

impl Plot {
    pub fn new(width: f64, height: f64, (left, right): (f64, f64), top: f64) -> Self {
        Self { width, height: height + TOP + BOTTOM, left, right, top }
    }

    pub fn x(&self, value: f64) -> f64 {
        tidy(LEFT + (self.width - LEFT - RIGHT) * ratio(value - self.left, self.right - self.left))
    }

    pub fn y(&self, value: f64) -> f64 {
        tidy(self.height - BOTTOM - (self.height - TOP - BOTTOM) * ratio(value, self.top))
    }

    pub fn draw(&self, label: &str, content: Markup) -> Markup {
        html! {
            svg viewBox={ "0 0 " (self.width) " " (self.height) } role="img" aria-label=(label) {
                (content)
            }
        }
    }

    /// Draws an axis of the time since the left edge.
    pub fn time_axis(&self) -> Markup {
        html! {
            @for tick in ticks(self.right - self.left, self.width / 110.0) {
                @let x = self.x(self.left + tick);
                line.grid x1=(x) x2=(x) y1=(TOP) y2=(self.y(0.0)) {}
                (self.label_below(self.left + tick, &Unit::Seconds.show(tick)))
            }
        }
    }

    pub fn value_axis(&self, unit: Unit) -> Markup {
        html! {
            @for tick in ticks(self.top, 4.0) {
                line.grid x1=(LEFT) x2=(self.width - RIGHT) y1=(self.y(tick)) y2=(self.y(tick)) {}
                (self.label_beside(tick, &if tick > 0.0 { unit.show(tick) } else { "0".into() }, false))
            }
        }
    }

    pub fn label_below(&self, x: f64, text: &str) -> Markup {
        html! { text x=(self.x(x)) y=(self.height - 7.0) text-anchor="middle" { (text) } }
    }

    pub fn label_beside(&self, y: f64, text: &str, is_slow: bool) -> Markup {
        html! { text.slow[is_slow] x=(LEFT - 8.0) y=(self.y(y) + 4.0) text-anchor="end" { (text) } }
    }

    /// Draws a bar, which is never too thin to see.
    pub fn bar(&self, class: &str, x: (f64, f64), y: (f64, f64), hint: &str) -> Markup {
        let width = tidy(self.x(x.1) - self.x(x.0)).max(0.6);
        let height = tidy(self.y(y.0) - self.y(y.1));
        html! {
            rect class=(class) x=(self.x(x.0)) y=(self.y(y.1)) width=(width) height=(height) {
                title { (hint) }
            }
        }
    }

    pub fn line(
        &self,
        class: &str,
        points: impl Iterator<Item = (f64, f64)>,
        hint: &str,
    ) -> Markup {
        let points: Vec<_> = points.map(|(x, y)| format!("{},{}", self.x(x), self.y(y))).collect();
        html! { polyline class=(class) points=(points.join(" ")) { title { (hint) } } }
    }
}

pub fn legend(entries: &[(&str, &str)]) -> Markup {
    html! { p.legend { @for (class, meaning) in entries { i class=(class) {} (meaning) } } }
}

pub fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::max)
}

pub fn tidy(coordinate: f64) -> f64 {
    (coordinate * 10.0).round() / 10.0
}

/// Round values from 0 to `end`, no more than about `most` of them.
fn ticks(end: f64, most: f64) -> impl Iterator<Item = f64> {
    let decade = 10_f64.powf((end / most).log10().floor());
    let step = [1.0, 2.0, 5.0, 10.0].map(|n| n * decade).into_iter().find(|s| end / s <= most);
    let step = step.unwrap_or(1.0);
    (0..=(end / step) as u32).map(move |number| f64::from(number) * step)
}
