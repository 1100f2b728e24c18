//! Identifies callers. A client certificate must have a tenant's cluster key as its common name,
//! and be signed by that tenant's CA.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use data_encoding::BASE64;
use kube::{Client, Config};
use mc_core::certificate::Certificate;
use mc_runtime::cache::Cache;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig, SignatureScheme,
};
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use super::Cli;
use crate::api::Authorities;

pub(super) struct Callers {
    published: Cache<Authorities>,
    also_required: Option<Vec<u8>>,
}

impl Callers {
    pub(super) fn new(
        published: Cache<Authorities>,
        client_ca_file: Option<&Path>,
    ) -> Result<Self> {
        Ok(Self { published, also_required: client_ca_file.map(read).transpose()? })
    }

    /// The cluster key of the caller that presented `chain`. It is checked on every request, since
    /// a connection can outlast its tenant.
    pub(super) fn identify(&self, chain: &[CertificateDer<'_>]) -> Result<String> {
        let (leaf, intermediates) =
            chain.split_first().context("a client certificate is needed")?;
        let name = Certificate::from_der(leaf.to_vec())
            .and_then(|leaf| leaf.common_name)
            .unwrap_or_default();
        let published = self.published.all()?;
        let own =
            published.first().and_then(|all| all.data.get(&name)).map_or(&[][..], String::as_bytes);
        for pem in [own].into_iter().chain(self.also_required.as_deref()) {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
            let verifier =
                WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider()).build();
            // An unknown tenant and a bad signature get the same error, so that a caller cannot
            // find out which tenants exist.
            ensure!(
                verifier.is_ok_and(|verifier| verifier
                    .verify_client_cert(leaf, intermediates, UnixTime::now())
                    .is_ok()),
                "the client certificate must have a tenant's cluster key as its common name, not {name:?}, and be signed by the CA in that tenant's kubeconfig"
            );
        }
        Ok(name)
    }
}

pub(super) fn acceptor(cli: &Cli) -> Result<TlsAcceptor> {
    let (chain, key) = match (&cli.tls_cert_file, &cli.tls_private_key_file) {
        (Some(chain), Some(key)) => (read(chain)?, read(key)?),
        _ => self_signed(cli.cert_dir.as_deref())?,
    };
    let key = PrivateKeyDer::from_pem_slice(&key).ok().context("the serving key is no PEM key")?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(Arc::new(AnyKeyHolder(provider())))
        .with_single_cert(CertificateDer::pem_slice_iter(&chain).flatten().collect(), key)
        .context("cannot use the serving certificate")?;
    Ok(Arc::new(config).into())
}

/// A client of this node's kubelet. Upstream's manifest mounts empty files to say that there is none.
pub(super) fn kubelet(cli: &Cli) -> Result<Option<Client>> {
    let (Some(certificate), Some(key)) = (&cli.kubelet_client_certificate, &cli.kubelet_client_key)
    else {
        return Ok(None);
    };
    let certificate = read(certificate)?;
    if certificate.is_empty() {
        return Ok(None);
    }
    let mut config = Config::new(format!("https://127.0.0.1:{}", cli.kubelet_port).parse()?);
    // A kubelet's certificate is seldom signed by anybody, and never for loopback.
    (config.accept_invalid_certs, config.root_cert, config.default_retry) =
        (true, Some(Vec::new()), false);
    config.auth_info.client_certificate_data = Some(BASE64.encode(&certificate));
    config.auth_info.client_key_data = Some(BASE64.encode(&read(key)?).into());
    Ok(Some(config.try_into().context("cannot use the kubelet client certificate")?))
}

fn self_signed(folder: Option<&Path>) -> Result<(Vec<u8>, Vec<u8>)> {
    let files = folder.map(|folder| [folder.join("vn.crt"), folder.join("vn.key")]);
    if let Some([chain, key]) =
        files.as_ref().filter(|files| files.iter().all(|file| file.exists()))
    {
        return Ok((read(chain)?, read(key)?));
    }
    let made = rcgen::generate_simple_self_signed([super::NAME.to_owned()])?;
    let made = [made.cert.pem(), made.signing_key.serialize_pem()].map(String::into_bytes);
    for (file, pem) in files.iter().flatten().zip(&made) {
        let opened =
            std::fs::File::options().create(true).write(true).truncate(true).mode(0o600).open(file);
        if let Err(error) = opened.and_then(|mut file| file.write_all(pem)) {
            warn!(file = %file.display(), %error, "cannot keep the certificate; the next run makes another");
        }
    }
    Ok(made.into())
}

fn read(file: &Path) -> Result<Vec<u8>> {
    std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// Makes the handshake prove only that the caller holds its certificate's key. The CA depends on
/// the certificate's name, so [`Callers::identify`] checks the chain later.
#[derive(Debug)]
struct AnyKeyHolder(Arc<CryptoProvider>);

impl ClientCertVerifier for AnyKeyHolder {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.0.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.0.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
