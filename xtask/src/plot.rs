//! Draws the benchmarks' saved results as the picture in docs/performance.md.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::workspace::Workspace;

const PICTURE: &str = "docs/performance.svg";

/// A panel's title, its unit, and how to read its figure from one contender's outcome.
type Panel = (&'static str, &'static str, fn(&Value) -> Option<f64>);

const PANELS: [Panel; 3] = [
    ("Peak memory", "MiB", peak_memory),
    ("CPU for the load", "s", |outcome| outcome["load"]["cpu_seconds"].as_f64()),
    ("Time for the load", "s", |outcome| outcome["load"]["seconds"].as_f64()),
];

/// Each one's name in a report, and its colour.
const CONTENDERS: [(&str, &str); 3] =
    [("ours", "#0969da"), ("peer, limits lifted", "#6e7781"), ("peer as shipped", "#c0c7cf")];

// In pixels.
const MARGIN: usize = 150;
const PANEL: usize = 230;
const LONGEST_BAR: f64 = 150.0;
const ROW: usize = 62;

/// Takes each operator whose last run at scale 1 was beside its peer.
pub(crate) fn write(workspace: &Workspace) -> Result<()> {
    let mut reports = Vec::new();
    for path in workspace.shell.read_dir(workspace.target().join("bench")).unwrap_or_default() {
        let report: Value = serde_json::from_str(&workspace.shell.read_file(&path)?)
            .with_context(|| format!("{} is no benchmark's report", path.display()))?;
        let has = |(name, _): &(&str, &str)| report["outcomes"][name].is_object();
        if report["version"] == 1 && report["scale"] == 1.0 && CONTENDERS.iter().all(has) {
            reports.push(report);
        }
    }
    ensure!(!reports.is_empty(), "there is nothing to draw; run `cargo xtask bench` with --peer");
    workspace.shell.write_file(PICTURE, draw(&reports).context("a report lacks a figure")?)?;
    println!("Drew {} operators in {PICTURE}", reports.len());
    Ok(())
}

fn draw(reports: &[Value]) -> Option<String> {
    let text = |x, y, words: &str| format!(r#"<text x="{x}" y="{y}">{words}</text>"#);
    let bar = |x, y, width: f64, colour| {
        format!(r#"<rect x="{x}" y="{y}" width="{width:.1}" height="12" fill="{colour}"/>"#)
    };
    let (width, legend) = (MARGIN + PANELS.len() * PANEL, 40 + reports.len() * ROW);
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{}" font-family="sans-serif" font-size="12">"#,
            legend + 24
        ),
        "<!-- Made by `cargo xtask plot`. -->".to_owned(),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
    ];
    let columns = (MARGIN..).step_by(PANEL);
    for (x, ((title, ..), (name, colour))) in columns.clone().zip(PANELS.iter().zip(CONTENDERS)) {
        lines.extend([
            text(x, 22, title),
            bar(x, legend, 12.0, colour),
            text(x + 18, legend + 10, name),
        ]);
    }
    for (top, report) in (36..).step_by(ROW).zip(reports) {
        lines.push(text(10, top + 25, report["operator"].as_str()?));
        for (x, (_, unit, read)) in columns.clone().zip(PANELS) {
            let figures = CONTENDERS.iter().map(|(name, _)| read(&report["outcomes"][name]));
            let figures = figures.collect::<Option<Vec<_>>>()?;
            let largest = figures.iter().copied().reduce(f64::max)?;
            for (y, (figure, (_, colour))) in
                (top..).step_by(15).zip(figures.iter().zip(CONTENDERS))
            {
                let decimals = [100.0, 10.0, 1.0].iter().filter(|&bound| figure < bound).count();
                lines.push(text(x, y + 10, &format!("{figure:.decimals$} {unit}")));
                lines.push(bar(x + 62, y, LONGEST_BAR * figure / largest, colour));
            }
        }
    }
    Some(lines.join("\n") + "\n</svg>\n")
}

/// Of all its controllers together, in the phase where that is highest.
fn peak_memory(outcome: &Value) -> Option<f64> {
    let of = |phase: &str| -> Option<f64> {
        outcome[phase]["peak_memory"].as_object()?.values().map(Value::as_f64).sum()
    };
    Some(of("load")?.max(of("restart")?).max(of("relist")?))
}
