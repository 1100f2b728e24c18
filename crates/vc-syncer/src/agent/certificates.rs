//! The certificates that the flags name: the serving pair, the kubelet client pair and the CAs.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use data_encoding::BASE64;
use kube::{Client, Config};
use rustls::RootCertStore;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use tokio::sync::watch;
use tracing::warn;

use super::Cli;
use super::reload::{Current, Files};

pub(super) fn serving(cli: &Cli) -> Result<Current<Arc<CertifiedKey>>> {
    if let (Some(chain), Some(key)) = (&cli.tls_cert_file, &cli.tls_private_key_file) {
        return follow([chain.clone(), key.clone()], key_pair);
    }
    let kept = cli.cert_dir.as_ref().map(|folder| [folder.join("vn.crt"), folder.join("vn.key")]);
    if let Some(paths) = kept.as_ref().filter(|paths| paths.iter().all(|path| path.exists())) {
        return follow(paths.clone(), key_pair);
    }
    let made = rcgen::generate_simple_self_signed([super::NAME.to_owned()])?;
    let made = [made.cert.pem(), made.signing_key.serialize_pem()];
    let first = key_pair(made.each_ref().map(String::as_bytes))?;
    let Some(paths) = kept else { return Ok(watch::channel(first).1) };
    paths.iter().zip(&made).for_each(|(path, pem)| keep(path, pem));
    Ok(Files::read(paths).follow(first, key_pair))
}

/// A client of this node's kubelet. Upstream's manifest mounts empty files to say that there is
/// none. A file that is emptied later is taken for half-written.
pub(super) fn kubelet(cli: &Cli) -> Result<Current<Option<Client>>> {
    let (Some(chain), Some(key)) = (&cli.kubelet_client_certificate, &cli.kubelet_client_key)
    else {
        return Ok(watch::channel(None).1);
    };
    let (files, port) = (Files::read([chain.clone(), key.clone()]), cli.kubelet_port);
    let parse = move |pair: [&[u8]; 2]| kubelet_client(port, pair).map(Some);
    let first = if files.is_first_empty() { None } else { files.parse(parse)? };
    Ok(files.follow(first, parse))
}

/// The CAs of `--client-ca-file`.
pub(super) fn client_authorities(cli: &Cli) -> Result<Option<Current<Arc<RootCertStore>>>> {
    cli.client_ca_file.clone().map(|path| follow([path], authorities)).transpose()
}

fn follow<T: Send + Sync + 'static, const N: usize>(
    paths: [PathBuf; N],
    parse: fn([&[u8]; N]) -> Result<T>,
) -> Result<Current<T>> {
    let files = Files::read(paths);
    let first = files.parse(parse)?;
    Ok(files.follow(first, parse))
}

/// The parser's errors are left out here and below, since they can quote a key.
fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    all.ok().filter(|all| !all.is_empty()).context("a PEM certificate is missing or cut short")
}

fn key_pair([chain, key]: [&[u8]; 2]) -> Result<Arc<CertifiedKey>> {
    let chain = certificates(chain)?;
    let key = PrivateKeyDer::from_pem_slice(key).ok().context("the key is no PEM key")?;
    let pair = CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider());
    Ok(Arc::new(pair.context("they are not a certificate and its key")?))
}

fn authorities([pem]: [&[u8]; 1]) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(pem)?);
    ensure!(!roots.is_empty(), "it has no valid certificate");
    Ok(Arc::new(roots))
}

/// A new client has no connections, so none goes on under the earlier certificate.
fn kubelet_client(port: u16, [chain, key]: [&[u8]; 2]) -> Result<Client> {
    key_pair([chain, key])?;
    let mut config = Config::new(format!("https://127.0.0.1:{port}").parse()?);
    // A kubelet's certificate is seldom signed by anybody, and never for loopback.
    (config.accept_invalid_certs, config.root_cert, config.default_retry) =
        (true, Some(Vec::new()), false);
    config.auth_info.client_certificate_data = Some(BASE64.encode(chain));
    config.auth_info.client_key_data = Some(BASE64.encode(key).into());
    Ok(config.try_into()?)
}

fn keep(path: &Path, pem: &str) {
    let opened =
        std::fs::File::options().create(true).write(true).truncate(true).mode(0o600).open(path);
    if let Err(error) = opened.and_then(|mut file| file.write_all(pem.as_bytes())) {
        warn!(file = %path.display(), %error, "cannot keep the certificate; the next run makes another");
    }
}
