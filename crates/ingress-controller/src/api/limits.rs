//! How large an Ingress may be. Decoded JSON takes up to 50 times the room of its text, and routes
//! grow with hosts times paths, so without these one Ingress could use up the chart's memory.

use super::{Invalid, Spec, Strings};

/// The maximum size of the spec, in bytes of JSON.
const SPEC: usize = 256 << 10;

/// The maximum total size of one Ingress's routes and Gateways, in bytes of JSON.
const ROUTES: usize = 512 << 10;

/// The maximum number of hosts in `rules`, of hosts in `tls`, and of names in a certificate. Hosts
/// are compared in pairs, so this bounds the time.
pub(crate) const HOSTS: usize = 1000;

/// The maximum number of labels and annotations together.
const KEYS: usize = 1000;

/// Checks the limits that need no decoding of the spec, which has `spec_size` bytes.
pub(crate) fn check_object(spec_size: usize, metadata: [&Strings; 2]) -> Result<(), Invalid> {
    if spec_size > SPEC {
        return Err(too_large("spec", &format!("is larger than {} KiB", SPEC >> 10)));
    }
    if metadata.iter().map(|keys| keys.len()).sum::<usize>() > KEYS {
        let problem = format!("has more than {KEYS} labels and annotations; remove some");
        return Err(Invalid::new("metadata", problem));
    }
    Ok(())
}

pub(super) fn check_hosts(spec: &Spec) -> Result<(), Invalid> {
    let in_rules: usize = spec.rules.iter().map(|rule| rule.hosts.len()).sum();
    let in_tls: usize = spec.tls.iter().map(|tls| tls.hosts.len().max(1)).sum();
    for (field, count) in [("spec.rules", in_rules), ("spec.tls", in_tls)] {
        if count > HOSTS {
            return Err(too_large(field, &format!("has more than {HOSTS} hosts")));
        }
    }
    Ok(())
}

/// Fails if `size`, the bytes of the children measured so far, exceeds the limit.
pub(crate) fn check_routes(size: usize) -> Result<(), Invalid> {
    if size <= ROUTES {
        return Ok(());
    }
    let problem = format!(
        "would need more than {} KiB of routes and Gateways, which grow with each \
         rule's hosts times its paths",
        ROUTES >> 10
    );
    Err(too_large("spec.rules", &problem))
}

fn too_large(field: &str, problem: &str) -> Invalid {
    Invalid::new(field, format!("{problem}; split it into several Ingresses"))
}
