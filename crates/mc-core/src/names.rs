//! Kubernetes' rules for names, and names made from hashes.

use sha2::{Digest, Sha256};

/// SHA-256 of `text` in lower-case base32hex: 52 characters that are legal in any name.
pub fn digest(text: &str) -> String {
    data_encoding::BASE32_DNSSEC.encode(&Sha256::digest(text))
}

/// Fits `name` into `limit` bytes. A name that is too long ends in ten characters of its
/// [`digest`], so that long names with one beginning stay apart.
pub fn shorten(name: &str, limit: usize) -> String {
    if name.len() <= limit {
        return name.to_owned();
    }
    let hash = &digest(name)[..limit.min(10)];
    let room = limit.saturating_sub(hash.len() + 1);
    match name[..name.floor_char_boundary(room)].trim_end_matches(['-', '.', '_']) {
        "" => hash.to_owned(),
        head => format!("{head}-{hash}"),
    }
}

/// Whether `name` is an RFC 1123 label, as hostnames and port names must be.
pub fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && is_dns_part(name)
}

/// Whether `name` is an RFC 1123 subdomain, as node names must be.
pub fn is_dns_subdomain(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_dns_part)
}

/// Whether `name` can name a container port, and so be a Service's `targetPort`.
pub fn is_container_port_name(name: &str) -> bool {
    name.len() <= 15
        && is_dns_part(name)
        && !name.contains("--")
        && name.contains(|c: char| c.is_ascii_lowercase())
}

/// Whether `value` is a legal label value other than the empty one.
pub fn is_label_value(value: &str) -> bool {
    value.len() <= 63
        && has_alphanumeric_ends(value)
        && value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Whether `name` can be the key of a label or an annotation, or an `appProtocol`.
pub fn is_qualified_name(name: &str) -> bool {
    match name.split_once('/') {
        Some((prefix, name)) => is_dns_subdomain(prefix) && is_label_value(name),
        None => is_label_value(name),
    }
}

fn is_dns_part(part: &str) -> bool {
    has_alphanumeric_ends(part) && part.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
}

fn has_alphanumeric_ends(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(alphanumeric) && text.ends_with(alphanumeric)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_fits_is_kept() {
        assert_eq!(shorten("web", 3), "web");
    }

    #[test]
    fn shortened_names_fit_stay_legal_and_stay_apart() {
        let stem = format!("{}.{}", "a".repeat(51), "b".repeat(30));
        let (one, two) = (shorten(&format!("{stem}1"), 63), shorten(&format!("{stem}2"), 63));
        assert_ne!(one, two);
        assert!(is_dns_label(&one), "{one}");
        for limit in 0..20 {
            assert!(shorten(&"é".repeat(20), limit).len() <= limit);
        }
    }

    #[test]
    fn a_qualified_name_has_at_most_one_prefix() {
        assert!(["Team_1", "example.com/Team"].into_iter().all(is_qualified_name));
        assert!(
            !["", "/a", "a/", "a/b/c", "Example.com/a", "a b"].into_iter().any(is_qualified_name)
        );
    }

    #[test]
    fn each_rule_accepts_and_refuses_what_kubernetes_does() {
        let rules = [is_dns_label, is_dns_subdomain, is_container_port_name, is_label_value];
        let check = |name: &str, expected| assert_eq!(rules.map(|ok| ok(name)), expected, "{name}");
        check("web-1", [true, true, true, true]);
        check("80", [true, true, false, true]);
        check("a--b", [true, true, false, true]);
        check("a.b", [false, true, false, true]);
        check("a..b", [false, false, false, true]);
        check("Web_1", [false, false, false, true]);
        check(&"a".repeat(16), [true, true, false, true]);
        check(&"a".repeat(64), [false, true, false, false]);
        for illegal in ["", "-a", "a-", "a b", "é"] {
            check(illegal, [false; 4]);
        }
    }
}
