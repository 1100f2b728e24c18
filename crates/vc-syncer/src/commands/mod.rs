//! The `tenant` commands. They run on an administrator's machine and change VirtualClusters, which the
//! syncer acts on. Only a snapshot and a restore reach into a control plane.

mod access;
mod create;
mod delete;
mod etcd;
mod forward;
mod list;
mod new_file;
mod pause;
mod restore;
mod snapshot;
mod tenant;
mod upgrade;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Subcommand;
use mc_runtime::output::Format;
use mc_runtime::{App, Flags};

use self::tenant::{Consent, Tenant, Waiting};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create a tenant with a control plane of its own, and write its kubeconfig
    Create(create::Options),
    /// Show the tenants of all namespaces
    List {
        /// How to print them
        #[arg(long, short, default_value = "table")]
        output: Format,
    },
    /// Print the kubeconfig of a tenant's administrator
    Kubeconfig { name: String },
    /// Move a tenant to another version of Kubernetes, at most one minor version ahead
    Upgrade {
        name: String,
        /// Such as v1.34.3
        version: String,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Stop a tenant's control plane and all of its pods, and keep their data
    Pause {
        name: String,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Start a paused tenant again
    Resume {
        name: String,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Save a tenant's objects and keys, but not the contents of its volumes, in a new file
    Snapshot { name: String, file: PathBuf },
    /// Replace a tenant's objects by those of a snapshot
    Restore {
        name: String,
        file: PathBuf,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Delete a tenant, with its pods and its claims
    Delete {
        name: String,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// The credential plugin of a kubeconfig that goes through a forwarded port
    #[command(hide = true)]
    Credential { name: String, local_port: u16 },
    /// Forward that port until it is idle
    #[command(hide = true)]
    Forward { name: String, local_port: u16 },
}

impl Command {
    pub(crate) fn run(self, app: App, flags: &Flags) -> ExitCode {
        match self {
            Self::Create(options) => {
                app.beside_operator(async |it| create::run(it, flags, &options).await)
            }
            Self::List { output } => app.inspect(async |it| list::run(it, output).await),
            Self::Kubeconfig { name } => {
                app.inspect(async |it| access::print(&Tenant::new(it, &name), flags).await)
            }
            Self::Upgrade { name, version, waiting } => app.beside_operator(async |it| {
                upgrade::run(&Tenant::new(it, &name), &version, waiting).await
            }),
            Self::Pause { name, consent, waiting } => app.beside_operator(async |it| {
                pause::pause(&Tenant::new(it, &name), consent, waiting).await
            }),
            Self::Resume { name, waiting } => app
                .beside_operator(async |it| pause::resume(&Tenant::new(it, &name), waiting).await),
            Self::Snapshot { name, file } => {
                app.inspect(async |it| snapshot::save(&Tenant::new(it, &name), &file).await)
            }
            Self::Restore { name, file, consent, waiting } => app.beside_operator(async |it| {
                restore::run(&Tenant::new(it, &name), &file, consent, waiting).await
            }),
            Self::Delete { name, consent, waiting } => app.beside_operator(async |it| {
                delete::run(&Tenant::new(it, &name), consent, waiting).await
            }),
            Self::Credential { name, local_port } => app.inspect(async |it| {
                access::print_credential(&Tenant::new(it, &name), flags, local_port).await
            }),
            Self::Forward { name, local_port } => {
                app.inspect(async |it| forward::serve(&Tenant::new(it, &name), local_port).await)
            }
        }
    }
}
