//! Label selectors, as kubectl takes them.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use kube::core::{Expression, SelectorExt};

use crate::names::{is_label_value, is_qualified_name};

/// Terms such as `a=b`, `a!=b`, `a in (b,c)`, `a notin (b)`, `a` and `!a`, with commas between.
/// An empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(kube::core::Selector);

impl Selector {
    /// Whether every term holds of `labels`.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.matches(labels)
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

fn term(text: &str) -> Option<Expression> {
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
    let values = values
        .map(|values| BTreeSet::from_iter(values.split(',').map(|value| value.trim().to_owned())));
    let is_legal = is_qualified_name(key.trim())
        && values.iter().flatten().all(|value| value.is_empty() || is_label_value(value));
    let key = key.trim().to_owned();
    is_legal.then_some(match (values, is_negated) {
        (Some(values), false) => Expression::In(key, values),
        (Some(values), true) => Expression::NotIn(key, values),
        (None, false) => Expression::Exists(key),
        (None, true) => Expression::DoesNotExist(key),
    })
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
            for term in terms {
                let (Expression::In(key, _)
                | Expression::NotIn(key, _)
                | Expression::Equal(key, _)
                | Expression::NotEqual(key, _)
                | Expression::Exists(key)
                | Expression::DoesNotExist(key)) = &term;
                assert!(is_qualified_name(key), "{term:?}");
            }
            true
        });
    }
}
