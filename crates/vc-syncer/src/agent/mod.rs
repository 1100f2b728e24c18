//! vn-agent. A tenant's API server takes it for the kubelet of a virtual node, and it passes
//! logs, exec, attach and port-forward on to the pod's copy.

mod certificates;
mod errors;
mod proxy;
mod reload;
mod route;
mod tls;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use k8s_openapi::api::core::v1::ConfigMap;
use mc_runtime::cache::Watch;
use mc_runtime::compat::KlogFlags;
use mc_runtime::{App, BindAddress, Flags, Kind, Runtime, Switch, https};

use self::proxy::Proxy;
use crate::api::AUTHORITIES;
use crate::conversion::Gate;
use crate::flags::gate;

const NAME: &str = "vn-agent";

/// Serves logs, exec, attach and port-forward to the API servers of VirtualCluster tenants.
#[derive(Parser)]
#[command(name = NAME, version)]
struct Cli {
    /// The port to serve on
    #[arg(long, default_value = "10550")]
    port: u16,

    /// The address to serve on [default: all]
    #[arg(long, value_name = "HOST")]
    bind_address: Option<String>,

    /// The certificate to serve with [default: vn.crt in --cert-dir, or a self-signed one]
    #[arg(long, value_name = "FILE", requires = "tls_private_key_file")]
    tls_cert_file: Option<PathBuf>,

    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_private_key_file: Option<PathBuf>,

    /// Where a self-signed certificate is kept between runs
    #[arg(long, value_name = "FOLDER")]
    cert_dir: Option<PathBuf>,

    /// CAs of which one must vouch for a caller too, besides its tenant's own
    #[arg(long, value_name = "FILE")]
    client_ca_file: Option<PathBuf>,

    /// With this certificate, calls go to this node's kubelet and not through the API server
    #[arg(long, value_name = "FILE", requires = "kubelet_client_key")]
    kubelet_client_certificate: Option<PathBuf>,

    /// Its key
    #[arg(long, value_name = "FILE")]
    kubelet_client_key: Option<PathBuf>,

    /// The kubelet's port
    #[arg(long, value_name = "PORT", default_value = "10250")]
    kubelet_port: u16,

    // Upstream's other flags.
    #[arg(long, hide = true)]
    metrics_addr: Option<BindAddress>,
    #[arg(long, hide = true, switch = true)]
    enable_metrics: bool,
    #[arg(long, hide = true, value_delimiter = ',', value_parser = gate)]
    feature_gates: Vec<Option<(Gate, bool)>>,
    #[command(flatten)]
    klog: KlogFlags,

    #[command(flatten)]
    flags: Flags,
}

impl mc_runtime::CommandLine for Cli {}

/// Runs the command line that the process was given.
pub fn main() -> ExitCode {
    let defaults = [("metrics-bind-address", ":9100"), ("health-probe-bind-address", ":8080")];
    let cli: Cli =
        mc_runtime::parse_args_with(&defaults.map(|(flag, value)| (flag, value.to_owned())));
    let mut flags = cli.flags.clone();
    flags.disable_leader_election();
    if let Some(address) =
        if cli.enable_metrics { cli.metrics_addr.clone() } else { Some(BindAddress::Off) }
    {
        flags.set_metrics_address(address);
    }
    App::new(NAME, NAME, flags).run(async |runtime| set_up(runtime, &cli))
}

fn set_up(runtime: &mut Runtime, cli: &Cli) -> anyhow::Result<()> {
    cli.klog.warn_if_given();
    if !cli.feature_gates.is_empty() {
        tracing::warn!("--feature-gates has no effect here and can be removed");
    }
    let watch = Watch::all("authorities", Kind::built_in::<ConfigMap>())
        .namespace(runtime.namespace())
        .named(AUTHORITIES);
    let callers = tls::Callers::new(runtime.cache(watch), certificates::client_authorities(cli)?);
    let acceptor = tls::acceptor(certificates::serving(cli)?)?;
    let proxy = Proxy {
        callers,
        api_server: runtime.client().clone(),
        kubelet: certificates::kubelet(cli)?,
    };
    let address = cli
        .bind_address
        .clone()
        .map_or(BindAddress::Port(cli.port), |host| BindAddress::Host(host, cli.port));
    runtime.listen("--port", address, move |listener| https::serve(listener, acceptor, proxy));
    Ok(())
}
