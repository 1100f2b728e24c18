//! What a benchmark finds. This is also the layout of its JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Scorecard;

#[derive(Serialize)]
pub(super) struct Report {
    /// The version of this JSON layout.
    version: u32,
    pub operator: &'static str,
    scale: f64,
    pub load: String,
    pub outcomes: BTreeMap<&'static str, Outcome>,
    pub targets: Scorecard,
}

impl Report {
    pub(super) fn new(
        operator: &'static str,
        scale: f64,
        load: String,
        outcomes: Vec<(&'static str, Outcome)>,
        targets: Scorecard,
    ) -> Self {
        Self {
            version: 2,
            operator,
            scale,
            load,
            outcomes: outcomes.into_iter().collect(),
            targets,
        }
    }
}

/// All measurements of one implementation.
#[derive(Serialize)]
pub(crate) struct Outcome {
    /// Measured only for our operator.
    pub floor: Option<Floor>,
    pub load: Phase,
    pub restart: Phase,
    pub relist: Phase,
}

impl Outcome {
    pub(crate) fn phases(&self) -> [(&'static str, &Phase); 3] {
        [("the load", &self.load), ("a restart", &self.restart), ("a relist", &self.relist)]
    }

    /// The highest peak memory of any phase, in MiB.
    pub(crate) fn peak_memory(&self) -> f64 {
        self.phases().iter().map(|(_, phase)| phase.memory()).fold(0.0, f64::max)
    }

    /// A percentile of the change latencies of all phases, in milliseconds.
    pub(crate) fn latency(&self, percent: usize) -> f64 {
        percentile(&self.phases().map(|(_, phase)| &phase.changes.times[..]).concat(), percent)
    }

    /// The load's time, as a multiple of the floor.
    pub(crate) fn over_floor(&self) -> f64 {
        self.floor.map_or(f64::NAN, |floor| self.load.seconds / floor.seconds)
    }
}

/// The API servers' own time for the writes of the load.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Floor {
    pub seconds: f64,
    pub writes: usize,
    /// The CPU time that the benchmark spent sending the writes, on the same cores.
    pub cpu_seconds: f64,
}

/// The measurements of one phase. Memory is resident memory, in MiB.
#[derive(Default, Serialize)]
pub(crate) struct Phase {
    pub seconds: f64,
    pub cpu_seconds: f64,
    /// The peak memory of each controller.
    pub peak_memory: BTreeMap<&'static str, f64>,
    /// The controllers' total peak memory after the warm-up.
    #[serde(skip)]
    pub starting_memory: f64,
    pub writes: Writes,
    /// The number of list requests. Each page counts as one.
    pub lists: u64,
    /// The changes that were timed after the phase.
    pub changes: Changes,
}

impl Phase {
    /// The controllers' peaks together.
    pub(crate) fn memory(&self) -> f64 {
        self.peak_memory.values().sum()
    }
}

#[derive(Default, Serialize)]
pub(crate) struct Changes {
    pub count: usize,
    /// How many changes a peer did not propagate. Their times are infinite, and `null` in JSON.
    pub given_up: usize,
    pub median_ms: f64,
    pub p99_ms: f64,
    pub cpu_ms_each: f64,
    /// Writes per change, including those for features that upstream lacks.
    pub writes_each: f64,
    pub added_writes_each: f64,
    #[serde(skip)]
    pub times: Vec<f64>,
}

impl Changes {
    pub(super) fn new(times: Vec<f64>, spent: &Phase) -> Self {
        let each = |all: f64| all / times.len() as f64;
        Self {
            count: times.len(),
            given_up: times.iter().filter(|time| time.is_infinite()).count(),
            median_ms: percentile(&times, 50),
            p99_ms: percentile(&times, 99),
            cpu_ms_each: each(spent.cpu_seconds * 1000.0),
            writes_each: each(spent.writes.total() as f64),
            added_writes_each: each(spent.writes.added() as f64),
            times,
        }
    }
}

/// Requests to change something, failed ones included, by verb and resource.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Writes {
    /// Writes for features that upstream has too.
    pub shared: BTreeMap<String, u64>,
    /// Writes for features that only we have.
    pub added: BTreeMap<String, u64>,
}

impl Writes {
    pub(super) fn add(&mut self, what: String, is_added: bool, count: u64) {
        *(if is_added { &mut self.added } else { &mut self.shared }).entry(what).or_default() +=
            count;
    }

    pub(crate) fn shared(&self) -> u64 {
        self.shared.values().sum()
    }

    pub(crate) fn added(&self) -> u64 {
        self.added.values().sum()
    }

    pub(crate) fn total(&self) -> u64 {
        self.shared() + self.added()
    }

    pub(super) fn since(mut self, earlier: &Self) -> Self {
        for (now, then) in [(&mut self.shared, &earlier.shared), (&mut self.added, &earlier.added)]
        {
            now.retain(|what, count| {
                *count -= then.get(what).unwrap_or(&0);
                *count > 0
            });
        }
        self
    }
}

/// The nearest-rank percentile. An empty `values` gives NaN, which meets no target.
pub(crate) fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_one_of_the_values_and_never_flatters() {
        let hundred = Vec::from_iter((1..=100).rev().map(f64::from));
        assert_eq!([50, 99, 100].map(|percent| percentile(&hundred, percent)), [50.0, 99.0, 100.0]);
        assert_eq!([50, 99].map(|percent| percentile(&[9.0, 1.0, 5.0], percent)), [5.0, 9.0]);
        assert!(percentile(&[], 50).is_nan());
    }
}
