//! The flags and subcommands that every operator has.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Args, Subcommand};

use crate::admin::BindAddress;
use crate::kubeconfig;
use crate::logs::LogFlags;
use crate::output::Format;

/// The flags of every operator.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Options of every operator")]
pub struct Flags {
    /// Kubeconfig file [default: $KUBECONFIG, ~/.kube/config, or the pod's credentials]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,

    /// Context of the kubeconfig [default: its current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) context: Option<String>,

    /// Namespace that the operator runs in and keeps its lease in [default: that of the credentials]
    #[arg(long, short, global = true, env = "POD_NAMESPACE")]
    pub(crate) namespace: Option<String>,

    // client-go's overrides of a kubeconfig.
    #[arg(long, global = true, hide = true)]
    pub(crate) cluster: Option<String>,
    #[arg(long, global = true, hide = true)]
    pub(crate) server: Option<axum::http::Uri>,

    /// Write nothing and take no lease; print each change as a diff instead
    #[arg(long, global = true, switch = false)]
    pub(crate) dry_run: bool,

    /// Work only while holding the lease, so that replicas never write at once
    #[arg(long, global = true, switch = true)]
    pub(crate) leader_elect: bool,

    /// How long standbys wait for a leader that has gone silent
    #[arg(long, global = true, value_name = "DURATION", default_value = "15s", value_parser = lease_duration)]
    pub(crate) leader_elect_lease_duration: Duration,

    /// Where to serve /metrics; 0 turns it off
    #[arg(long, value_name = "ADDRESS", default_value = ":8080")]
    pub(crate) metrics_bind_address: BindAddress,

    /// Where to serve /healthz and /readyz; 0 turns them off
    #[arg(long, value_name = "ADDRESS", default_value = ":8081")]
    pub(crate) health_probe_bind_address: BindAddress,

    #[command(flatten)]
    pub(crate) logs: LogFlags,
}

/// A flag as Go has them: `--name`, or `--name=false`.
pub trait Switch {
    /// Use it as `#[arg(long, switch = false)]`.
    #[must_use]
    fn switch(self, default: bool) -> Self;
}

impl Switch for Arg {
    fn switch(self, default: bool) -> Self {
        self.value_name("BOOL")
            .action(ArgAction::Set)
            .value_parser(BoolishValueParser::new())
            .num_args(0..=1)
            .required(false)
            .require_equals(true)
            .hide_possible_values(true)
            .default_value(if default { "true" } else { "false" })
            .default_missing_value("true")
    }
}

impl Flags {
    /// Takes `namespace` as the operator's unless one was named.
    pub fn default_namespace(&mut self, namespace: &str) {
        self.namespace.take_if(|named| named.is_empty());
        self.namespace.get_or_insert_with(|| namespace.to_owned());
    }

    /// Has the effect of `--namespace`, for a replaced controller's spelling of that.
    pub fn set_namespace(&mut self, namespace: &str) {
        self.namespace = Some(namespace.to_owned());
    }

    /// Has the effect of `--kubeconfig` and `--server`. A `None` leaves that flag as it is.
    pub fn set_cluster(&mut self, kubeconfig: Option<PathBuf>, server: Option<axum::http::Uri>) {
        self.kubeconfig = kubeconfig.or(self.kubeconfig.take());
        self.server = server.or(self.server.take());
    }

    /// The value of `KUBECONFIG`, and the context, with which another process reaches the same
    /// cluster from any folder.
    ///
    /// # Errors
    ///
    /// If a kubeconfig cannot be read.
    pub fn cluster_for_child(&self) -> anyhow::Result<(String, Option<String>)> {
        let named = self.kubeconfig.as_deref();
        let current = kubeconfig::find(named)?.and_then(|file| file.current_context);
        let paths = kubeconfig::paths(named).into_iter().map(std::path::absolute);
        let paths = std::env::join_paths(paths.collect::<Result<Vec<_>, _>>()?)?;
        Ok((paths.to_string_lossy().into_owned(), self.context.clone().or(current)))
    }

    /// Has the effect of `--metrics-bind-address`, for a replaced controller's spelling of that.
    pub fn set_metrics_address(&mut self, address: BindAddress) {
        self.metrics_bind_address = address;
    }

    /// Has the effect of `--leader-elect=false`, for a replaced controller's spelling of that.
    pub fn disable_leader_election(&mut self) {
        self.leader_elect = false;
    }
}

/// The subcommands of every operator. `Subject` has the further arguments of its `status`.
#[derive(Subcommand, Clone, Debug)]
pub enum Command<Subject: Args = Everything> {
    /// Show what the operator would change, then exit 0 (nothing), 1 (changes) or 2 (error)
    Diff,
    /// Show what the operator manages, and why anything is not ready
    Status {
        /// How to print it
        #[arg(long, short, default_value = "table")]
        output: Format,
        /// What to show.
        #[command(flatten)]
        subject: Subject,
    },
    /// Print the CustomResourceDefinitions
    Crds,
}

/// The subject of a `status` that takes no argument.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Everything {}

fn lease_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        // A Lease records whole seconds.
        Ok(time) if (3..=3600).contains(&time.as_secs()) && time.subsec_nanos() == 0 => Ok(time),
        _ => Err("expected whole seconds from 3s to 1h".to_owned()),
    }
}
