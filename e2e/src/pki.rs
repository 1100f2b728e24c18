use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// A certificate authority.
#[derive(Clone)]
pub struct Authority(Arc<CertifiedIssuer<'static, KeyPair>>);

/// A certificate and its key, in PEM.
#[derive(Clone)]
#[expect(missing_docs, reason = "they are just those")]
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    /// Creates a self-signed CA.
    pub fn new(name: &str) -> Result<Self> {
        let mut params = named(&format!("{name}-ca"), &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?.into()))
    }

    /// Its own certificate.
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for a client called `name`, or for a server at `hosts`.
    pub fn issue(&self, name: &str, hosts: &[&str]) -> Result<Issued> {
        let key = KeyPair::generate()?;
        Ok(Issued {
            certificate: named(name, hosts)?.signed_by(&key, &*self.0)?.pem(),
            key: key.serialize_pem(),
        })
    }
}

fn named(name: &str, hosts: &[&str]) -> Result<CertificateParams> {
    let mut params =
        CertificateParams::new(Vec::from_iter(hosts.iter().map(|&host| host.to_owned())))?;
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}
