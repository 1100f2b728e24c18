//! Identifies callers. A client certificate must have a tenant's cluster key as its common name,
//! and be signed by that tenant's CA.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mc_core::certificate::Certificate;
use mc_runtime::cache::Cache;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use super::reload::Current;
use crate::api::Authorities;
use crate::client_certificates::{self, is_signed_by};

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
        let leaf = chain.first().context("a client certificate is needed")?;
        let name = Certificate::from_der(leaf.to_vec())
            .and_then(|leaf| leaf.common_name)
            .unwrap_or_default();
        let published = self.published.all()?;
        let own = published.first().and_then(|all| all.data.get(&name)).map_or("", |pem| pem);
        let also_required = self.also_required.as_ref().map(|roots| Arc::clone(&roots.borrow()));
        for roots in [client_certificates::roots(own)].into_iter().chain(also_required) {
            // An unknown tenant and a bad signature get the same error, so that a caller cannot
            // find out which tenants exist.
            ensure!(
                is_signed_by(chain, roots),
                "the client certificate must have a tenant's cluster key as its common name, not {name:?}, and be signed by the CA in that tenant's kubeconfig"
            );
        }
        Ok(name)
    }
}

pub(super) fn acceptor(key: Current<Arc<CertifiedKey>>) -> Result<TlsAcceptor> {
    client_certificates::acceptor(ServingKey(key))
}

/// Gives each handshake the newest key.
#[derive(Debug)]
struct ServingKey(Current<Arc<CertifiedKey>>);

impl ResolvesServerCert for ServingKey {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.0.borrow()))
    }
}
