//! Whether a step's result is right, and whether the two sides agree.

use anyhow::{Context, Result, ensure};
use regex::Regex;

use super::behaviour::Step;
use super::objects::NONE;

/// What one side has shown of a behaviour.
#[derive(Default)]
pub(super) struct Observation {
    /// For each step that passed, the text to compare with the other side's.
    pub compared: Vec<Option<String>>,
    /// Why the next step failed.
    pub failure: Option<String>,
}

/// Fails unless `result` is what `step` expects. Returns the text that its `matches` has matched.
pub(super) fn check(step: &Step, result: &Result<String>) -> Result<Option<String>> {
    let text = text_of(result);
    if let Some(expected) = step.expect.as_deref().map(str::trim_end) {
        ensure!(text == expected, "expected {expected:?}, found {text:?}");
    } else if step.matches.is_none() {
        ensure!(result.is_ok(), "{text}");
    }
    if let Some(unwanted) = &step.lacks {
        ensure!(!text.contains(unwanted), "expected no {unwanted:?}, found {text:?}");
    }
    if step.save.is_some() {
        ensure!(!text.is_empty() && !text.contains(NONE), "expected a value, found {text:?}");
    }
    let Some(pattern) = &step.matches else { return Ok(None) };
    let found = Regex::new(pattern)?.find(&text);
    let found = found.with_context(|| format!("expected a match of {pattern}, found {text:?}"))?;
    Ok(Some(found.as_str().to_owned()))
}

pub(super) fn text_of(result: &Result<String>) -> String {
    let text = result.as_ref().map_or_else(|error| format!("error: {error:#}"), String::clone);
    text.trim_end().to_owned()
}

/// Why a behaviour has failed, if it has. Failing on both sides alike is still failing.
pub(super) fn difference(direct: &Observation, tenant: &Observation) -> Option<String> {
    let both = |direct: &str, tenant: &str| format!("\n  direct: {direct}\n  tenant: {tenant}");
    if direct.failure.is_some() || tenant.failure.is_some() {
        let [direct, tenant] = [direct, tenant].map(|side| side.failure.as_deref().unwrap_or("ok"));
        return Some(format!("not as expected{}", both(direct, tenant)));
    }
    direct.compared.iter().zip(&tenant.compared).zip(1..).find_map(|(pair, number)| match pair {
        (Some(direct), Some(tenant)) if direct != tenant => {
            Some(format!("the sides differ at step {number}{}", both(direct, tenant)))
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_result_must_be_what_the_step_expects() {
        let passes = |mut step: Value, result| {
            step["get"] = "Pod/web".into();
            check(&Step::parse(&step).unwrap(), &result).is_ok()
        };
        assert!(passes(json!({"expect": "a"}), Ok("a\n".into())));
        assert!(!passes(json!({"expect": "a"}), Ok("ab".into())));
        assert!(passes(json!({"matches": "^error: 404"}), Err(anyhow!("404 not found"))));
        assert!(!passes(json!({"matches": "^error: 404"}), Ok("a".into())));
        assert!(!passes(json!({"lacks": "a"}), Ok("cab".into())));
        assert!(!passes(json!({"save": "IP"}), Ok(NONE.into())));
        assert!(!passes(json!({}), Err(anyhow!("404 not found"))));
    }

    #[test]
    fn the_sides_must_agree_and_neither_may_fail() {
        let saw = |text: &str| Observation { compared: vec![Some(text.into())], failure: None };
        let failed = Observation { compared: Vec::new(), failure: Some("no pod".into()) };
        assert_eq!(difference(&saw("a"), &saw("a")), None);
        assert!(difference(&saw("a"), &saw("b")).is_some());
        assert!(difference(&saw("a"), &failed).is_some());
        assert!(difference(&failed, &failed).is_some());
    }
}
