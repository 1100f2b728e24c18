//! Settings of the replaced Go controllers that are accepted and have no effect.

use clap::Args;
use tracing::warn;

/// The flags of klog, Go's logger.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct KlogFlags {
    #[arg(long = "v", short = 'v', global = true, hide = true, num_args = 1)]
    #[arg(aliases = ["vmodule", "stderrthreshold", "log-flush-frequency", "log_dir", "log-dir"])]
    #[arg(aliases = ["log_file", "log-file", "log_file_max_size", "log-file-max-size"])]
    #[arg(aliases = ["log_file_max_num", "log_backtrace_at", "log-backtrace-at"])]
    klog_settings: Vec<String>,

    #[arg(long = "logtostderr", global = true, hide = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "")]
    #[arg(aliases = ["alsologtostderr", "add_dir_header", "add-dir-header", "one_output"])]
    #[arg(aliases = ["one-output", "skip_headers", "skip-headers"])]
    #[arg(aliases = ["skip_log_headers", "skip-log-headers"])]
    klog_switches: Vec<String>,
}

impl KlogFlags {
    /// Logs a warning if any of them was given.
    pub fn warn_if_given(&self) {
        if !(self.klog_settings.is_empty() && self.klog_switches.is_empty()) {
            warn!("klog's flags have no effect here and can be removed; RUST_LOG sets the level");
        }
    }
}

/// Warns that the flag or environment variable `setting` has no effect.
pub fn warn_of_ignored(setting: &str) {
    warn!(setting, "this setting has no effect here and can be removed");
}
