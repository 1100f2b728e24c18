//! A control plane's keys and certificates, as the files of one Secret.
//!
//! The CA is renewed with the key that it has, so whatever trusts it goes on working. etcd and the
//! front proxy each trust one self-signed certificate, since the tenant can have the CA sign anything.

use std::collections::BTreeMap;
use std::time::SystemTime;

use data_encoding::BASE64;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use mc_core::certificate::Certificate;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, Error, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde_json::{Value, json};

use crate::conversion::names::API_SERVER;
use crate::json::Json;

/// The files that a snapshot keeps. All others can be made from them.
pub(crate) const ROOTS: [&str; 3] = ["ca.crt", "ca.key", "sa.key"];

const CA_LIFETIME: SignedDuration = SignedDuration::from_hours(10 * 365 * 24);

/// Allows for a node whose clock is behind.
const BACKDATING: SignedDuration = SignedDuration::from_hours(1);

/// PEM files by name. It has no `Debug`, since some are keys.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Pki(pub BTreeMap<String, String>);

struct Leaf {
    file: &'static str,
    common_name: String,
    group: Option<&'static str>,
    /// The names that it serves under, if it is not only a client's.
    hosts: Vec<String>,
    is_self_signed: bool,
}

impl Pki {
    pub(crate) fn of(secret: &Value) -> Self {
        let decode = |(name, data): (&String, &Value)| {
            let bytes = BASE64.decode(data.as_str()?.as_bytes()).ok()?;
            Some((name.clone(), String::from_utf8(bytes).ok()?))
        };
        Self(secret.entries("data").filter_map(decode).collect())
    }

    /// The `data` of its Secret.
    pub(crate) fn data(&self) -> Value {
        self.0.keys().map(|name| (name, self.base64(name))).collect()
    }

    pub(crate) fn get(&self, file: &str) -> &str {
        self.0.get(file).map_or("", String::as_str)
    }

    pub(crate) fn base64(&self, file: &str) -> String {
        BASE64.encode(self.get(file).as_bytes())
    }

    /// The `user` of a kubeconfig that has the certificate `name`.
    pub(crate) fn user(&self, name: &str) -> Value {
        json!({
            "client-certificate-data": self.base64(&format!("{name}.crt")),
            "client-key-data": self.base64(&format!("{name}.key")),
        })
    }

    pub(crate) fn certificate(&self, name: &str) -> Option<Certificate> {
        Certificate::all_in(self.get(&format!("{name}.crt")).as_bytes()).next()
    }

    /// Makes what is missing, and replaces each certificate that is in the last third of its life.
    pub(super) fn renew(
        &mut self,
        (cluster_key, domain): (&str, &str),
        lifetime: SignedDuration,
        now: Timestamp,
    ) -> Result<(), Error> {
        let token_key = self.key_or_new("sa")?;
        self.0.insert("sa.pub".to_owned(), token_key.public_key_pem());

        let is_new = self.key("ca").is_none();
        let (key, mut params) = (self.key_or_new("ca")?, params("kubernetes", CA_LIFETIME, now));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        if is_new || self.current("ca", now).is_none() {
            self.0.insert("ca.crt".to_owned(), params.self_signed(&key)?.pem());
        }
        let issuer = Issuer::new(params, key);

        for leaf in leaves(cluster_key, domain) {
            let fits = |it: Certificate| {
                it.dns_names == leaf.hosts && it.common_name.as_ref() == Some(&leaf.common_name)
            };
            if is_new || !self.current(leaf.file, now).is_some_and(fits) {
                let key = KeyPair::generate()?;
                let params = leaf.params(lifetime, now)?;
                let signed = match leaf.is_self_signed {
                    true => params.self_signed(&key)?,
                    false => params.signed_by(&key, &issuer)?,
                };
                self.0.insert(format!("{}.crt", leaf.file), signed.pem());
                self.0.insert(format!("{}.key", leaf.file), key.serialize_pem());
            }
        }
        Ok(())
    }

    fn key(&self, name: &str) -> Option<KeyPair> {
        KeyPair::from_pem(self.get(&format!("{name}.key"))).ok()
    }

    fn key_or_new(&mut self, name: &str) -> Result<KeyPair, Error> {
        if let Some(key) = self.key(name) {
            return Ok(key);
        }
        let key = KeyPair::generate()?;
        self.0.insert(format!("{name}.key"), key.serialize_pem());
        Ok(key)
    }

    /// The certificate `name`, if it has its key and need not be renewed yet.
    fn current(&self, name: &str, now: Timestamp) -> Option<Certificate> {
        self.certificate(name).filter(|it| {
            let life = it.not_after.duration_since(it.not_before);
            it.not_after.duration_since(now) > life / 3
                && !self.get(&format!("{name}.key")).is_empty()
        })
    }
}

impl Leaf {
    fn params(&self, lifetime: SignedDuration, now: Timestamp) -> Result<CertificateParams, Error> {
        let mut params = params(&self.common_name, lifetime, now);
        self.group.inspect(|it| params.distinguished_name.push(DnType::OrganizationName, *it));
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![ClientAuth];
        if !self.hosts.is_empty() {
            let hosts = [&self.hosts[..], &["127.0.0.1".to_owned()]].concat();
            params.subject_alt_names = CertificateParams::new(hosts)?.subject_alt_names;
            params.extended_key_usages.push(ServerAuth);
        }
        Ok(params)
    }
}

fn leaves(cluster_key: &str, domain: &str) -> [Leaf; 6] {
    let client = |file, name: &str| Leaf {
        file,
        common_name: name.to_owned(),
        group: None,
        hosts: Vec::new(),
        is_self_signed: false,
    };
    let hosts = vec![
        "kubernetes".to_owned(),
        "kubernetes.default".to_owned(),
        "kubernetes.default.svc".to_owned(),
        format!("kubernetes.default.svc.{domain}"),
        format!("{API_SERVER}.{cluster_key}.svc"),
        "localhost".to_owned(),
    ];
    [
        Leaf { hosts, ..client("apiserver", "kube-apiserver") },
        Leaf { group: Some("system:masters"), ..client("admin", "kubernetes-admin") },
        client("controller-manager", "system:kube-controller-manager"),
        // vn-agent knows a tenant by this name.
        client("kubelet-client", cluster_key),
        Leaf { is_self_signed: true, ..client("front-proxy", "front-proxy-client") },
        Leaf {
            is_self_signed: true,
            hosts: vec!["localhost".to_owned()],
            ..client("etcd", "etcd")
        },
    ]
}

fn params(common_name: &str, lifetime: SignedDuration, now: Timestamp) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.not_before = SystemTime::from(now - BACKDATING).into();
    params.not_after = SystemTime::from(now + lifetime).into();
    params
}
