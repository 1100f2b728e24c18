//! Compares a run with the saved run at a tenth of its scale.

use serde_json::Value;

use super::Scorecard;

/// The ratio of the larger run's work to the smaller run's.
pub(super) const STEP: f64 = 10.0;

/// Changes of several kinds are averaged, and their mix differs a little from run to run.
const WRITES_MARGIN: f64 = 1.1;

/// `small` and `large` are outcomes as JSON. `change_grows` says that one change concerns every
/// object.
pub(super) fn judge(small: &Value, large: &Value, change_grows: bool, scores: &mut Scorecard) {
    let mut bound = |what: &str, pointer: &str, most: f64| {
        let growth = figure(large, pointer) / figure(small, pointer);
        scores.at_most(&format!("{what}, over that at a tenth of the scale"), growth, "×", most);
    };
    bound("time for the load", "/load/seconds", STEP);
    bound("time for a restart", "/restart/seconds", STEP);
    bound("time for a relist", "/relist/seconds", STEP);
    bound("peak memory in the load", "/load/peak_memory", STEP);
    let writes = if change_grows { STEP } else { WRITES_MARGIN };
    bound("writes for a change", "/load/changes/writes_each", writes);
}

/// Reads the figure at `pointer`. A per-controller figure is summed, and a missing one is NaN.
fn figure(outcome: &Value, pointer: &str) -> f64 {
    let number = |value: &Value| value.as_f64().unwrap_or(f64::NAN);
    match outcome.pointer(pointer) {
        Some(Value::Object(each)) => each.values().map(number).sum(),
        other => other.map_or(f64::NAN, number),
    }
}

#[cfg(test)]
mod tests {
    use super::super::figures::{Changes, Outcome, Phase};
    use super::*;

    fn outcome(seconds: f64, memory: f64, writes_each: f64) -> Value {
        let phase = || Phase {
            seconds,
            peak_memory: [("one", 1.0), ("other", memory)].into(),
            changes: Changes { writes_each, ..Changes::default() },
            ..Phase::default()
        };
        let outcome = Outcome { floor: None, load: phase(), restart: phase(), relist: phase() };
        serde_json::to_value(outcome).unwrap()
    }

    #[test]
    fn nothing_may_grow_faster_than_the_work() {
        for (large, change_grows, is_clean) in [
            (outcome(10.0, 19.0, 3.0), false, true),
            (outcome(11.0, 19.0, 3.0), false, false),
            (outcome(10.0, 20.0, 3.0), false, false),
            (outcome(10.0, 19.0, 4.0), false, false),
            (outcome(10.0, 19.0, 30.0), true, true),
            (Value::Null, false, false),
        ] {
            let mut scores = Scorecard::default();
            judge(&outcome(1.0, 1.0, 3.0), &large, change_grows, &mut scores);
            assert_eq!(scores.is_clean(), is_clean, "{scores}");
        }
    }
}
