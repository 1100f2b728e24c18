//! The names of children.

use data_encoding::HEXLOWER;
use mc_core::ObjectKey;
use mc_core::names::is_dns_label;
use md5::{Digest, Md5};

pub(crate) const WILDCARD_GATEWAY_PREFIX: &str = "wildcard-";

const WILDCARD_COPY_SUFFIX: &str = "-wildcard";

/// The longest DNS label, and the longest label value.
const LIMIT: usize = 63;

/// Joins `parent` and `suffix`. If that is too long, an MD5 replaces the end of `parent`, or of both.
pub(crate) fn child(parent: &str, suffix: &str) -> String {
    if parent.len() + suffix.len() <= LIMIT {
        return format!("{parent}{suffix}");
    }
    let room = LIMIT - md5(parent).len();
    if suffix.len() < room {
        return format!("{}{}{suffix}", cut(parent, room - suffix.len()), md5(parent));
    }
    let long = format!("{}{}{suffix}", cut(parent, room), md5(&format!("{parent}{suffix}")));
    cut(&long, LIMIT).trim_end_matches(['-', '.']).to_owned()
}

/// The name of an HTTPRoute whose last host is `host`. It leaves room for more suffixes.
pub(crate) fn http_route(host: &str, suffix: &str) -> String {
    let name = host.replace('*', "wildcard");
    format!("{}{suffix}", cut(&name, 220).trim_end_matches(['-', '.']))
}

pub(crate) fn short_hash(text: &str) -> String {
    cut(&md5(text), 16).to_owned()
}

fn md5(text: &str) -> String {
    HEXLOWER.encode(&Md5::digest(text))
}

pub(crate) fn own_gateway(ingress: &str, service: &ObjectKey, is_local: bool) -> String {
    let side = if is_local { "-local" } else { "" };
    with_checksum(&stem(ingress), &format!("{service}{side}"))
}

/// Whether [`own_gateway`] can have made `name` for `ingress`.
pub(crate) fn is_own_gateway(name: &str, ingress: &str) -> bool {
    name.rsplit_once('-').is_some_and(|(head, checksum)| {
        let room = (LIMIT - 1).saturating_sub(checksum.len());
        checksum.parse::<u32>().is_ok() && head == cut(&stem(ingress), room)
    })
}

pub(crate) fn wildcard_gateway(secret: &str, service: &ObjectKey) -> String {
    let checksum = adler(&format!("{secret}-{}-{}", service.namespace, service.name));
    format!("{WILDCARD_GATEWAY_PREFIX}{checksum:x}")
}

/// Whether [`wildcard_gateway`] can have made `name`.
pub(crate) fn is_wildcard_gateway(name: &str) -> bool {
    let checksum = name.strip_prefix(WILDCARD_GATEWAY_PREFIX);
    checksum.is_some_and(|checksum| u32::from_str_radix(checksum, 16).is_ok())
}

/// The part before `:<index>` in the port names of an Ingress's TLS servers.
pub(crate) fn server_prefix(namespace: &str, ingress: &str) -> String {
    format!("{namespace}/{}", stem(ingress))
}

pub(crate) fn copy(ingress: &str, origin_uid: &str) -> String {
    format!("{ingress}-{origin_uid}")
}

pub(crate) fn wildcard_copy(origin: &ObjectKey) -> String {
    format!("{}--{}{WILDCARD_COPY_SUFFIX}", origin.namespace, origin.name)
}

/// The name of the Ingress in `name`, if [`copy`] can have made `name`.
pub(crate) fn ingress_of_copy(name: &str) -> Option<&str> {
    let mut parts = name.rsplitn(6, '-');
    let ends_in_uid = parts.by_ref().take(5).map(str::len).eq([12, 4, 4, 4, 8]);
    parts.next().filter(|_| ends_in_uid)
}

/// Whether [`wildcard_copy`] can have made `name`.
pub(crate) fn is_wildcard_copy(name: &str) -> bool {
    name.contains("--") && name.ends_with(WILDCARD_COPY_SUFFIX)
}

/// Whether [`copy`] or [`wildcard_copy`] can have made `name`.
pub(crate) fn is_copy_name(name: &str) -> bool {
    ingress_of_copy(name).is_some() || is_wildcard_copy(name)
}

/// The index key of one Ingress's copies of one Secret, whatever uids the Secret has had.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CopyKey {
    /// The copies' namespace, and the Ingress's name.
    user: ObjectKey,
    /// The original Secret, as the copies' labels name it.
    origin: ObjectKey,
}

pub(crate) fn copy_index(user: &ObjectKey, origin_namespace: &str, origin_name: &str) -> CopyKey {
    CopyKey { user: user.clone(), origin: ObjectKey::new(origin_namespace, origin_name) }
}

/// `name`, made to fit a label's value.
pub(crate) fn label_value(name: &str) -> String {
    if name.len() <= LIMIT { name.to_owned() } else { with_checksum(name, name) }
}

fn stem(name: &str) -> String {
    if is_dns_label(name) { name.to_owned() } else { adler(name).to_string() }
}

fn with_checksum(head: &str, of: &str) -> String {
    let checksum = adler(of).to_string();
    format!("{}-{checksum}", cut(head, LIMIT - 1 - checksum.len()))
}

fn adler(text: &str) -> u32 {
    adler2::adler32_slice(text.as_bytes())
}

fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_net_istios() {
        let f = |count| "f".repeat(count);
        assert_eq!(child(&f(63), "-deploy"), f(24) + "105d7597f637e83cc711605ac3ea4957-deploy");
        assert_eq!(child(&f(56), "-ingress"), f(23) + "c62cacfef85baaf31f03d1c753b4a6d2-ingress");
        assert_eq!(child(&f(55), "-ingress"), f(55) + "-ingress");

        assert_eq!(child("a", &f(63)), format!("a{}{}", md5(&format!("a{}", f(63))), f(30)));

        let service = ObjectKey::new("istio-system", "istio-ingressgateway");
        assert_eq!(own_gateway("hello", &service, false), "hello-3797421420");
        assert_eq!(own_gateway("hello", &service, true), "hello-975966116");
        assert_eq!(own_gateway("app.example.com", &service, false), "776668617-3797421420");
        assert_eq!(own_gateway(&f(63), &service, false), f(52) + "-3797421420");
        for ingress in ["hello", "app.example.com", &f(63)] {
            assert!(is_own_gateway(&own_gateway(ingress, &service, true), ingress));
            assert!(!is_own_gateway("hello-backup", ingress) && !is_own_gateway("x-1", ingress));
        }
        assert_eq!(wildcard_gateway("wild", &service), "wildcard-25ef0f47");
        assert_eq!(
            label_value("a-really-long-secret-name-that-exceeds-a-length-of-63-characters"),
            "a-really-long-secret-name-that-exceeds-a-length-of-63--16521092"
        );
    }

    #[test]
    fn a_copy_is_known_by_its_name() {
        let name = copy("a-b.c", "0c9a8d74-9cb7-44dd-b98e-09fd62def2f4");
        assert!(is_copy_name(&name) && ingress_of_copy(&name) == Some("a-b.c"));
        assert!(is_copy_name(&wildcard_copy(&ObjectKey::new("app", "wild"))));
        assert!(!["backup", "my-wildcard", "a-b-c-d-e-f"].into_iter().any(is_copy_name));
    }
}
