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

    /// Checks the targets that every operator has relative to its peer. The peer's better run
    /// counts.
    pub(super) fn compare(&mut self, ours: &Outcome, shipped: &Outcome, lifted: &Outcome) {
        let best =
            |figure: fn(&Outcome) -> f64| (figure(ours), figure(shipped).min(figure(lifted)));
        let (memory, theirs) = best(Outcome::peak_memory);
        self.at_most("peak memory, against a quarter of the peer's", memory, "MiB", theirs / 4.0);
        let (cpu, theirs) = best(|outcome| outcome.load.cpu_seconds);
        self.at_most("CPU for the load, against a sixth of the peer's", cpu, "s", theirs / 6.0);
        let (writes, theirs) = best(|outcome| outcome.load.writes.shared() as f64);
        self.at_most("writes for the load, against the peer's", writes, "", theirs);
        for ((name, ours), (_, theirs)) in ours.phases().into_iter().zip(lifted.phases()) {
            self.at_most(
                &format!("time for {name}, against the lifted peer's"),
                ours.seconds,
                "s",
                theirs.seconds,
            );
        }
        self.at_most(
            "median change, against the lifted peer's",
            ours.latency(50),
            "ms",
            lifted.latency(50),
        );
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
