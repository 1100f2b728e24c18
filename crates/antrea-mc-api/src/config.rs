//! Antrea's configuration file, and its logging flags.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, CommandFactory};
use ipnet::IpNet;
use mc_runtime::compat::KlogFlags;
use mc_runtime::{CommandLine, Switch, yaml};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tracing::warn;

/// The largest file that is read, in bytes. A ConfigMap holds no more.
const LONGEST: u64 = 1 << 20;

/// The flags that Antrea's controller takes in both roles.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Antrea")]
pub struct Shared {
    /// Antrea's MultiClusterConfig; a flag outranks what it says
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Give each set of Pod labels a number across the ClusterSet, for network policies
    #[arg(long, global = true, switch = false)]
    pub enable_stretched_network_policy: bool,

    #[command(flatten)]
    klog: KlogFlags,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    kind: Option<String>,
    health: Option<Address>,
    metrics: Option<Address>,
    webhook: Option<Webhook>,
    #[serde(rename = "serviceCIDR")]
    service_cidr: Option<String>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<Option<String>>>,
    #[serde(rename = "gatewayIPPrecedence")]
    precedence: Option<String>,
    #[serde(rename = "endpointIPType")]
    endpoint_type: Option<String>,
    enable_stretched_network_policy: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

impl File {
    fn read(path: &Path) -> Result<Self> {
        if let Some(text) = mc_runtime::mounted_file(path) {
            return Self::parse(text);
        }
        let mut text = String::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(LONGEST + 1).read_to_string(&mut text));
        ensure!(read.context("cannot read it")? as u64 <= LONGEST, "it is larger than 1 MiB");
        Self::parse(&text)
    }

    fn parse(text: &str) -> Result<Self> {
        let file = yaml::document::<Self>(text)?.unwrap_or_default();
        if let Some(kind) = file.kind.as_deref().filter(|kind| *kind != "MultiClusterConfig") {
            bail!("its kind is {kind:?}; give the MultiClusterConfig by itself");
        }
        Ok(file)
    }

    /// The unknown keys, which may be typos. `apiVersion` and `leaderElection` are not reported,
    /// since every file that Antrea ships has them.
    fn unknown_keys(&self) -> impl Iterator<Item = &str> {
        self.others
            .keys()
            .map(String::as_str)
            .filter(|key| !["apiVersion", "leaderElection"].contains(key))
    }
}

#[derive(Deserialize)]
struct Address {
    #[serde(rename = "bindAddress", alias = "healthProbeBindAddress")]
    address: Option<String>,
}

#[derive(Deserialize)]
struct Webhook {
    host: Option<String>,
    port: Option<u16>,
}

impl Shared {
    /// Logs a warning for flags, and for keys of the config file, that have no effect here.
    pub fn warn_of_ignored_flags(&self) {
        self.klog.warn_if_given();
        let file = self.config.as_deref().and_then(|path| File::read(path).ok());
        for key in file.iter().flat_map(File::unknown_keys) {
            warn!(key, "the file of --config has a key with no effect here; check its spelling");
        }
    }
}

/// Parses the process's arguments, with the file of `--config` standing in for flags that were
/// not given. So each setting is checked in one place. Exits on a mistake in either.
pub fn parse_args<Cli: CommandLine>(shared: impl Fn(&Cli) -> &Shared) -> Cli {
    let cli: Cli = mc_runtime::parse_args();
    let Some(path) = &shared(&cli).config else { return cli };
    match File::read(path).and_then(flags) {
        Ok(flags) => mc_runtime::parse_args_with(&flags),
        Err(error) => <Cli as CommandFactory>::command()
            .error(clap::error::ErrorKind::InvalidValue, format!("{}: {error:#}", path.display()))
            .exit(),
    }
}

fn flags(file: File) -> Result<Vec<(&'static str, String)>> {
    let pods = Vec::from_iter(
        file.pod_cidrs.into_iter().flatten().flatten().filter(|cidr| !cidr.is_empty()),
    );
    for (key, cidr) in pods
        .iter()
        .map(|cidr| ("podCIDRs", cidr))
        .chain(file.service_cidr.iter().map(|cidr| ("serviceCIDR", cidr)))
    {
        ensure!(
            cidr.is_empty() || cidr.parse::<IpNet>().is_ok(),
            "{key}: expected a range such as 10.10.0.0/16, not {cidr:?}"
        );
    }
    let webhook = file.webhook.map(|Webhook { host, port }| {
        format!("{}:{}", host.unwrap_or_default(), port.unwrap_or(9443))
    });
    let flags = [
        ("health-probe-bind-address", file.health.and_then(|health| health.address)),
        ("metrics-bind-address", file.metrics.and_then(|metrics| metrics.address)),
        ("webhook-bind-address", webhook),
        ("service-cidr", file.service_cidr),
        ("pod-cidrs", Some(pods.join(","))),
        ("gateway-ip-precedence", file.precedence),
        ("endpoint-ip-type", file.endpoint_type),
        (
            "enable-stretched-network-policy",
            file.enable_stretched_network_policy.map(|on| on.to_string()),
        ),
    ];
    Ok(flags
        .into_iter()
        .filter_map(|(flag, value)| Some((flag, value.filter(|value| !value.is_empty())?)))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_becomes_flags() {
        let flags = |yaml| File::parse(yaml).and_then(flags);
        let yaml = "\u{feff}kind: MultiClusterConfig\r\nleaderElection: {}\r\nmetrics: {bindAddress: 0}\r\nwebhook: {certDir: a}\r\nserviceCIDR: ''\r\npodCIDRs: ['', 10.1.0.0/16]\r\n";
        let expected = [
            ("metrics-bind-address", "0"),
            ("webhook-bind-address", ":9443"),
            ("pod-cidrs", "10.1.0.0/16"),
        ];
        assert_eq!(flags(yaml).unwrap(), expected.map(|(flag, value)| (flag, value.to_owned())));
        assert_eq!(flags("# nothing").unwrap(), []);
        assert!(
            flags("podCIDRs: [10.10a.0.0/16]")
                .unwrap_err()
                .to_string()
                .starts_with("podCIDRs: expected")
        );
    }

    #[test]
    fn a_mistyped_key_and_a_wrong_file_are_noticed() {
        let file = File::parse(
            "apiVersion: a\nleaderElection: {}\nendpointIpType: PodIP\nserviceCIDR: ''",
        )
        .unwrap();
        assert_eq!(Vec::from_iter(file.unknown_keys()), ["endpointIpType"]);
        assert!(File::parse("kind: ConfigMap").err().unwrap().to_string().contains("ConfigMap"));
    }

    #[test]
    fn fuzz_the_file() {
        let sample = "kind: MultiClusterConfig\nhealth: {healthProbeBindAddress: ':8080'}\nwebhook:\n  port: 9443\nserviceCIDR: 10.96.0.0/16\npodCIDRs:\n  - 10.1.0.0/16\nendpointIPType: PodIP\nenableStretchedNetworkPolicy: true\n";
        mc_fuzz::text(&[sample], |text| {
            let Ok(flags) = File::parse(text).and_then(flags) else { return false };
            let ranges = flags.iter().filter(|(flag, _)| flag.contains("cidr"));
            assert!(
                ranges
                    .flat_map(|(_, list)| list.split(','))
                    .all(|one| one.parse::<IpNet>().is_ok())
            );
            true
        });
    }

    #[test]
    fn a_file_without_end_or_that_blows_up_is_refused() {
        let error = |file: Result<File>| file.err().unwrap().to_string();
        assert!(error(File::read("/dev/zero".as_ref())).contains("1 MiB"));
        for bomb in mc_fuzz::alias_bombs() {
            assert!(error(File::parse(&bomb)).contains("aliases"));
        }
    }
}
