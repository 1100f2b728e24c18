use std::time::Instant;

/// One step of a demo or a scenario, and the time since it began.
pub struct Step(Instant);

impl Step {
    /// Prints its title.
    pub fn begin(title: &str) -> Self {
        println!("\n== {title}");
        Self(Instant::now())
    }

    /// Prints what has come of it.
    pub fn end(&self, outcome: &str) {
        println!("\n   After {:.1} s: {outcome}.", self.0.elapsed().as_secs_f64());
    }
}
