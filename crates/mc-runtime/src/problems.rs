//! Logs each problem once, however many keys run into it and however often they retry.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::{error, info};

/// The problem that each subject has now.
#[derive(Clone, Default)]
pub(crate) struct Problems(Arc<Mutex<Reported>>);

#[derive(Default)]
struct Reported {
    by_subject: HashMap<String, String>,
    /// How many subjects have each problem.
    counts: HashMap<String, usize>,
}

impl Problems {
    /// Logs `problem` unless some subject has it already.
    pub(crate) fn report(&self, subject: &str, problem: &str) {
        if self.0.lock().set(subject, problem) {
            error!(subject, "{problem}");
        }
    }

    /// Logs the recovery when the last subject with a problem gets over it.
    pub(crate) fn clear(&self, subject: &str) {
        if self.0.lock().remove(subject) {
            info!(subject, "working again");
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().by_subject.is_empty()
    }
}

impl Reported {
    /// Returns whether the problem is new.
    fn set(&mut self, subject: &str, problem: &str) -> bool {
        let new = !self.counts.contains_key(problem);
        self.remove(subject);
        self.by_subject.insert(subject.to_owned(), problem.to_owned());
        *self.counts.entry(problem.to_owned()).or_default() += 1;
        new
    }

    /// Returns whether `subject` was the last to have its problem.
    fn remove(&mut self, subject: &str) -> bool {
        let Some(problem) = self.by_subject.remove(subject) else { return false };
        match self.counts.get_mut(&problem) {
            Some(count) if *count > 1 => {
                *count -= 1;
                false
            }
            _ => self.counts.remove(&problem).is_some(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_problem_is_new_only_while_nobody_has_it() {
        let mut reported = Reported::default();
        assert!(reported.set("a", "down"));
        assert!(!reported.set("a", "down"));
        assert!(!reported.set("b", "down"));
        assert!(reported.set("c", "full"));
        assert!(!reported.remove("a"));
        assert!(reported.remove("b"));
        assert!(reported.set("a", "down"));
    }
}
