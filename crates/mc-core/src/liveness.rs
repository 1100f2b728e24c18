//! Whose endpoints an import leaves out when clusters stop sending heartbeats.

/// What is wrong with a cluster's heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    /// It is old, but this process has not witnessed the silence. Clocks may disagree, so the
    /// cluster's endpoints are neither dropped nor brought back.
    Doubtful,
    /// It has been seen to stop, while heartbeats could get through.
    Stopped,
}

impl Liveness {
    /// Whether the cluster counts as silent for an import, which has its endpoints if `is_imported`.
    pub fn is_silent(self, is_imported: bool) -> bool {
        self == Self::Stopped || !is_imported
    }
}

/// Whether the endpoints of the silent among `exporters` are to be dropped. A silent cluster's pods
/// may well be running, and are better than none.
pub fn drops_silent<T>(
    exporters: &[T],
    is_silent: impl Fn(&T) -> bool,
    has_ready: impl Fn(&T) -> bool,
) -> bool {
    exporters.iter().any(|exporter| !is_silent(exporter) && has_ready(exporter))
}
