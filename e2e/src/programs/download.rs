//! Installs a program from its official release, checked against the published SHA-256.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use data_encoding::HEXLOWER;
use flate2::read::GzDecoder;
use sha2::{Digest, Sha256};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use super::{HELM, KUBERNETES, OLDER_KUBERNETES, PREVIOUS_KUBERNETES, Program, TRAEFIK};

const ETCD: &str = "3.5.16";

/// Where the releases are published.
pub(super) struct Sites {
    pub kubernetes: String,
    pub etcd: String,
    pub helm: String,
    pub traefik: String,
    pub proxy: Option<ureq::Proxy>,
}

impl Sites {
    pub(super) fn official() -> Self {
        Self {
            kubernetes: "https://dl.k8s.io/release".to_owned(),
            etcd: "https://github.com/etcd-io/etcd/releases/download".to_owned(),
            helm: "https://get.helm.sh".to_owned(),
            traefik: "https://github.com/traefik/traefik/releases/download".to_owned(),
            proxy: ureq::Proxy::try_from_env(),
        }
    }

    /// The URLs of `program`'s file and of the checksums that cover it.
    fn urls(&self, program: Program) -> Result<(String, String)> {
        let (os, arch) = platform()?;
        let beside = |file: String, suffix| (file.clone(), file + suffix);
        Ok(match program {
            Program::Helm => {
                beside(format!("{}/helm-v{HELM}-{os}-{arch}.tar.gz", self.helm), ".sha256sum")
            }
            Program::Traefik => {
                let stem = format!("{}/v{TRAEFIK}/traefik_v{TRAEFIK}", self.traefik);
                (format!("{stem}_{os}_{arch}.tar.gz"), format!("{stem}_checksums.txt"))
            }
            Program::CoreDns => bail!("no download of it is known"),
            Program::Etcd | Program::Etcdctl if os == "linux" => {
                let folder = format!("{}/v{ETCD}", self.etcd);
                (
                    format!("{folder}/etcd-v{ETCD}-{os}-{arch}.tar.gz"),
                    format!("{folder}/SHA256SUMS"),
                )
            }
            _ if os == "linux" || program == Program::Kubectl => {
                let folder = format!("{}/v{}/bin/{os}/{arch}", self.kubernetes, version(program));
                beside(format!("{folder}/{}", program.name()), ".sha256")
            }
            _ => bail!("a control plane can be downloaded only for Linux"),
        })
    }
}

pub(super) fn platform() -> Result<(&'static str, &'static str)> {
    Ok(match (std::env::consts::OS, std::env::consts::ARCH) {
        ("linux", "x86_64") => ("linux", "amd64"),
        ("linux", "aarch64") => ("linux", "arm64"),
        ("macos", "x86_64") => ("darwin", "amd64"),
        ("macos", "aarch64") => ("darwin", "arm64"),
        (os, arch) => bail!("no release is known for {os} on {arch}"),
    })
}

pub(super) fn destination(cache: &Path, program: Program) -> PathBuf {
    cache.join(format!("{}-{}", program.name(), version(program))).join(program.name())
}

fn version(program: Program) -> &'static str {
    match program {
        Program::Etcd | Program::Etcdctl => ETCD,
        Program::Helm => HELM,
        Program::Traefik => TRAEFIK,
        Program::OlderApiServer => OLDER_KUBERNETES,
        Program::PreviousApiServer | Program::PreviousControllerManager => PREVIOUS_KUBERNETES,
        _ => KUBERNETES,
    }
}

pub(super) fn install(sites: &Sites, cache: &Path, program: Program) -> Result<PathBuf> {
    let (url, sums_url) = sites.urls(program)?;
    let file_name = url.rsplit('/').next().unwrap_or_default();
    let agent = agent(sites);
    let sums = agent.get(&sums_url).call().and_then(|mut reply| reply.body_mut().read_to_string());
    let sums = sums.with_context(|| format!("cannot get {sums_url}"))?;
    let expected =
        checksum(&sums, file_name).with_context(|| format!("{sums_url} lacks {file_name}"))?;

    let mut file = tempfile::tempfile_in(cache)?;
    let actual = fetch(&agent, &url, &mut file).with_context(|| format!("cannot get {url}"))?;
    ensure!(actual == expected, "{url} has the SHA-256 {actual}, not the published {expected}");
    file.rewind()?;

    // Only a whole, checked program ever has the final name.
    let mut binary = tempfile::NamedTempFile::new_in(cache)?;
    if file_name.ends_with(".tar.gz") {
        extract(file, program.name(), binary.as_file_mut())?;
    } else {
        io::copy(&mut file, &mut binary)?;
    }
    binary.as_file().set_permissions(Permissions::from_mode(0o755))?;
    let destination = destination(cache, program);
    fs::create_dir_all(destination.parent().unwrap_or(cache))?;
    binary.persist(&destination)?;
    Ok(destination)
}

fn agent(sites: &Sites) -> Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(
            Arc::new(rustls::crypto::aws_lc_rs::default_provider()),
        );
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(sites.proxy.clone())
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_recv_response(Some(Duration::from_secs(1800)));
    config.build().new_agent()
}

/// Reads either a bare hash or the output of `sha256sum`.
fn checksum<'a>(sums: &'a str, file_name: &str) -> Option<&'a str> {
    sums.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [hash] => Some(hash),
        [hash, name] if name.trim_start_matches('*') == file_name => Some(hash),
        _ => None,
    })
}

/// Returns the SHA-256 of what it wrote.
fn fetch(agent: &Agent, url: &str, file: &mut File) -> Result<String> {
    let body = agent.get(url).call()?.into_body();
    let total = body.content_length().unwrap_or(u64::MAX);
    let (mut reader, mut hash) = (body.into_reader(), Sha256::new());
    let (mut buffer, mut done, mut tenths) = (vec![0; 1 << 16], 0, 0);
    eprint!("Downloading {url} ");
    while let count @ 1.. = reader.read(&mut buffer)? {
        hash.update(&buffer[..count]);
        file.write_all(&buffer[..count])?;
        done += count as u64;
        if done * 10 / total.max(1) > tenths {
            tenths = done * 10 / total.max(1);
            eprint!("{}% ", tenths * 10);
        }
    }
    eprintln!();
    Ok(HEXLOWER.encode(&hash.finalize()))
}

fn extract(archive: File, name: &str, into: &mut File) -> Result<()> {
    for entry in tar::Archive::new(GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.path()?.ends_with(name) {
            return Ok(io::copy(&mut entry, into).map(drop)?);
        }
    }
    bail!("the archive holds no {name}")
}
