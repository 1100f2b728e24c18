//! Limits on user-supplied YAML. Within them, memory use is proportional to the text's length.

use std::collections::HashMap;

use anyhow::{anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_saphyr::granit_parser::{ErrorKind, Event, Parser};
use serde_saphyr::{Options, UserMessageFormatter};

const DEPTH: usize = 64;

/// The most that anchors and aliases may expand to in total. The parser makes a copy for each.
const ALIASED: Size = Size { values: 100_000, bytes: 4 << 20 };

const NO_ANCHOR: usize = 0;

/// A limit that a text goes beyond.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Excess {
    /// The limit on nesting.
    #[error("it is nested more than {DEPTH} levels deep")]
    Depth,
    /// The limit on what anchors and aliases expand to.
    #[error(
        "its anchors and aliases stand for more than 100,000 values or 4 MiB; write it out plainly"
    )]
    Aliases,
}

#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
}

/// How to parse `text`. Errors then show no lines of it, since those may hold a password.
///
/// # Errors
///
/// If it goes beyond a limit. Any other mistake is left for the parser to report.
pub fn options(text: &str) -> Result<Options, Excess> {
    check(text)?;
    // A list of all of a cluster's objects exceeds the parser's default size limits.
    let budget = serde_saphyr::budget! {
        max_events: usize::MAX,
        max_nodes: usize::MAX,
        max_documents: usize::MAX,
        max_total_scalar_bytes: usize::MAX,
        max_anchors: usize::MAX,
        max_aliases: usize::MAX,
        max_merge_keys: usize::MAX,
        // The ratio check would refuse a hundred uses of one small anchor.
        enforce_alias_anchor_ratio: false,
    };
    Ok(serde_saphyr::options! { with_snippet: false, budget: budget })
}

/// The one document of `text`, if it has any. Document markers around it make no difference.
///
/// # Errors
///
/// If it is malformed, goes beyond a limit, or has a second document.
pub fn document<T: DeserializeOwned>(text: &str) -> anyhow::Result<Option<T>> {
    let all = serde_saphyr::from_multiple_with_options::<Option<T>>(text, options(text)?);
    let all = all.map_err(|error| anyhow!(error.render_with_formatter(&UserMessageFormatter)))?;
    let mut all = all.into_iter().flatten();
    let first = all.next();
    ensure!(all.next().is_none(), "it has a second document; remove the --- before that");
    Ok(first)
}

/// Checks the limits without expanding aliases. The parser's own count restarts in each document.
fn check(text: &str) -> Result<(), Excess> {
    let (mut total, mut aliased) = (Size::default(), Size::default());
    // Each collection that is open, with its anchor and the total before it.
    let (mut open, mut anchors) = (Vec::new(), HashMap::new());
    for event in Parser::new_from_str(text.trim_start_matches('\u{feff}')) {
        let event = match event {
            Ok((event, _)) => event,
            Err(error) if *error.kind() == ErrorKind::RecursionLimitExceeded => {
                return Err(Excess::Depth);
            }
            Err(_) => break,
        };
        let before = total;
        let (anchor, start) = match event {
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                total.values += 1;
                open.push((anchor, before));
                if open.len() > DEPTH { return Err(Excess::Depth) } else { continue }
            }
            Event::SequenceEnd | Event::MappingEnd => open.pop().unwrap_or_default(),
            Event::Scalar(text, _, anchor, _) => {
                total.add(Size { values: 1, bytes: text.len() });
                (anchor, before)
            }
            Event::Alias(anchor) => {
                let size = anchors.get(&anchor).copied().unwrap_or_default();
                total.add(size);
                aliased.add_copy(size)?;
                continue;
            }
            _ => continue,
        };
        let size = Size { values: total.values - start.values, bytes: total.bytes - start.bytes };
        if anchor != NO_ANCHOR {
            anchors.insert(anchor, size);
            aliased.add_copy(size)?;
        }
    }
    Ok(())
}

impl Size {
    fn add(&mut self, more: Self) {
        self.values += more.values;
        self.bytes += more.bytes;
    }

    fn add_copy(&mut self, copy: Self) -> Result<(), Excess> {
        self.add(copy);
        let fits = self.values <= ALIASED.values && self.bytes <= ALIASED.bytes;
        if fits { Ok(()) } else { Err(Excess::Aliases) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn parse(text: &str) -> Result<(), Excess> {
        serde_saphyr::from_multiple_with_options::<Value>(text, options(text)?).unwrap();
        Ok(())
    }

    #[test]
    fn aliases_may_be_used_freely_but_not_to_blow_up() {
        assert_eq!(parse(&format!("a: &a {{b: c}}\nd: [{}]", "*a, ".repeat(5000))), Ok(()));
        let long = format!("---\na: &a {}\nb: [{}]\n", "x".repeat(1000), "*a, ".repeat(1000));
        let many = format!("---\na: &a [{}]\nb: [{}]\n", "[], ".repeat(100), "*a, ".repeat(100));
        assert_eq!([parse(&long), parse(&many)], [Ok(()), Ok(())]);
        for bomb in mc_fuzz::alias_bombs().into_iter().chain([long.repeat(50), many.repeat(50)]) {
            assert_eq!(parse(&bomb), Err(Excess::Aliases));
        }
    }

    #[test]
    fn the_stated_limit_is_the_only_one_and_counts_anchors() {
        assert_eq!(parse(&format!("- &a {{b: c}}\n{}", "- <<: *a\n".repeat(11_000))), Ok(()));
        assert_eq!(parse(&format!("[&a b, {}]", "*a, ".repeat(60_000))), Ok(()));
        let nested = format!("{}{}{}", "&a [".repeat(30), "b, ".repeat(10_000), "]".repeat(30));
        assert_eq!(parse(&nested), Err(Excess::Aliases));
    }

    #[test]
    fn nesting_is_limited_in_either_style() {
        let flow = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert_eq!(parse(&flow(DEPTH)), Ok(()));
        for text in [flow(DEPTH + 1), flow(100_000), "- ".repeat(100_000)] {
            assert_eq!(parse(&text), Err(Excess::Depth));
        }
    }

    #[test]
    fn markers_around_a_document_change_nothing_and_a_second_is_named() {
        let read = |text| document::<HashMap<String, u8>>(text).map_err(|error| error.to_string());
        for text in [
            "a: 1",
            "---\na: 1\n---\n",
            "# Ours\n---\n---\na: 1\n...\n",
            "\u{feff}--- \r\na: 1\r\n---\r\n# End",
        ] {
            assert_eq!(read(text), Ok(Some([("a".to_owned(), 1)].into())), "{text:?}");
        }
        assert_eq!(read("---\n"), Ok(None));
        assert!(read("a: 1\n---\nb: 2").unwrap_err().contains("second document"));
        let repeated = read("a: 1\na: 2").unwrap_err();
        assert!(repeated.contains("duplicate") && !repeated.contains("Options"), "{repeated}");
    }
}
