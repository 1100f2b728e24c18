/// A part of a benchmark, with clusters of its own.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// Times, and what is spent in them
    Speed,
    /// Memory
    Memory,
}

/// Prints a benchmark's figures as they come, and remembers whether all met their targets.
#[derive(Default)]
pub struct Scorecard {
    missed: bool,
}

impl Scorecard {
    /// A figure that should be under `target`.
    pub fn judge(&mut self, what: &str, figure: f64, unit: &str, target: f64) {
        let met = figure < target;
        self.missed |= !met;
        let verdict = if met { "met" } else { "MISSED" };
        println!("{what:<62}{figure:>8.2} {unit:<4} target under {target}: {verdict}");
    }

    /// A figure without a target.
    pub fn note(&self, what: &str, figure: f64, unit: &str) {
        println!("{what:<62}{figure:>8.2} {unit}");
    }

    /// Whether every target was met.
    pub fn is_clean(&self) -> bool {
        !self.missed
    }
}
