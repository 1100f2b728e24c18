//! A Pod's and its Namespace's labels as one string. The Antrea agent makes the same string to
//! find a Pod's label identity, so ours must match Antrea's byte for byte.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use mc_core::names::{is_label_value, is_qualified_name};
use sha1::{Digest, Sha1};

/// An ID travels in a 24-bit field, whose highest value means "unknown".
pub const IDS: RangeInclusive<u32> = 1..=0xff_fffe;

/// Joins `labels` into one half of the string. It sorts whole `key=value` pairs, not the keys.
pub fn pairs(labels: &BTreeMap<String, String>) -> String {
    let mut pairs = Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}")));
    pairs.sort();
    pairs.join(",")
}

/// Joins the [`pairs`] of a Namespace and of a Pod into one label.
pub fn normalised(namespace: &str, pod: &str) -> String {
    format!("ns:{namespace}&pod:{pod}")
}

/// The hash that the exports and imports of `label` are named after.
pub fn hash(label: &str) -> String {
    data_encoding::HEXLOWER.encode(&Sha1::digest(label)[..8])
}

/// Whether `label` has Antrea's format; antrea-controller crashes on a malformed one. Releases
/// before 1.13 wrote `<none>` for no labels.
pub(crate) fn is_well_formed(label: &str) -> bool {
    let is_pair = |pair: &str| {
        pair.split_once('=').is_some_and(|(key, value)| {
            is_qualified_name(key) && (value.is_empty() || is_label_value(value))
        })
    };
    let is_half = |half: &str| matches!(half, "" | "<none>") || half.split(',').all(is_pair);
    label
        .strip_prefix("ns:")
        .and_then(|rest| rest.split_once("&pod:"))
        .is_some_and(|(namespace, pod)| is_half(namespace) && is_half(pod))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_and_hashes_are_antreas() {
        let half = |labels: &[(&str, &str)]| {
            pairs(&labels.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect())
        };
        let name = "kubernetes.io/metadata.name";
        let check = |namespace: &[_], pod: &[_], expected| {
            let label = normalised(&half(namespace), &half(pod));
            assert!(hash(&label) == expected && is_well_formed(&label), "{label}");
        };
        check(
            &[(name, "us-west-1"), ("purpose", "test")],
            &[("app", "client")],
            "c5d961e1f6175a5a",
        );
        check(&[(name, "test-ns")], &[("purpose", "test")], "84f96bdf70fe8425");
        check(&[(name, "test-ns"), ("region", "west")], &[], "9af47539d5afcd2e");
        check(
            &[(name, "a")],
            &[("app", "x"), ("app.kubernetes.io/name", "y"), ("app2", ""), ("appX", "z")],
            "8d4c51e00adf7656",
        );
    }

    #[test]
    fn only_the_old_spelling_of_nothing_is_forgiven() {
        assert!(is_well_formed("ns:a=b&pod:<none>"));
        assert!(
            !["", "ns:a=b", "ns:a&pod:", "ns:a=b,&pod:", "ns:&pod:a=b&pod:", "ns:&pod:a=b=c"]
                .into_iter()
                .any(is_well_formed)
        );
    }

    #[test]
    fn fuzz_a_label() {
        mc_fuzz::text(
            &["ns:kubernetes.io/metadata.name=a,b=&pod:app=web", "ns:&pod:<none>"],
            |label| {
                let is_taken = is_well_formed(label);
                // What antrea-controller takes for granted.
                assert!(
                    !is_taken || (label.matches('&').count(), label.matches(':').count()) == (1, 2)
                );
                assert!(!is_taken || label.bytes().all(|byte| byte.is_ascii_graphic()));
                is_taken
            },
        );
    }
}
