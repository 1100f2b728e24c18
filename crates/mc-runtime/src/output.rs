//! What commands print on standard output.

use std::io::{Write, stdin, stdout};

use clap::ValueEnum;
use serde::Serialize;

/// How `status` prints.
#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// For people.
    Table,
    /// For programs.
    Json,
}

impl Format {
    /// Prints `report` as JSON, or as `text` lays it out.
    ///
    /// # Errors
    ///
    /// If it cannot be JSON.
    pub fn print<R: Serialize>(
        self,
        report: R,
        text: impl FnOnce(R) -> String,
    ) -> anyhow::Result<()> {
        print(&match self {
            Self::Json => serde_json::to_string_pretty(&report)? + "\n",
            Self::Table => text(report),
        });
        Ok(())
    }
}

/// Prints `text`, with control characters escaped. Unlike `print!` it does not panic when the
/// reader has closed the pipe, as `head` does.
pub fn print(text: &str) {
    let (mut out, lines) = (stdout().lock(), Vec::from_iter(text.split('\n').map(one_line)));
    let _ = out.write_all(lines.join("\n").as_bytes()).and_then(|()| out.flush());
}

/// `text` with line breaks and other control characters, except tabs, escaped as `\uXXXX`. JSON and
/// YAML stay valid: they have such characters only in double quotes, where the escape is legal.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() && letter != '\t' {
            line += &format!("\\u{:04x}", u32::from(letter));
        } else {
            line.push(letter);
        }
    }
    line
}

/// Prints `question`, and returns whether the next line of standard input is `answer`.
///
/// # Errors
///
/// If that cannot be read.
pub async fn confirm(question: &str, answer: &str) -> anyhow::Result<bool> {
    print(question);
    let line = tokio::task::spawn_blocking(|| stdin().lines().next()).await?.transpose()?;
    print("\n");
    Ok(line.is_some_and(|line| line.trim() == answer))
}

/// Lays `rows` out in columns, as kubectl does.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| one_line(&cell)));
    let rows: Vec<_> = std::iter::once(headings.map(str::to_owned)).chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0) + 3);
    let line = |row: &[String; N]| {
        // `format!` panics at a width over 65,535.
        let pad = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width - cell.chars().count())
        };
        let cells = row.iter().zip(widths).map(pad);
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn columns_line_up() {
        let rows = [["frontend".to_owned(), "ok".to_owned()], ["db".to_owned(), String::new()]];
        assert_eq!(table(["NAME", "WHY"], rows), "NAME       WHY\nfrontend   ok\ndb\n");
    }

    #[test]
    fn a_cell_of_any_length_stays_in_its_line_and_steers_no_terminal() {
        let rows = [["a\nb\u{1b}[2J".to_owned()], ["x".repeat(70_000)]];
        let table = table(["NAME"], rows);
        assert_eq!(Vec::from_iter(table.lines().take(2)), ["NAME", r"a\u000ab\u001b[2J"]);
    }

    #[test]
    fn json_and_yaml_mean_the_same_once_they_are_safe() {
        for control in ('\0'..='\u{9f}').filter(|letter| letter.is_control()) {
            let value = json!({"a": format!("b{control}c"), "d": format!("e\nf{control}g\n")});
            let safe = |text: &str| Vec::from_iter(text.split('\n').map(one_line)).join("\n");
            let (json, yaml) =
                (safe(&format!("{value:#}")), safe(&serde_saphyr::to_string(&value).unwrap()));
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), value);
            assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), value, "{yaml}");
        }
    }
}
