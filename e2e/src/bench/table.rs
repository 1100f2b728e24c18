//! A report, as text.

use std::collections::BTreeSet;
use std::fmt;

use super::figures::{Outcome, Phase, Report};

pub(super) fn render(report: &Report) -> String {
    let outcomes = Vec::from_iter(report.outcomes.values());
    let line = |title: &str, cells: Vec<String>| {
        let cells = String::from_iter(cells.iter().map(|cell| format!("{cell:>22}")));
        format!("{title:<52}{cells}").trim_end().to_owned() + "\n"
    };
    let row = |title: &str, figure: &dyn Fn(&Outcome) -> f64| {
        line(
            &format!("  {title}"),
            outcomes.iter().map(|outcome| number(figure(outcome))).collect(),
        )
    };
    let mut text = format!("\n{}: {}\n\n", report.operator, report.load);
    text += &line("", report.outcomes.keys().map(|&name| name.to_owned()).collect());
    for (index, (name, first)) in outcomes[0].phases().into_iter().enumerate() {
        let of_phase = |title: &str, figure: &dyn Fn(&Phase) -> f64| {
            row(title, &|outcome| figure(outcome.phases()[index].1))
        };
        text += &format!("{name}\n");
        text += &of_phase("time to converge, s", &|phase| phase.seconds);
        if index == 0 {
            text += &row("the floor, s", &|outcome| {
                outcome.floor.map_or(f64::NAN, |floor| floor.seconds)
            });
        }
        text += &of_phase("CPU, s", &|phase| phase.cpu_seconds);
        for controller in first.peak_memory.keys() {
            text += &of_phase(&format!("peak memory of {controller}, MiB"), &|phase| {
                phase.peak_memory[controller]
            });
        }
        text += &of_phase("writes", &|phase| phase.writes.shared() as f64);
        let kinds =
            outcomes.iter().flat_map(|outcome| outcome.phases()[index].1.writes.shared.keys());
        for what in BTreeSet::from_iter(kinds) {
            text += &of_phase(&format!("  {what}"), &|phase| {
                phase.writes.shared.get(what).map_or(f64::NAN, |&count| count as f64)
            });
        }
        for what in first.writes.added.keys() {
            text += &of_phase(&format!("for added features: {what}"), &|phase| {
                phase.writes.added.get(what).map_or(f64::NAN, |&count| count as f64)
            });
        }
        text += &of_phase("changes after it", &|phase| phase.changes.count as f64);
        text += &of_phase("  given up", &|phase| phase.changes.given_up as f64);
        text += &of_phase("  median, ms", &|phase| phase.changes.median_ms);
        text += &of_phase("  p99, ms", &|phase| phase.changes.p99_ms);
        text += &of_phase("  CPU for each, ms", &|phase| phase.changes.cpu_ms_each);
        text += &of_phase("  writes for each", &|phase| phase.changes.writes_each);
        text +=
            &of_phase("  of those, for added features", &|phase| phase.changes.added_writes_each);
    }
    text += "all changes\n";
    text += &row("median, ms", &|outcome| outcome.latency(50));
    text += &row("p99, ms", &|outcome| outcome.latency(99));
    format!("{text}\n{}", report.targets)
}

/// One line, to show progress.
impl fmt::Display for Phase {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [seconds, cpu, memory] = [self.seconds, self.cpu_seconds, self.memory()].map(number);
        write!(
            out,
            "seconds {seconds}, CPU seconds {cpu}, MiB {memory}, writes {}",
            self.writes.total()
        )
    }
}

/// Formats `value` with about three significant digits, or in full if it is a whole number.
pub(super) fn number(value: f64) -> String {
    if value.is_nan() {
        return "-".to_owned();
    }
    if value.is_infinite() {
        return "never".to_owned();
    }
    let decimals =
        [100.0, 10.0, 1.0].iter().filter(|&&bound| value.fract() != 0.0 && value < bound).count();
    format!("{value:.decimals$}")
}
