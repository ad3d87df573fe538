//! Draws the policies side by side, as SVG.

use super::Setup;
use super::policy::Policy;
use super::summary::Summary;

const LABEL_WIDTH: usize = 100;
const PANEL_WIDTH: usize = 200;
/// Leaves room in the panel for the figure after the longest bar.
const BAR_WIDTH: f64 = 130.0;
const ROW_HEIGHT: usize = 26;
const TOP: usize = 64;

type Panel = (&'static str, fn(&Summary) -> f64);
const PANELS: [Panel; 4] = [
    ("Hit rate, %", |summary| summary.hit_rate * 100.0),
    ("Mean TTFT, ms", |summary| summary.ttft_mean_ms),
    ("p99 TTFT, ms", |summary| summary.ttft_p99_ms),
    ("Mean inter-token latency, ms", |summary| {
        summary.itl_mean_ms
    }),
];

pub fn draw(summaries: &[Summary], setup: &Setup) -> String {
    let (width, height) = (
        LABEL_WIDTH + PANEL_WIDTH * PANELS.len() + 20,
        TOP + ROW_HEIGHT * summaries.len() + 12,
    );
    let title = format!(
        "{} requests at {}× speed on {} simulated workers of {} tokens. One pooled cache would reuse {:.1}%.",
        summaries[0].requests,
        setup.arrival_speedup,
        setup.workers,
        setup.cache_tokens,
        summaries[0].pooled_hit_rate * 100.0
    );
    let mut parts = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}" font-family="sans-serif" font-size="13" fill="#1f2328">"##
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        format!(r#"<text x="12" y="22">{title}</text>"#),
    ];
    let top_of = |row: usize| TOP + row * ROW_HEIGHT;
    for (row, summary) in summaries.iter().enumerate() {
        parts.push(format!(
            r#"<text x="12" y="{}">{}</text>"#,
            top_of(row) + 14,
            summary.policy
        ));
    }
    for (panel, (heading, figure)) in PANELS.into_iter().enumerate() {
        let left = LABEL_WIDTH + panel * PANEL_WIDTH;
        let largest = summaries
            .iter()
            .map(figure)
            .fold(f64::MIN_POSITIVE, f64::max);
        parts.push(format!(
            r#"<text x="{left}" y="{}" font-weight="bold">{heading}</text>"#,
            TOP - 10
        ));
        for (row, summary) in summaries.iter().enumerate() {
            let (value, top) = (figure(summary), top_of(row));
            let length = value / largest * BAR_WIDTH;
            let colour = if summary.policy == Policy::Cost {
                "#0969da"
            } else {
                "#afb8c1"
            };
            let decimals = usize::from(largest < 100.0);
            parts.push(format!(
                r#"<rect x="{left}" y="{top}" width="{length:.1}" height="18" fill="{colour}"/>"#
            ));
            parts.push(format!(
                r#"<text x="{:.1}" y="{}">{value:.decimals$}</text>"#,
                left as f64 + length + 6.0,
                top + 14
            ));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}
