use crate::report::Row;

const LEFT: f64 = 160.0;
const PIXELS_PER_RATIO: f64 = 220.0;
const ROW_HEIGHT: usize = 26;

/// An SVG with a bar for each row's median, a whisker for its quartiles and a mark at its target.
pub fn ratios(rows: &[Row]) -> String {
    let x = |ratio: f64| LEFT + ratio * PIXELS_PER_RATIO;
    let widest = rows
        .iter()
        .map(|row| row.comparison.ratio.upper_quartile.max(row.target))
        .fold(2.0, f64::max);
    let (width, height) = (x(widest) + 60.0, (rows.len() + 2) * ROW_HEIGHT);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="{LEFT}" y="20">Our rate over the baseline's: median, quartiles and <tspan fill="#c0392b">target</tspan></text>
"##
    );
    for (row, y) in rows.iter().zip((36..).step_by(ROW_HEIGHT)) {
        let ratio = row.comparison.ratio;
        svg += &format!(
            r##"<g transform="translate(0 {y})"><text x="{:.0}" y="14" text-anchor="end">{}</text><rect x="{LEFT}" width="{:.0}" height="18" fill="#8fb8de"/><path d="M{:.0} 9H{:.0}" stroke="#222"/><path d="M{:.0} -2V20" stroke="#c0392b" stroke-width="2"/><text x="{:.0}" y="14">{:.2}</text></g>
"##,
            LEFT - 8.0,
            row.name,
            ratio.median * PIXELS_PER_RATIO,
            x(ratio.lower_quartile),
            x(ratio.upper_quartile),
            x(row.target),
            x(ratio.upper_quartile.max(row.target)) + 8.0,
            ratio.median,
        );
    }
    svg + "</svg>\n"
}
