//! Issues and renews the webhook certificate. Its Secret holds all the state, so any replica can
//! take the next step.
//!
//! A certificate is its own CA. It is renewed in two steps, so that no call fails: its successor
//! joins the bundle, and takes over once every configuration has had that bundle for a while.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::Context;
use k8s_openapi::ByteString;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use mc_core::ObjectKey;
use mc_core::certificate::Certificate;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde::Deserialize;

use crate::cache::{Meta, Projection};

const LIFETIME: SignedDuration = SignedDuration::from_hours(90 * 24);

/// Allows for an API server whose clock is behind.
const BACKDATING: SignedDuration = SignedDuration::from_hours(1);

// The first three names are Knative's, so its webhooks can share the Secret with ours.
const KEY: &str = "server-key.pem";
const CERTIFICATE: &str = "server-cert.pem";
const BUNDLE: &str = "ca-cert.pem";
const NEXT_KEY: &str = "next-key.v1.pem";
const NEXT_CERTIFICATE: &str = "next-cert.v1.pem";

/// The Secret's data.
#[derive(Clone, Default, PartialEq, Deserialize)]
pub(super) struct Keys {
    #[serde(default)]
    data: BTreeMap<String, ByteString>,
}

impl Projection for Keys {
    type Body = Self;
    type Index = ObjectKey;

    fn project(_: Meta, keys: Self) -> anyhow::Result<Self> {
        Ok(keys)
    }
}

/// A merge patch to the Secret's data.
pub(super) type Update = BTreeMap<&'static str, Option<ByteString>>;

impl Keys {
    /// The CA bundle that the API server should trust.
    pub(super) fn bundle(&self) -> &[u8] {
        self.get(BUNDLE)
    }

    /// The key to serve `host` with, if the Secret has one that will do.
    pub(super) fn serving(&self, host: &str, now: Timestamp) -> Option<CertifiedKey> {
        self.pair(KEY, CERTIFICATE, host, now).map(|(key, _)| key)
    }

    /// The next step, if one is due. `trusted` says that the API server knows the bundle.
    pub(super) fn step(
        &self,
        host: &str,
        trusted: bool,
        now: Timestamp,
    ) -> anyhow::Result<Option<Update>> {
        let current = self.pair(KEY, CERTIFICATE, host, now);
        let has_successor = self.pair(NEXT_KEY, NEXT_CERTIFICATE, host, now).is_some();
        if has_successor {
            let moved = |name| Some(ByteString(self.get(name).to_vec()));
            let promotion = [(KEY, moved(NEXT_KEY)), (CERTIFICATE, moved(NEXT_CERTIFICATE))];
            let update = promotion.into_iter().chain([(NEXT_KEY, None), (NEXT_CERTIFICATE, None)]);
            return Ok((trusted || current.is_none()).then(|| update.collect()));
        }
        let places = match current {
            Some((_, current)) if !is_old(&current, now) => return Ok(None),
            Some(_) => [NEXT_KEY, NEXT_CERTIFICATE],
            None => [KEY, CERTIFICATE],
        };
        let [key, certificate] = issue(host, now).context("cannot make a certificate")?;
        // Pods that have not seen the change, the replaced controller's too, need the old CAs.
        let alive = Certificate::all_in(self.bundle()).filter(|old| old.not_after > now);
        let bundle = alive.map(|old| old.to_pem()).chain([certificate.clone()]).collect();
        let update = [(places[0], key), (places[1], certificate), (BUNDLE, bundle)];
        Ok(Some(update.map(|(name, pem)| (name, Some(ByteString(pem.into_bytes())))).into()))
    }

    fn pair(
        &self,
        key: &str,
        certificate: &str,
        host: &str,
        now: Timestamp,
    ) -> Option<(CertifiedKey, Certificate)> {
        Certificate::all_in(self.bundle()).next()?;
        let leaf = Certificate::all_in(self.get(certificate)).next()?;
        let chain = CertificateDer::pem_slice_iter(self.get(certificate)).flatten().collect();
        let key = PrivateKeyDer::from_pem_slice(self.get(key)).ok()?;
        let key = CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()).ok()?;
        let fits = leaf.not_after > now && leaf.dns_names.iter().any(|name| name == host);
        fits.then_some((key, leaf))
    }

    fn get(&self, name: &str) -> &[u8] {
        self.data.get(name).map_or(&[], |value| &value.0)
    }
}

/// Whether less than a third of the certificate's lifetime is left. Knative renews on the last day
/// of seven, so where both run we renew first.
fn is_old(certificate: &Certificate, now: Timestamp) -> bool {
    let life = certificate.not_after.duration_since(certificate.not_before);
    certificate.not_after.duration_since(now) < life / 3
}

fn issue(host: &str, now: Timestamp) -> Result<[String; 2], rcgen::Error> {
    let mut params = CertificateParams::new([host.to_owned()])?;
    params.distinguished_name.push(DnType::CommonName, "mc-operators webhook");
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.not_before = SystemTime::from(now - BACKDATING).into();
    params.not_after = SystemTime::from(now + LIFETIME).into();
    let key = KeyPair::generate()?;
    Ok([key.serialize_pem(), params.self_signed(&key)?.pem()])
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "hook.system.svc";

    fn day(number: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + number * 86_400).unwrap()
    }

    /// Takes the step that is due, and returns whether there was one.
    fn step(keys: &mut Keys, trusted: bool, on: i64) -> bool {
        let Some(update) = keys.step(HOST, trusted, day(on)).unwrap() else { return false };
        for (name, value) in update {
            match value {
                Some(value) => keys.data.insert(name.to_owned(), value),
                None => keys.data.remove(name),
            };
        }
        true
    }

    fn served(keys: &Keys, on: i64) -> Vec<u8> {
        keys.serving(HOST, day(on)).unwrap().cert[0].to_vec()
    }

    fn bundled(keys: &Keys) -> Vec<Vec<u8>> {
        Certificate::all_in(keys.bundle()).map(|certificate| certificate.der).collect()
    }

    #[test]
    fn a_successor_is_trusted_before_it_serves() {
        let mut keys = Keys::default();
        assert!(step(&mut keys, false, 0));
        let first = served(&keys, 0);
        assert!(!step(&mut keys, true, 59));

        assert!(step(&mut keys, true, 61));
        assert!(!step(&mut keys, false, 61));
        assert_eq!(served(&keys, 61), first);

        assert!(step(&mut keys, true, 61));
        let second = served(&keys, 61);
        assert_eq!(bundled(&keys), [first, second.clone()]);
        assert_eq!((keys.data.len(), step(&mut keys, true, 62)), (3, false));

        assert!(step(&mut keys, true, 125));
        assert_eq!((bundled(&keys).len(), &bundled(&keys)[0]), (2, &second));
    }

    #[test]
    fn what_cannot_serve_is_replaced_at_once() {
        let mut good = Keys::default();
        step(&mut good, false, 0);
        let [other_key, other_certificate] = issue("other.system.svc", day(0)).unwrap();
        for (on, damage) in [
            (91, vec![]),
            (1, vec![(KEY, other_key.clone())]),
            (1, vec![(KEY, other_key), (CERTIFICATE, other_certificate)]),
            (1, vec![(CERTIFICATE, "junk".to_owned())]),
            (1, vec![(BUNDLE, String::new())]),
        ] {
            let mut keys = good.clone();
            for (name, pem) in damage {
                keys.data.insert(name.to_owned(), ByteString(pem.into_bytes()));
            }
            assert!(keys.serving(HOST, day(on)).is_none());
            assert!(step(&mut keys, false, on));
            assert!(bundled(&keys).contains(&served(&keys, on)));
        }
    }
}
