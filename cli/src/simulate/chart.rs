//! Draws the policies side by side, as SVG.

use baton_simulator::{Policy, Setup, Summary};

const MARGIN: usize = 12;
const LABEL_WIDTH: usize = 100;
const PANEL_WIDTH: usize = 200;
const RIGHT_MARGIN: usize = 20;
/// Leaves room in the panel for the figure after the longest bar.
const BAR_WIDTH: f64 = 130.0;
const BAR_HEIGHT: usize = 18;
const BAR_TO_FIGURE: f64 = 6.0;
const ROW_HEIGHT: usize = 26;
/// These three are measured from the top of the chart,
const TITLE_BASELINE: usize = 22;
const HEADING_BASELINE: usize = 54;
const FIRST_ROW_TOP: usize = 64;
/// and this one from the top of a row.
const ROW_BASELINE: usize = 14;

const TEXT_STYLE: &str = r##"font-family="sans-serif" font-size="13" fill="#1f2328""##;
const BATON_COLOUR: &str = "#0969da";
const PEER_COLOUR: &str = "#afb8c1";

struct Panel {
    heading: &'static str,
    figure: fn(&Summary) -> f64,
}

const PANELS: [Panel; 4] = [
    Panel {
        heading: "Hit rate, %",
        figure: |summary| summary.hit_rate * 100.0,
    },
    Panel {
        heading: "Mean TTFT, ms",
        figure: |summary| summary.ttft_mean_ms,
    },
    Panel {
        heading: "p99 TTFT, ms",
        figure: |summary| summary.ttft_p99_ms,
    },
    Panel {
        heading: "Mean inter-token latency, ms",
        figure: |summary| summary.itl_mean_ms,
    },
];

fn top_of(row: usize) -> usize {
    FIRST_ROW_TOP + row * ROW_HEIGHT
}

pub fn draw(summaries: &[Summary], setup: &Setup) -> String {
    let width = LABEL_WIDTH + PANEL_WIDTH * PANELS.len() + RIGHT_MARGIN;
    let height = top_of(summaries.len()) + MARGIN;
    let size = format!(r#"viewBox="0 0 {width} {height}" width="{width}" height="{height}""#);
    let title = format!(
        "{} requests at {}× speed on {} simulated workers of {} tokens. \
         One pooled cache would reuse {:.1}%.",
        summaries[0].requests,
        setup.arrival_speedup,
        setup.workers,
        setup.cache_sizes.device.0,
        summaries[0].pooled_hit_rate * 100.0
    );
    let mut elements = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" {size} {TEXT_STYLE}>"#),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        format!(r#"<text x="{MARGIN}" y="{TITLE_BASELINE}">{title}</text>"#),
    ];
    for (row, Summary { policy, .. }) in summaries.iter().enumerate() {
        let y = top_of(row) + ROW_BASELINE;
        elements.push(format!(r#"<text x="{MARGIN}" y="{y}">{policy}</text>"#));
    }
    for (column, panel) in PANELS.iter().enumerate() {
        let left = LABEL_WIDTH + column * PANEL_WIDTH;
        elements.extend(draw_panel(panel, left, summaries));
    }
    elements.join("\n") + "\n</svg>\n"
}

fn draw_panel(panel: &Panel, left: usize, summaries: &[Summary]) -> Vec<String> {
    let heading = panel.heading;
    let mut elements = vec![format!(
        r#"<text x="{left}" y="{HEADING_BASELINE}" font-weight="bold">{heading}</text>"#
    )];
    let figures = summaries.iter().map(panel.figure);
    let largest = figures.fold(f64::MIN_POSITIVE, f64::max);
    let decimals = if largest < 100.0 { 1 } else { 0 };
    for (row, summary) in summaries.iter().enumerate() {
        let figure = (panel.figure)(summary);
        let length = figure / largest * BAR_WIDTH;
        let colour = match summary.policy {
            Policy::Cost => BATON_COLOUR,
            Policy::Peer(_) => PEER_COLOUR,
        };
        let top = top_of(row);
        let size = format!(r#"width="{length:.1}" height="{BAR_HEIGHT}""#);
        elements.push(format!(
            r#"<rect x="{left}" y="{top}" {size} fill="{colour}"/>"#
        ));
        let x = left as f64 + length + BAR_TO_FIGURE;
        let y = top + ROW_BASELINE;
        elements.push(format!(
            r#"<text x="{x:.1}" y="{y}">{figure:.decimals$}</text>"#
        ));
    }
    elements
}
