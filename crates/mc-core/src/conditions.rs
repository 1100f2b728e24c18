//! Status conditions whose transition time moves only with their status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;

/// A condition in any of its formats: Kubernetes', Knative's or Antrea's.
pub trait Transition: Sized {
    /// Whether `other` has the same type and status.
    fn has_status_of(&self, other: &Self) -> bool;

    /// This condition with the transition time of `old`, or with `now` if there is no `old`.
    #[must_use]
    fn with_time(self, old: Option<&Self>, now: Timestamp) -> Self;

    /// This condition as it replaces the one of its type in `old`. It keeps the old transition time
    /// unless the status has changed.
    #[must_use]
    fn replacing(self, old: &[Self], now: Timestamp) -> Self {
        let unchanged = old.iter().find(|old| self.has_status_of(old));
        self.with_time(unchanged, now)
    }
}

impl Transition for Condition {
    fn has_status_of(&self, other: &Self) -> bool {
        (&self.type_, &self.status) == (&other.type_, &other.status)
    }

    fn with_time(self, old: Option<&Self>, now: Timestamp) -> Self {
        let time = old.map_or(Time(now), |old| old.last_transition_time.clone());
        Self { last_transition_time: time, ..self }
    }
}

/// What a controller has concluded about one condition type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConditionUpdate {
    /// The condition type, such as `Ready`.
    pub condition: &'static str,
    /// `True`, `False` or `Unknown`.
    pub status: &'static str,
    /// A CamelCase reason, or several with commas between.
    pub reason: String,
    /// A sentence for people: the cause and the fix.
    pub message: String,
}

impl ConditionUpdate {
    /// Makes an update from its four parts.
    pub fn new(
        condition: &'static str,
        is_true: bool,
        reason: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        Self { condition, status: status(is_true), reason: reason.into(), message: message.into() }
    }

    /// Makes an update whose status is Unknown.
    pub fn unknown(condition: &'static str, reason: &str, message: impl Into<String>) -> Self {
        Self { status: "Unknown", ..Self::new(condition, false, reason, message) }
    }

    /// Whether its status is True.
    pub fn is_true(&self) -> bool {
        self.status == status(true)
    }
}

/// An object's conditions, as a cache keeps them.
///
/// Two are equal whatever their messages and times. Otherwise an error whose wording varies
/// would enqueue the key that reported it, and defeat its backoff.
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

    /// The condition of type `kind`, if it has the status `is_true`.
    pub fn with_status(&self, kind: &str, is_true: bool) -> Option<&Condition> {
        self.get(kind).filter(|condition| condition.status == status(is_true))
    }

    /// These conditions after `updates`, or `None` if they say the same already. Conditions of
    /// other types belong to other controllers and are kept.
    pub fn merge(
        &self,
        updates: &[ConditionUpdate],
        observed_generation: Option<i64>,
        now: Timestamp,
    ) -> Option<Vec<Condition>> {
        let mut merged = self.0.clone();
        for update in updates {
            let new = Condition {
                type_: update.condition.to_owned(),
                status: update.status.to_owned(),
                reason: update.reason.clone(),
                message: update.message.clone(),
                observed_generation,
                last_transition_time: Time(now),
            }
            .replacing(&self.0, now);
            match merged.iter_mut().find(|old| old.type_ == new.type_) {
                Some(old) => *old = new,
                None => merged.push(new),
            }
        }
        (merged != self.0).then_some(merged)
    }
}

fn status(is_true: bool) -> &'static str {
    if is_true { "True" } else { "False" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(current: &[Condition], second: i64, is_true: bool, text: &str) -> Option<Vec<Condition>> {
        let update = ConditionUpdate::new("Ready", is_true, "Why", text);
        Conditions(current.into()).merge(&[update], None, Timestamp::from_second(second).unwrap())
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
