use std::time::Duration;

/// A delay that doubles with each failure, up to a limit.
#[derive(Clone, Copy)]
pub(crate) struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// The delay after `failures` in a row. Up to a quarter is taken off at random, so
    /// that what failed together does not retry together.
    pub(crate) fn after(self, failures: u32) -> Duration {
        let doubled = self.first.saturating_mul(1 << failures.saturating_sub(1).min(20));
        doubled.min(self.longest).mul_f64(1.0 - fastrand::f64() / 4.0)
    }
}
