//! Installs a program from conda-forge, into an environment of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};

use super::{HELM, KUBERNETES, OLDER_KUBERNETES, PREVIOUS_KUBERNETES, Program, TRAEFIK};

/// Quickest first.
pub(super) const INSTALLERS: [&str; 4] = ["micromamba", "mamba", "conda", "pixi"];

/// Written last, so that an interrupted install is not mistaken for a whole one.
const MARKER: &str = ".complete";

pub(super) fn package(program: Program) -> (&'static str, &'static str) {
    match program {
        Program::Etcd | Program::Etcdctl => ("etcd", "3.4.16"),
        Program::ApiServer | Program::ControllerManager | Program::Scheduler => {
            ("kubernetes-server", KUBERNETES)
        }
        Program::OlderApiServer => ("kubernetes-server", OLDER_KUBERNETES),
        Program::PreviousApiServer | Program::PreviousControllerManager => {
            ("kubernetes-server", PREVIOUS_KUBERNETES)
        }
        Program::Kubelet | Program::Proxy => ("kubernetes-node", KUBERNETES),
        Program::CoreDns => ("coredns", "1.8.4"),
        Program::Traefik => ("traefik", TRAEFIK),
        Program::Kubectl => ("kubernetes-client", KUBERNETES),
        Program::Helm => ("kubernetes-helm", HELM),
    }
}

pub(super) fn installed(cache: &Path, program: Program) -> Option<PathBuf> {
    let prefix = prefix(cache, program);
    binary(&prefix, program).filter(|_| prefix.join(MARKER).exists())
}

pub(super) fn install(installer: &Path, cache: &Path, program: Program) -> Result<PathBuf> {
    let (prefix, (package, version)) = (prefix(cache, program), package(program));
    eprintln!("Installing {package} {version} from conda-forge into {}", prefix.display());
    if prefix.exists() {
        fs::remove_dir_all(&prefix)?;
    }
    let spec = format!("{package}=={version}");
    let command = || Command::new(installer);
    if installer.ends_with("pixi") {
        run(command().args(["init", "--channel", "conda-forge"]).arg(&prefix))?;
        run(command().args(["add", &spec, "--manifest-path"]).arg(prefix.join("pixi.toml")))?;
    } else {
        let channel = ["--override-channels", "--channel", "conda-forge"];
        run(command().args(["create", "--yes", &spec]).args(channel).arg("--prefix").arg(&prefix))?;
    }
    let binary =
        binary(&prefix, program).with_context(|| format!("{package} lacks {}", program.name()))?;
    fs::write(prefix.join(MARKER), "")?;
    Ok(binary)
}

fn prefix(cache: &Path, program: Program) -> PathBuf {
    let (package, version) = package(program);
    cache.join(format!("conda-{package}-{version}"))
}

fn binary(prefix: &Path, program: Program) -> Option<PathBuf> {
    let places = ["bin", ".pixi/envs/default/bin"].map(|bin| prefix.join(bin).join(program.name()));
    places.into_iter().find(|path| path.exists())
}

/// The installer's own output is shown only if it fails.
fn run(command: &mut Command) -> Result<()> {
    let Output { status, stdout, stderr } = command.stdin(Stdio::null()).output()?;
    let said = [stdout, stderr].concat();
    ensure!(status.success(), "it ended with {status}:\n{}", String::from_utf8_lossy(&said));
    Ok(())
}
