//! The Secrets and Services that Ingresses refer to, shrunk to what is read of them.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mc_core::ObjectKey;
use mc_core::certificate::{BYTE_ORDER_MARK, Certificate};
use mc_runtime::cache::{Meta, Projection};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;
use rustls::{Error, InconsistentKeys};
use serde::Deserialize;

use crate::api::{CERTIFICATE_LABEL, Strings, limits};
use crate::digest::digest;

/// A Secret that a `tls` entry names. Its key is not kept.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TlsSecret {
    pub uid: String,
    pub certificate_uid: String,
    /// The digest of the Secret's data.
    pub digest: u64,
    /// The size of the Secret's data, in bytes.
    pub size: usize,
    /// The DNS names of its certificate, or why it has no certificate that can be served.
    pub dns_names: Result<Vec<String>, &'static str>,
}

#[derive(Deserialize)]
pub(crate) struct SecretBody {
    #[serde(default)]
    pub data: BTreeMap<String, ByteString>,
    #[serde(rename = "type")]
    pub type_: Option<String>,
}

impl SecretBody {
    pub(crate) fn digest(&self) -> u64 {
        digest(Vec::from_iter(self.data.iter().map(|(name, value)| (name, &value.0))))
    }

    fn dns_names(&self) -> Result<Vec<String>, &'static str> {
        let file = |name| self.data.get(name).map_or(&[][..], |value| &value.0);
        // After a byte order mark, Go's PEM parser, and so Istio, would miss the first block.
        if ["tls.crt", "tls.key"].iter().any(|name| file(*name).starts_with(BYTE_ORDER_MARK)) {
            return Err("has a byte order mark in tls.crt or tls.key; save them without");
        }
        let leaf = Certificate::all_in(file("tls.crt"))
            .next()
            .ok_or("has no PEM certificate in tls.crt")?;
        if leaf.dns_names.len() > limits::HOSTS {
            return Err("has a certificate with more names than an Ingress may have hosts");
        }
        let key = PrivateKeyDer::from_pem_slice(file("tls.key"))
            .map_err(|_| "has no PEM key in tls.key")?;
        // Only a key mismatch is an error: Envoy serves some keys that rustls cannot read.
        match CertifiedKey::from_der(vec![leaf.der.into()], key, &aws_lc_rs::default_provider()) {
            Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
                Err("has a tls.key that does not belong to its tls.crt")
            }
            _ => Ok(leaf.dns_names),
        }
    }
}

impl Projection for TlsSecret {
    type Body = SecretBody;
    type Index = ObjectKey;

    fn project(mut meta: Meta, secret: SecretBody) -> anyhow::Result<Self> {
        Ok(Self {
            uid: meta.uid,
            certificate_uid: meta.labels.remove(CERTIFICATE_LABEL).unwrap_or_default(),
            digest: secret.digest(),
            size: secret.data.values().map(|file| file.0.len()).sum(),
            dns_names: secret.dns_names(),
        })
    }
}

/// A gateway's Service, or a backend's whose port is given by name.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Service {
    #[serde(skip)]
    pub labels: Strings,
    pub selector: Strings,
    pub ports: Vec<ServicePort>,
    pub ip_families: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ServicePort {
    #[serde(default)]
    pub name: String,
    pub port: i32,
    pub target_port: Option<IntOrString>,
    pub protocol: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct ServiceBody {
    #[serde(default)]
    spec: Service,
}

impl Projection for Service {
    type Body = ServiceBody;
    type Index = ObjectKey;

    fn project(meta: Meta, body: ServiceBody) -> anyhow::Result<Self> {
        let mut service = Self { labels: meta.labels, ..body.spec };
        // Keep only TCP ports, since a gateway may serve HTTP/3 over UDP on its HTTPS port number.
        service
            .ports
            .retain(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"));
        Ok(service)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_needs_its_own_key() {
        let names = ["b.test".to_owned(), "*.a.test".to_owned()];
        let made = rcgen::generate_simple_self_signed(names.clone()).unwrap();
        let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
        let read = |certificate: &str, key: &str| {
            let files = [("tls.crt", certificate), ("tls.key", key)];
            let data = files.map(|(name, pem)| (name.to_owned(), ByteString(pem.into()))).into();
            SecretBody { data, type_: None }.dns_names()
        };
        assert_eq!(read(&certificate, &key).unwrap(), names);
        assert_eq!(
            read(&format!("subject\n{certificate}").replace('\n', "\r\n"), &key).unwrap(),
            names
        );
        assert!(read("junk", &key).unwrap_err().contains("tls.crt"));
        assert!(read(&certificate, "").unwrap_err().contains("tls.key"));
        let other = rcgen::KeyPair::generate().unwrap().serialize_pem();
        assert!(read(&certificate, &other).unwrap_err().contains("does not belong"));
    }
}
