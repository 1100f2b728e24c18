//! Notices that someone keeps undoing a write, so that the two do not take turns for ever.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::time::{Duration, Instant};

use crate::plan::Write;

/// So many repeats of one write are made at once: a person may undo it by mistake.
const FREE_REPEATS: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// A write that has stood this long has won. kubean-operator's rounds take 30 s.
const MEMORY: Duration = Duration::from_secs(600);

/// The last write of each sort to each object.
#[derive(Default)]
pub(crate) struct Contests(HashMap<(String, Discriminant<Write>), Contest>);

struct Contest {
    write: Write,
    repeats: u32,
    at: Instant,
}

impl Contests {
    /// How long `write` to `object` has to wait, if it does.
    pub(crate) fn wait(&mut self, object: &str, write: &Write, now: Instant) -> Option<Duration> {
        self.0.retain(|_, contest| now < contest.resumes() + MEMORY);
        let contest = self
            .0
            .get(&(object.to_owned(), discriminant(write)))
            .filter(|contest| contest.write == *write)?;
        contest.resumes().checked_duration_since(now).filter(|wait| !wait.is_zero())
    }

    /// Forgets the writes to all other objects.
    pub(crate) fn keep_only(&mut self, exists: impl Fn(&str) -> bool) {
        self.0.retain(|(object, _), _| exists(object));
    }

    pub(crate) fn record(&mut self, object: &str, write: Write, now: Instant) {
        let key = (object.to_owned(), discriminant(&write));
        let repeats =
            self.0.get(&key).filter(|last| last.write == write).map_or(0, |last| last.repeats + 1);
        self.0.insert(key, Contest { write, repeats, at: now });
    }
}

impl Contest {
    fn resumes(&self) -> Instant {
        let pause =
            self.repeats.checked_sub(FREE_REPEATS).map(|over| FIRST_PAUSE * 2u32.pow(over.min(10)));
        self.at + pause.unwrap_or_default().min(LONGEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_that_is_gone_is_forgotten() {
        let (mut contests, now) = (Contests::default(), Instant::now());
        for object in ["kept", "gone"].repeat(3) {
            contests.record(object, Write::Delete, now);
        }
        contests.keep_only(|object| object == "kept");
        let waits = ["kept", "gone"].map(|object| contests.wait(object, &Write::Delete, now));
        assert_eq!(waits, [Some(FIRST_PAUSE), None]);
    }

    #[test]
    fn only_the_same_write_again_and_again_has_to_wait() {
        let (mut contests, mut now) = (Contests::default(), Instant::now());
        let [ours, other] = [1, 2].map(|value| Write::Patch(value.into()));
        let mut minutes = Vec::new();
        for _ in 0..11 {
            let wait = contests.wait("a", &ours, now).unwrap_or_default();
            minutes.push(wait.as_secs() / 60);
            now += wait;
            contests.record("a", ours.clone(), now);
        }
        assert_eq!(minutes, [0, 0, 0, 1, 2, 4, 8, 16, 32, 60, 60]);
        assert_eq!([contests.wait("a", &other, now), contests.wait("b", &ours, now)], [None, None]);

        now += LONGEST_PAUSE + MEMORY;
        assert_eq!(contests.wait("a", &ours, now), None);
        contests.record("a", ours.clone(), now);
        assert_eq!(contests.wait("a", &ours, now), None, "it starts over");
    }
}
