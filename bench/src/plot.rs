//! Pictures of the results, for the docs.

use crate::report::{Figure, Row};

const LEFT: f64 = 160.0;
const PIXELS_PER_RATIO: f64 = 220.0;
const ROW_HEIGHT: usize = 26;

/// An SVG with a bar for each row's median, a whisker for its quartiles and a line at parity.
pub fn ratios(rows: &[Row]) -> String {
    let x = |ratio: f64| LEFT + ratio * PIXELS_PER_RATIO;
    let widest = rows.iter().map(|row| row.comparison.ratio.upper_quartile).fold(2.0, f64::max);
    let (width, height) = (x(widest) + 60.0, (rows.len() + 2) * ROW_HEIGHT);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="{LEFT}" y="20">Our rate over the baseline's: median and quartiles</text>
<path d="M{:.0} 30V{}" stroke="#999" stroke-dasharray="3 3"/>
"##,
        x(1.0),
        height - 12,
    );
    for (row, y) in rows.iter().zip((36..).step_by(ROW_HEIGHT)) {
        let ratio = row.comparison.ratio;
        svg += &format!(
            r##"<g transform="translate(0 {y})"><text x="{:.0}" y="14" text-anchor="end">{}</text><rect x="{LEFT}" width="{:.0}" height="18" fill="#8fb8de"/><path d="M{:.0} 9H{:.0}" stroke="#222"/><text x="{:.0}" y="14">{:.2}</text></g>
"##,
            LEFT - 8.0,
            row.name,
            ratio.median * PIXELS_PER_RATIO,
            x(ratio.lower_quartile),
            x(ratio.upper_quartile),
            x(ratio.upper_quartile.max(1.0)) + 8.0,
            ratio.median,
        );
    }
    svg + "</svg>\n"
}

/// An SVG of the speed-up over a ring against the number of spare servers, for eight ranks.
pub fn speed_up(figures: &[Figure]) -> String {
    let x = |servers: u32| 60 + 55 * servers;
    let y = |speed_up: f64| 270.0 - 110.0 * speed_up;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="540" height="320" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="60" y="22">Speed-up over a ring, for 8 ranks: theory, and <tspan fill="#1f5fa8">measured against Open MPI</tspan></text>
<text x="280" y="310" text-anchor="middle">spare servers, each with a worker's link</text>
<path d="M{} {}L{} {}" stroke="#222" stroke-dasharray="5 4"/>
"##,
        x(0),
        y(1.0),
        x(8),
        y(1.75),
    );
    for level in [0.0, 0.5, 1.0, 1.5, 2.0] {
        let y = y(level);
        svg += &format!(
            r##"<path d="M60 {y}H500" stroke="#ccc"/><text x="48" y="{y}" dy="4" text-anchor="end">{level:.1}</text>
"##
        );
    }
    for servers in 0..=8 {
        let (x, name) = (x(servers), format!("shares_{servers}_versus_ring"));
        svg += &format!(r#"<text x="{x}" y="290" text-anchor="middle">{servers}</text>"#);
        for Figure { value, .. } in figures.iter().filter(|figure| figure.name == name) {
            svg += &format!(
                r##"<g fill="#1f5fa8" transform="translate({x} {:.0})"><circle r="5"/><text x="8" y="16">{value:.2}</text></g>"##,
                y(*value)
            );
        }
        svg += "\n";
    }
    svg + "</svg>\n"
}
