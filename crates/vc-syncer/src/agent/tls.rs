//! Identifies callers. A client certificate must have a tenant's cluster key as its common name,
//! and be signed by that tenant's CA.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mc_core::certificate::Certificate;
use mc_runtime::cache::Cache;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig, SignatureScheme,
};
use tokio_rustls::TlsAcceptor;

use super::reload::Current;
use crate::api::Authorities;

pub(super) struct Callers {
    published: Cache<Authorities>,
    also_required: Option<Current<Arc<RootCertStore>>>,
}

impl Callers {
    pub(super) fn new(
        published: Cache<Authorities>,
        also_required: Option<Current<Arc<RootCertStore>>>,
    ) -> Self {
        Self { published, also_required }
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
        let mut own_roots = RootCertStore::empty();
        own_roots.add_parsable_certificates(CertificateDer::pem_slice_iter(own).flatten());
        let also_required = self.also_required.as_ref().map(|roots| Arc::clone(&roots.borrow()));
        for roots in [Arc::new(own_roots)].into_iter().chain(also_required) {
            let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider()).build();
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

pub(super) fn acceptor(key: Current<Arc<CertifiedKey>>) -> Result<TlsAcceptor> {
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(Arc::new(AnyKeyHolder(provider())))
        .with_cert_resolver(Arc::new(ServingKey(key)));
    Ok(Arc::new(config).into())
}

/// Gives each handshake the newest key.
#[derive(Debug)]
struct ServingKey(Current<Arc<CertifiedKey>>);

impl ResolvesServerCert for ServingKey {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.0.borrow()))
    }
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
