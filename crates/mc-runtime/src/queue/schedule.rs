//! Decides which key is reconciled next. Time is an argument, and nothing here waits.

use std::collections::{BTreeMap, HashMap, VecDeque};

use tokio::time::Instant;

use super::Key;

pub(super) struct Schedule<K> {
    pub group_limit: usize,
    pub due: usize,
    pub running: usize,
    /// Only keys that are due, running or waiting on a timer have an entry.
    keys: HashMap<K, Entry>,
    groups: HashMap<String, Group<K>>,
    /// The groups that have a key due, next in turn first.
    turns: VecDeque<String>,
    timers: BTreeMap<Timer, K>,
    timers_set: u64,
}

/// A deadline, and a serial number that keeps timers for the same instant apart.
type Timer = (Instant, u64);

struct Entry {
    phase: Phase,
    failures: u32,
}

enum Phase {
    Sleeping(Timer),
    Due,
    Running { enqueued: Option<Place> },
}

/// Where a key joins those of its group that are due.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Last,
    First,
}

struct Group<K> {
    due: VecDeque<(K, Instant)>,
    running: usize,
}

/// A key whose turn has come.
pub(super) struct Turn<K> {
    pub key: K,
    pub due_since: Instant,
    /// How many of its reconciles in a row have failed.
    pub failures: u32,
}

impl<K: Key> Schedule<K> {
    pub(super) fn new() -> Self {
        Self {
            group_limit: usize::MAX,
            due: 0,
            running: 0,
            keys: HashMap::new(),
            groups: HashMap::new(),
            turns: VecDeque::new(),
            timers: BTreeMap::new(),
            timers_set: 0,
        }
    }

    pub(super) fn enqueue(&mut self, key: K, place: Place, now: Instant) {
        let failures = match self.keys.get_mut(&key) {
            None => 0,
            Some(Entry { phase: Phase::Due, .. }) => return,
            Some(Entry { phase: Phase::Running { enqueued }, .. }) => {
                *enqueued = Some(place).max(*enqueued);
                return;
            }
            Some(Entry { phase: Phase::Sleeping(timer), failures }) => {
                self.timers.remove(timer);
                *failures
            }
        };
        self.make_due(key, failures, place, now);
    }

    /// Makes `key` due at `at`, unless it will be sooner.
    pub(super) fn enqueue_at(&mut self, key: K, at: Instant) {
        let failures = match self.keys.get(&key) {
            None => 0,
            Some(Entry { phase: Phase::Sleeping(timer), failures }) if at < timer.0 => {
                self.timers.remove(timer);
                *failures
            }
            Some(Entry { phase: Phase::Running { .. }, .. }) => {
                return self.enqueue(key, Place::Last, at);
            }
            Some(_) => return,
        };
        self.sleep(key, failures, at);
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|(&(at, _), _)| at)
    }

    pub(super) fn fire_timers(&mut self, now: Instant) {
        while self.next_timer().is_some_and(|at| at <= now)
            && let Some((_, key)) = self.timers.pop_first()
        {
            self.enqueue(key, Place::Last, now);
        }
    }

    /// Starts the first key of the next group that may run one.
    pub(super) fn start(&mut self) -> Option<Turn<K>> {
        let has_room = |name| self.groups.get(name).is_some_and(|g| g.running < self.group_limit);
        let name = self.turns.remove(self.turns.iter().position(has_room)?)?;
        let group = self.groups.get_mut(&name)?;
        let (key, due_since) = group.due.pop_front()?;
        group.running += 1;
        if !group.due.is_empty() {
            self.turns.push_back(name);
        }
        self.due -= 1;
        self.running += 1;
        let entry = self.keys.get_mut(&key)?;
        entry.phase = Phase::Running { enqueued: None };
        Some(Turn { key, due_since, failures: entry.failures })
    }

    /// Ends a reconcile. The key is requeued for `again`, or at once if it was enqueued meanwhile.
    pub(super) fn finish(&mut self, key: K, failures: u32, again: Option<Instant>, now: Instant) {
        self.running -= 1;
        if let Some(group) = self.groups.get_mut(key.group()) {
            group.running -= 1;
            if group.running == 0 && group.due.is_empty() {
                self.groups.remove(key.group());
            }
        }
        let phase = self.keys.remove(&key).map(|entry| entry.phase);
        if let Some(Phase::Running { enqueued: Some(place) }) = phase {
            self.make_due(key, failures, place, now);
        } else if again.is_some_and(|at| at <= now) {
            self.make_due(key, failures, Place::Last, now);
        } else if let Some(at) = again {
            self.sleep(key, failures, at);
        }
    }

    fn sleep(&mut self, key: K, failures: u32, until: Instant) {
        self.timers_set += 1;
        let timer = (until, self.timers_set);
        self.timers.insert(timer, key.clone());
        self.keys.insert(key, Entry { phase: Phase::Sleeping(timer), failures });
    }

    fn make_due(&mut self, key: K, failures: u32, place: Place, now: Instant) {
        let name = key.group().to_owned();
        let empty = || Group { due: VecDeque::new(), running: 0 };
        let group = self.groups.entry(name.clone()).or_insert_with(empty);
        if group.due.is_empty() {
            self.turns.push_back(name);
        }
        match place {
            Place::Last => group.due.push_back((key.clone(), now)),
            Place::First => group.due.push_front((key.clone(), now)),
        }
        self.due += 1;
        self.keys.insert(key, Entry { phase: Phase::Due, failures });
    }
}
