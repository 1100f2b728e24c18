//! Status conditions whose transition time moves only with their status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;

/// What a controller has concluded about one condition type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConditionUpdate {
    /// The condition type, such as `Ready`.
    pub condition: &'static str,
    /// Whether the condition holds.
    pub holds: bool,
    /// A CamelCase reason, or several with commas between.
    pub reason: String,
    /// A sentence for people: the cause and the fix.
    pub message: String,
}

impl ConditionUpdate {
    /// A verdict from its four parts.
    pub fn new(
        condition: &'static str,
        holds: bool,
        reason: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        Self { condition, holds, reason: reason.into(), message: message.into() }
    }
}

/// An object's conditions, as a cache keeps them.
///
/// Two are equal whatever their messages and times. Otherwise an error whose wording varies
/// would enqueue the run that reported it, and defeat its backoff.
#[derive(Clone, Debug, Default)]
pub struct Conditions(pub Vec<Condition>);

impl PartialEq for Conditions {
    fn eq(&self, other: &Self) -> bool {
        fn gist(condition: &Condition) -> [&str; 3] {
            [&condition.type_, &condition.status, &condition.reason]
        }
        self.0.iter().map(gist).eq(other.0.iter().map(gist))
    }
}

impl Conditions {
    /// The condition of type `kind`.
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.type_ == kind)
    }

    /// The condition of type `kind`, if it has the status `holds`.
    pub fn with_status(&self, kind: &str, holds: bool) -> Option<&Condition> {
        self.get(kind).filter(|condition| condition.status == status(holds))
    }

    /// These with `verdicts` worked in, or `None` if they say the same already. Conditions of
    /// other types belong to other controllers and are kept.
    pub fn merge(
        &self,
        verdicts: &[ConditionUpdate],
        observed_generation: Option<i64>,
        now: Timestamp,
    ) -> Option<Vec<Condition>> {
        let mut merged = self.0.clone();
        for verdict in verdicts {
            let unmoved = self.with_status(verdict.condition, verdict.holds);
            let new = Condition {
                type_: verdict.condition.to_owned(),
                status: status(verdict.holds).to_owned(),
                reason: verdict.reason.clone(),
                message: verdict.message.clone(),
                observed_generation,
                last_transition_time: unmoved
                    .map_or(Time(now), |old| old.last_transition_time.clone()),
            };
            match merged.iter_mut().find(|old| old.type_ == new.type_) {
                Some(old) => *old = new,
                None => merged.push(new),
            }
        }
        (merged != self.0).then_some(merged)
    }
}

fn status(holds: bool) -> &'static str {
    if holds { "True" } else { "False" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(current: &[Condition], second: i64, holds: bool, text: &str) -> Option<Vec<Condition>> {
        let verdict = ConditionUpdate::new("Ready", holds, "Why", text);
        Conditions(current.into()).merge(&[verdict], None, Timestamp::from_second(second).unwrap())
    }

    #[test]
    fn time_moves_only_with_the_status() {
        let first = at(&[], 1, true, "a").unwrap();
        assert_eq!(at(&first, 2, true, "a"), None);

        let reworded = at(&first, 3, true, "b").unwrap();
        assert_eq!(reworded[0].message, "b");
        assert_eq!(reworded[0].last_transition_time.0.as_second(), 1);

        let flipped = at(&reworded, 4, false, "b").unwrap();
        assert_eq!(flipped[0].status, "False");
        assert_eq!(flipped[0].last_transition_time.0.as_second(), 4);
        assert_eq!(Conditions(first.clone()), Conditions(reworded));
        assert_ne!(Conditions(first), Conditions(flipped));
    }

    #[test]
    fn conditions_of_others_are_kept() {
        let mut theirs = at(&[], 1, true, "a").unwrap();
        theirs[0].type_ = "Theirs".into();
        let merged = at(&theirs, 2, false, "b").unwrap();
        assert_eq!((merged.len(), &merged[0]), (2, &theirs[0]));
    }
}
