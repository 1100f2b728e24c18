//! The flags of Go's logger, which upstream's two programs take.

use clap::Args;
use tracing::warn;

const FLAGS: [&str; 14] = [
    "vmodule",
    "logtostderr",
    "alsologtostderr",
    "stderrthreshold",
    "log-dir",
    "log_dir",
    "log-file",
    "log_file",
    "log_file_max_size",
    "log_backtrace_at",
    "log-flush-frequency",
    "add_dir_header",
    "skip_headers",
    "skip_log_headers",
];

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub(crate) struct Klog {
    #[arg(short = 'v', long = "v", global = true, hide = true)]
    verbosity: Option<String>,
    #[arg(long, global = true, hide = true, aliases = FLAGS, num_args = 0..=1, default_missing_value = "true")]
    #[arg(aliases = ["log-file-max-size", "log-backtrace-at", "add-dir-header", "skip-headers", "skip-log-headers", "one_output"])]
    one_output: Vec<String>,
}

impl Klog {
    pub(crate) fn warn_if_given(&self) {
        if self.verbosity.is_some() || !self.one_output.is_empty() {
            warn!("klog's flags have no effect here; see --log-format and RUST_LOG");
        }
    }
}
