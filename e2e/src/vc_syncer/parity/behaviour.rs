//! The format of the files in `behaviours/`.
//!
//! A *target* is `Kind/name`, perhaps with a subresource or a query, or `Kind?query` for a list.
//! `<NAME>` anywhere in a step is a variable: one that a step has saved, in this behaviour or in
//! `setup.yaml`, or one of those in [`super::side`].

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

/// Something that a user does, and what must come of it. All behaviours share a namespace, so
/// each names its objects after itself.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Behaviour {
    pub name: String,
    /// It disturbs the node or the shared pods, so it runs after the others, alone, and on one side at a time.
    #[serde(default)]
    pub last: bool,
    /// [`Step`]s, before their variables are filled in. A side stops at the first that fails.
    pub steps: Vec<Value>,
    /// Steps that are taken even after a failure.
    #[serde(default)]
    pub finally: Vec<Value>,
}

/// An action, and what its result must be. The result of an action that fails is `error: ` and
/// the reason. Unless `expect` or `matches` is given, the action must succeed.
#[derive(Deserialize)]
pub(super) struct Step {
    #[serde(flatten)]
    pub action: Action,
    /// The body of a `create` or a `patch`, the script of an `exec`, or a command's input.
    #[serde(default)]
    pub with: Value,
    /// Makes the result these [fields](super::objects::show) of the reply.
    pub show: Option<String>,
    /// The whole result.
    pub expect: Option<String>,
    /// A regular expression. The text that it matches must be the same on both sides.
    pub matches: Option<String>,
    /// Text that must not be in the result.
    pub lacks: Option<String>,
    /// Keeps the result as a variable, or the part of it that `matches` has matched.
    pub save: Option<String>,
    /// Repeats an action that is otherwise taken once, until its result is right.
    #[serde(default)]
    pub retry: bool,
    /// A pod to annotate before each attempt. The kubelet then refreshes its volumes at once, and
    /// not a minute later.
    pub nudge: Option<String>,
    /// In the tenant, the target must get a Warning Event with this text, in place of this step.
    pub refused: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Action {
    /// Creates the target, with [defaults](super::objects::manifest). It is deleted at the end.
    Create(String),
    /// Sends a strategic merge patch.
    Patch(String),
    Delete(String),
    /// Reads the target, until the result is right.
    Get(String),
    /// Waits for a pod to end, and reads its log.
    Output(String),
    /// Runs a script in a pod through `kubectl exec`, until the result is right. It can call
    /// `fetch HOST[:PORT]` and `resolve NAME`.
    Exec(String),
    Kubectl(String),
    Helm(String),
    /// Runs kubectl as the administrator of the nodes, which is in the super cluster.
    Admin(String),
}

impl Step {
    pub(super) fn parse(step: &Value) -> Result<Self> {
        const OPTIONS: [&str; 9] =
            ["with", "show", "expect", "matches", "lacks", "save", "retry", "nudge", "refused"];
        // Serde cannot reject unknown fields beside a flattened one, and a mistyped `expect`
        // would check nothing.
        let keys = step.as_object().into_iter().flat_map(|fields| fields.keys());
        let actions = keys.filter(|key| !OPTIONS.contains(&key.as_str())).count();
        ensure!(actions == 1, "a step needs one action, and only known options: {step}");
        Self::deserialize(step).with_context(|| format!("cannot read the step {step}"))
    }

    pub(super) fn is_repeated(&self) -> bool {
        self.retry || matches!(self.action, Action::Get(_) | Action::Exec(_))
    }
}

impl Action {
    /// Its target or its command line.
    pub(super) fn subject(&self) -> &str {
        let (Self::Create(text)
        | Self::Patch(text)
        | Self::Delete(text)
        | Self::Get(text)
        | Self::Output(text)
        | Self::Exec(text)
        | Self::Kubectl(text)
        | Self::Helm(text)
        | Self::Admin(text)) = self;
        text
    }
}

/// The behaviours in the files of `folder`: those named in `chosen`, or all if it is empty.
pub(super) fn load(folder: &Path, chosen: &[String]) -> Result<Vec<Behaviour>> {
    let files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut behaviours = Vec::new();
    // In reverse, the workloads start first, and they take longest.
    for file in files.collect::<Result<BTreeSet<_>>>()?.iter().rev() {
        behaviours.extend(read(file)?);
    }
    for name in chosen {
        ensure!(behaviours.iter().any(|one| one.name == *name), "no behaviour is named {name}");
    }
    behaviours.retain(|one| chosen.is_empty() || chosen.contains(&one.name));
    Ok(behaviours)
}

pub(super) fn read(file: &Path) -> Result<Vec<Behaviour>> {
    let parse = || {
        let behaviours: Vec<Behaviour> = serde_saphyr::from_str(&fs::read_to_string(file)?)?;
        for step in behaviours.iter().flat_map(|one| one.steps.iter().chain(&one.finally)) {
            Step::parse(step)?;
        }
        anyhow::Ok(behaviours)
    };
    parse().with_context(|| format!("cannot read {}", file.display()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_behaviour_has_its_own_name_and_expects_something() {
        let behaviours = load(&super::super::folder().join("behaviours"), &[]).unwrap();
        let names = BTreeSet::from_iter(behaviours.iter().map(|one| &one.name));
        assert_eq!(names.len(), behaviours.len());
        assert!(names.len() >= 40);
        for Behaviour { name, steps, .. } in &behaviours {
            let expects = |step: &Value| step.get("expect").or(step.get("matches")).is_some();
            assert!(steps.iter().any(expects), "{name} expects nothing");
        }
    }

    #[test]
    fn a_mistyped_option_is_an_error() {
        assert!(Step::parse(&json!({"get": "Pod/web", "expect": "x"})).is_ok());
        assert!(Step::parse(&json!({"get": "Pod/web", "expects": "x"})).is_err());
    }
}
