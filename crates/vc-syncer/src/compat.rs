//! Upstream's flags that are other spellings of ours, or have no effect here.

use clap::Args;
use mc_runtime::compat::{KlogFlags, warn_of_ignored};
use mc_runtime::{BindAddress, Flags};

const IGNORED: [&str; 7] = [
    "super-master-timeout",
    "cert-file",
    "key-file",
    "leader-elect-renew-deadline",
    "leader-elect-retry-period",
    "leader-elect-resource-lock",
    "lock-object-name",
];

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub(crate) struct UpstreamFlags {
    #[arg(long, global = true, hide = true)]
    lock_object_namespace: Option<String>,
    #[arg(long, global = true, hide = true)]
    address: Option<String>,
    #[arg(long, global = true, hide = true)]
    port: Option<u16>,
    #[arg(long = IGNORED[0], aliases = &IGNORED[1..], global = true, hide = true)]
    ignored: Vec<String>,
    #[command(flatten)]
    klog: KlogFlags,
}

impl UpstreamFlags {
    /// Maps upstream's flags onto the flags that all operators have.
    pub(crate) fn translate(&self, flags: &mut Flags) {
        if let Some(namespace) = self.lock_object_namespace.as_ref().filter(|it| !it.is_empty()) {
            flags.set_namespace(namespace);
        }
        match (self.address.clone().filter(|host| !host.is_empty()), self.port) {
            (Some(host), port) => {
                flags.set_metrics_address(BindAddress::Host(host, port.unwrap_or(80)));
            }
            (None, Some(port)) => flags.set_metrics_address(BindAddress::Port(port)),
            (None, None) => {}
        }
    }

    pub(crate) fn warn_of_ignored_flags(&self) {
        self.klog.warn_if_given();
        if !self.ignored.is_empty() {
            warn_of_ignored(&format!("--{}", IGNORED.join(", --")));
        }
    }
}
