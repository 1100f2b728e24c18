//! Figures compared with their targets.

use std::fmt;

use serde::Serialize;

use super::Outcome;
use super::table::number;

#[derive(Default, Serialize)]
#[serde(transparent)]
pub(crate) struct Scorecard(Vec<Score>);

#[derive(Serialize)]
struct Score {
    what: String,
    figure: f64,
    unit: &'static str,
    target: Option<String>,
    is_met: bool,
}

/// The most that an operator may take, as a ratio to its peer.
#[derive(Clone, Copy)]
pub(crate) struct Ratios {
    pub memory: f64,
    pub cpu: f64,
    /// The time for the load.
    pub load: f64,
}

impl Ratios {
    pub(crate) const USUAL: Self = Self { memory: 1.0 / 4.0, cpu: 1.0 / 6.0, load: 1.0 };

    /// For an operator whose peer's memory is mostly its caches.
    pub(crate) const LEAN: Self = Self { memory: 1.0 / 8.0, ..Self::USUAL };
}

impl Scorecard {
    /// A figure that should be under `target`.
    pub(crate) fn under(&mut self, what: &str, figure: f64, unit: &'static str, target: f64) {
        self.push(what, figure, unit, Some(format!("under {}", number(target))), figure < target);
    }

    /// A figure that must not exceed `target`.
    pub(crate) fn at_most(&mut self, what: &str, figure: f64, unit: &'static str, target: f64) {
        self.push(
            what,
            figure,
            unit,
            Some(format!("at most {}", number(target))),
            figure <= target,
        );
    }

    /// A figure without a target.
    pub(crate) fn note(&mut self, what: &str, figure: f64, unit: &'static str) {
        self.push(what, figure, unit, None, true);
    }

    /// Something that could not be measured.
    pub(super) fn fail(&mut self, why: &str) {
        self.push(why, f64::NAN, "", None, false);
    }

    /// Checks the targets relative to the peer.
    pub(super) fn compare(&mut self, ours: &Outcome, peer: &Outcome, most: Ratios) {
        let mut check = |what: &str, ratio, most| {
            self.at_most(&format!("{what}, over the peer's"), ratio, "×", most);
        };
        let ratio = |figure: fn(&Outcome) -> f64| figure(ours) / figure(peer);
        check("peak memory", ratio(Outcome::peak_memory), most.memory);
        check("CPU for the load", ratio(|outcome| outcome.load.cpu_seconds), most.cpu);
        check("writes for the load", ratio(|outcome| outcome.load.writes.shared() as f64), 1.0);
        let phases = ours.phases().into_iter().zip(peer.phases());
        for (((name, ours), (_, theirs)), most) in phases.zip([most.load, 1.0, 1.0]) {
            check(&format!("time for {name}"), ours.seconds / theirs.seconds, most);
        }
        for (name, rank) in [("a change, median", 50), ("a change, p99", 99)] {
            check(name, ours.latency(rank) / peer.latency(rank), 1.0);
        }
    }

    /// Whether every target was met.
    pub(crate) fn is_clean(&self) -> bool {
        self.0.iter().all(|score| score.is_met)
    }

    fn push(
        &mut self,
        what: &str,
        figure: f64,
        unit: &'static str,
        target: Option<String>,
        is_met: bool,
    ) {
        self.0.push(Score { what: what.to_owned(), figure, unit, target, is_met });
    }
}

impl fmt::Display for Scorecard {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for Score { what, figure, unit, target, is_met } in &self.0 {
            let verdict = if *is_met { "met" } else { "MISSED" };
            let target = target.as_ref().map(|target| format!("{target}: {verdict}"));
            let line =
                format!("{what:<66}{:>8} {unit:<4}{}", number(*figure), target.unwrap_or_default());
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_that_is_at_its_bound_or_missing_is_not_under_it() {
        let is_clean = |score: fn(&mut Scorecard)| {
            let mut scores = Scorecard::default();
            score(&mut scores);
            scores.is_clean()
        };
        assert!(is_clean(|scores| scores.at_most("", 1.0, "", 1.0)));
        assert!(!is_clean(|scores| scores.under("", 1.0, "", 1.0)));
        assert!(!is_clean(|scores| scores.at_most("", f64::NAN, "", 1.0)));
        assert!(!is_clean(|scores| scores.fail("the peer has crashed")));
    }
}
