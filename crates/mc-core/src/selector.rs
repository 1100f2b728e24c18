//! Label selectors, as kubectl takes them.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::names::{is_label_value, is_qualified_name};

/// Terms such as `a=b`, `a!=b`, `a in (b,c)`, `a notin (b)`, `a` and `!a`, with commas between.
/// An empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<Term>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Term {
    key: String,
    /// `None` for any value.
    values: Option<Vec<String>>,
    is_negated: bool,
}

impl Selector {
    /// Whether every term holds of `labels`.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|Term { key, values, is_negated }| {
            labels
                .get(key)
                .is_some_and(|value| values.as_ref().is_none_or(|values| values.contains(value)))
                != *is_negated
        })
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_in_list = false;
        let terms = text.split(|c| {
            is_in_list = (is_in_list || c == '(') && c != ')';
            c == ',' && !is_in_list
        });
        let read = |text: &str| {
            term(text.trim()).ok_or(format!(
                "expected a term such as a=b, a!=b, a in (b,c), a or !a, not {text:?}"
            ))
        };
        terms.filter(|_| !text.trim().is_empty()).map(read).collect::<Result<_, _>>().map(Self)
    }
}

fn term(text: &str) -> Option<Term> {
    let operators = [("!=", true), ("==", false), ("=", false), (" notin", true), (" in", false)];
    let (key, values, is_negated) = match operators
        .into_iter()
        .find_map(|(operator, not)| Some((text.split_once(operator)?, operator, not)))
    {
        Some(((key, list), " in" | " notin", not)) => {
            (key, Some(list.trim().strip_prefix('(')?.strip_suffix(')')?), not)
        }
        Some(((key, value), _, not)) => (key, Some(value), not),
        None => text.strip_prefix('!').map_or((text, None, false), |key| (key, None, true)),
    };
    let values =
        values.map(|values| Vec::from_iter(values.split(',').map(|value| value.trim().to_owned())));
    let is_legal = is_qualified_name(key.trim())
        && values.iter().flatten().all(|value| value.is_empty() || is_label_value(value));
    is_legal.then(|| Term { key: key.trim().to_owned(), values, is_negated })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_mean_what_they_do_to_kubectl() {
        let labels = [("via".to_owned(), "antrea".to_owned())].into();
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        assert!(
            [
                "",
                "via",
                "via = antrea",
                "via in (aws, antrea),!other",
                "other!=a",
                "via notin (aws)"
            ]
            .into_iter()
            .all(matches)
        );
        assert!(
            !["!via", "via!=antrea", "via==aws", "via,other", "other in (a)"]
                .into_iter()
                .any(matches)
        );
        assert!(
            ["a b", "a=b,", "a in b", "=b", "a=b=c"]
                .iter()
                .all(|text| text.parse::<Selector>().is_err())
        );
    }

    #[test]
    fn fuzz_a_selector() {
        mc_fuzz::text(&["a.test/via in (aws, antrea),!other", "a=b, c!=d,e notin (f)"], |text| {
            let Ok(Selector(terms)) = text.parse() else { return false };
            assert!(terms.iter().all(|term| is_qualified_name(&term.key)), "{terms:?}");
            true
        });
    }
}
