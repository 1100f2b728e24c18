//! Finds the programs that the test bed runs, and installs those that are missing.

mod conda;
mod download;
#[cfg(test)]
mod tests;

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use self::download::Sites;

const KUBERNETES: &str = "1.34.3";
/// The oldest that vc-syncer supports.
const OLDER_KUBERNETES: &str = "1.31.4";
/// The one that a tenant is upgraded from.
const PREVIOUS_KUBERNETES: &str = "1.33.4";
const HELM: &str = "4.2.0";
const TRAEFIK: &str = "3.7.1";

/// A program of somebody else's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Program {
    /// etcd.
    Etcd,
    /// etcdctl, for tests of a restore.
    Etcdctl,
    /// kube-apiserver.
    #[value(name = "kube-apiserver")]
    ApiServer,
    /// An older kube-apiserver, for tests of mixed versions.
    #[value(name = "kube-apiserver-1.31")]
    OlderApiServer,
    /// kube-controller-manager.
    #[value(name = "kube-controller-manager")]
    ControllerManager,
    /// kube-apiserver of the previous minor version, for the test of an upgrade.
    #[value(name = "kube-apiserver-1.33")]
    PreviousApiServer,
    /// kube-controller-manager of that version.
    #[value(name = "kube-controller-manager-1.33")]
    PreviousControllerManager,
    /// kubectl.
    Kubectl,
    /// Helm.
    Helm,
    /// kube-scheduler.
    #[value(name = "kube-scheduler")]
    Scheduler,
    /// The kubelet.
    Kubelet,
    /// kube-proxy.
    #[value(name = "kube-proxy")]
    Proxy,
    /// CoreDNS.
    #[value(name = "coredns")]
    CoreDns,
    /// Traefik, an implementation of the Gateway API.
    Traefik,
}

impl Program {
    /// What the demos and the API tests run.
    pub const CONTROL_PLANE: [Self; 5] =
        [Self::Etcd, Self::ApiServer, Self::ControllerManager, Self::Kubectl, Self::Helm];

    /// What a cluster with a node needs besides.
    pub const NODE: [Self; 4] = [Self::Scheduler, Self::Kubelet, Self::Proxy, Self::CoreDns];

    /// The version that is installed if the machine has none.
    pub(crate) fn version(self) -> &'static str {
        conda::package(self).1
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Etcdctl => "etcdctl",
            Self::ApiServer | Self::OlderApiServer | Self::PreviousApiServer => "kube-apiserver",
            Self::ControllerManager | Self::PreviousControllerManager => "kube-controller-manager",
            Self::Kubectl => "kubectl",
            Self::Helm => "helm",
            Self::Scheduler => "kube-scheduler",
            Self::Kubelet => "kubelet",
            Self::Proxy => "kube-proxy",
            Self::CoreDns => "coredns",
            Self::Traefik => "traefik",
        }
    }
}

/// The path of `program`, which is installed into the cache if it is nowhere else.
///
/// # Errors
///
/// If it cannot be had; the message says what to install.
pub fn find(program: Program) -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = variable("MC_TESTBED_CACHE").or_else(|| Some(user_cache?.join("mc-operators")));
    let finder = Finder {
        assets: variable("KUBEBUILDER_ASSETS"),
        path: env::var_os("PATH").unwrap_or_default(),
        cache: std::path::absolute(cache.context("no home folder; set MC_TESTBED_CACHE")?)?,
        sites: Sites::official(),
    };
    finder.find(program)
}

struct Finder {
    assets: Option<PathBuf>,
    path: OsString,
    cache: PathBuf,
    sites: Sites,
}

impl Finder {
    fn find(&self, program: Program) -> Result<PathBuf> {
        if let Some(found) = self.installed(program) {
            return Ok(found);
        }
        // Tests start in parallel, and only one of them should install.
        let lock =
            fs::create_dir_all(&self.cache).and_then(|()| File::create(self.cache.join("lock")));
        let lock = lock.with_context(|| {
            format!(
                "cannot write to {}; set MC_TESTBED_CACHE to another folder",
                self.cache.display()
            )
        })?;
        lock.lock()?;
        self.installed(program).map_or_else(|| self.install(program), Ok)
    }

    fn installed(&self, program: Program) -> Option<PathBuf> {
        let in_assets = || on_path(program.name(), self.assets.as_ref()?.as_os_str());
        in_assets()
            .or_else(|| on_path(program.name(), &self.path))
            .filter(|_| ![OLDER_KUBERNETES, PREVIOUS_KUBERNETES].contains(&program.version()))
            .or_else(|| conda::installed(&self.cache, program))
            .or_else(|| {
                Some(download::destination(&self.cache, program)).filter(|path| path.exists())
            })
    }

    fn install(&self, program: Program) -> Result<PathBuf> {
        let mut failures = String::new();
        for installer in conda::INSTALLERS.iter().filter_map(|name| on_path(name, &self.path)) {
            match conda::install(&installer, &self.cache, program) {
                Ok(installed) => return Ok(installed),
                Err(error) => failures += &format!("\n  {}: {error:#}", installer.display()),
            }
        }
        match download::install(&self.sites, &self.cache, program) {
            Ok(installed) => return Ok(installed),
            Err(error) => failures += &format!("\n  download: {error:#}"),
        }
        let (name, (package, version)) = (program.name(), conda::package(program));
        bail!(
            "{name} is missing, and installing it failed:{failures}\n\
             Put {name} {version} or later on PATH or in $KUBEBUILDER_ASSETS, or install \
             micromamba, mamba, conda or pixi so that {package}={version} can come from conda-forge."
        )
    }
}

fn on_path(name: &str, folders: &std::ffi::OsStr) -> Option<PathBuf> {
    std::path::absolute(which::which_in(name, Some(folders), Path::new(".")).ok()?).ok()
}
