//! Draws the first table of docs/performance.md, so that the picture cannot drift from the figures.

use anyhow::{Context, Result, ensure};

use crate::workspace::Workspace;

const PAGE: &str = "docs/performance.md";
pub(crate) const PICTURE: &str = "docs/performance.svg";

/// Each panel's title, and its column in the table.
const PANELS: [(&str, &str); 3] =
    [("Peak memory", "Peak memory"), ("CPU for the load", "CPU"), ("Time for the load", "Load")];

/// The rows that each operator has, with their colours.
const CONTENDERS: [(&str, &str); 2] = [("ours", "#0969da"), ("peer, limits lifted", "#6e7781")];

// In pixels.
const MARGIN: usize = 150;
const PANEL: usize = 230;
const LONGEST_BAR: f64 = 150.0;
const ROW: usize = 47;

/// The cells of a row.
type Row<'a> = Vec<&'a str>;

pub(crate) fn picture(workspace: &Workspace) -> Result<String> {
    let page = workspace.shell.read_file(PAGE)?;
    let is_row = |line: &&str| line.starts_with('|');
    let lines = page.lines().skip_while(|line| !is_row(line)).take_while(is_row);
    let table: Vec<Row<'_>> = lines
        .map(|line| line.split('|').skip(1).map(|cell| cell.trim_matches([' ', '*'])).collect())
        .collect();
    draw(&table).with_context(|| format!("cannot draw the first table of {PAGE}"))
}

fn draw(table: &[Row<'_>]) -> Result<String> {
    let ([heads, _rule], rows) = table.split_first_chunk().context("there is none")?;
    let (operators, rest) = rows.as_chunks::<{ CONTENDERS.len() }>();
    ensure!(rest.is_empty(), "each operator needs a row of its own, and one for its peer");

    let text = |x, y, words: &str| format!(r#"<text x="{x}" y="{y}">{words}</text>"#);
    let bar = |x, y, width: f64, colour| {
        format!(r#"<rect x="{x}" y="{y}" width="{width:.1}" height="12" fill="{colour}"/>"#)
    };
    let (width, legend) = (MARGIN + PANELS.len() * PANEL, 40 + operators.len() * ROW);
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{}" font-family="sans-serif" font-size="12">"#,
            legend + 24
        ),
        "<!-- Made by `cargo xtask generate`. -->".to_owned(),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
    ];
    let columns = (MARGIN..).step_by(PANEL);
    lines.extend(columns.clone().zip(PANELS).map(|(x, (title, _))| text(x, 22, title)));
    for (x, (name, colour)) in columns.clone().zip(CONTENDERS) {
        lines.extend([bar(x, legend, 12.0, colour), text(x + 18, legend + 10, name)]);
    }
    for (top, rows) in (36..).step_by(ROW).zip(operators) {
        lines.push(text(10, top + 18, rows[0][0]));
        for (x, (_, head)) in columns.clone().zip(PANELS) {
            let column = heads.iter().position(|found| *found == head);
            let column = column.with_context(|| format!("it has no column {head:?}"))?;
            let cells = rows.each_ref().map(|row| row.get(column).copied().unwrap_or_default());
            let figures = cells.into_iter().map(figure).collect::<Result<Vec<_>>>()?;
            let largest = figures.iter().copied().fold(0.0, f64::max);
            for (place, y) in (top..).step_by(15).take(cells.len()).enumerate() {
                lines.push(text(x, y + 10, cells[place]));
                let length = LONGEST_BAR * figures[place] / largest;
                lines.push(bar(x + 62, y, length, CONTENDERS[place].1));
            }
        }
    }
    Ok(lines.join("\n") + "\n</svg>\n")
}

/// The number in a cell, without its unit. A column has one unit throughout.
fn figure(cell: &str) -> Result<f64> {
    let number = cell.strip_suffix(" s").or(cell.strip_suffix(" MiB"));
    let number = number.and_then(|number| number.replace(',', "").parse().ok());
    number.with_context(|| format!("{cell:?} is no figure in s or MiB"))
}
