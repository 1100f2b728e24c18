//! Labels and annotations that are not copied, because a controller in the super cluster would
//! grant something for them.

use mc_core::Warning;
use serde_json::Value;

use super::{Policy, allows, exposure, violation};
use crate::conversion::{Conversion, forbidden};
use crate::json::{ANNOTATIONS, Json, LABELS};

pub(crate) const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

/// How the keys begin that grant something.
const GRANTING: &[&str] = &[
    // A pod's networks and addresses.
    "k8s.v1.cni.cncf.io/",
    "v1.multus-cni.io/",
    "cni.projectcalico.org/",
    "k8s.ovn.org/",
    "ovn.kubernetes.io/",
    "ipam.",
    "io.cilium",
    "service.cilium.io/",
    "vpc.amazonaws.com/",
    // A cloud identity.
    "iam.",
    "aadpodidbinding",
    // A load balancer, address or certificate that exists already.
    "metallb.",
    "lbipam.cilium.io/",
    "kube-vip.io/",
    "service.beta.kubernetes.io/aws-load-balancer-eip-allocations",
    "service.beta.kubernetes.io/aws-load-balancer-private-ipv4-addresses",
    "service.beta.kubernetes.io/aws-load-balancer-ssl-cert",
    "service.beta.kubernetes.io/azure-load-balancer-ipv",
    "service.beta.kubernetes.io/azure-pip-",
    "networking.gke.io/load-balancer-ip-addresses",
    "kubernetes.io/ingress.global-static-ip-name",
    "kubernetes.io/ingress.regional-static-ip-name",
    "alb.ingress.kubernetes.io/actions.",
    "alb.ingress.kubernetes.io/certificate-arn",
    "alb.ingress.kubernetes.io/group.",
    // Host names.
    "external-dns.alpha.kubernetes.io/",
    "nginx.ingress.kubernetes.io/server-alias",
    // Secrets of other namespaces.
    "nginx.ingress.kubernetes.io/auth-tls-secret",
    "nginx.ingress.kubernetes.io/proxy-ssl-secret",
    "reflector.v1.k8s.emberstack.com/",
    "replicator.v1.mittwald.de/",
    "kubed.appscode.com/",
    // A node.
    "karpenter.sh/do-not-",
    "scheduler.alpha.kubernetes.io/",
];

/// How the keys end that run code in an ingress controller, or choose a load balancer by its id.
const GRANTING_ENDS: [&str; 5] =
    ["-snippet", "-snippets", "balancer-id", "/elb.id", "/loadbalancer-id"];

/// Helm puts these keys on everything, so they are dropped without a warning.
const HELM: [&str; 3] = ["meta.helm.sh/", "helm.sh/", "app.kubernetes.io/managed-by"];

/// Takes out of `copy` the keys of `original` that it may not gain, and returns what there is to
/// report. `current` is the copy as it is, or `Null`.
///
/// # Errors
///
/// Fails if a load balancer or an Ingress would lose a restriction.
pub(crate) fn apply(
    (policy, conversion): (&Policy, &Conversion),
    kind: &str,
    (original, current): (&Value, &Value),
    copy: &mut Value,
) -> Result<Vec<Warning>, Warning> {
    let mut reports = Vec::new();
    for (map, noun) in [(LABELS, "label"), (ANNOTATIONS, "annotation")] {
        for (key, value) in original.entries(map) {
            let kept = &current.at(map)[key];
            let what = || format!("the {noun} {key}");
            let (report, fix) = if let Some(fix) = why_opaque(conversion, key) {
                let report = || forbidden(format!("{} is left out; {fix}", what()));
                ((kept != value).then(report), fix.to_owned())
            } else if let Some(flag) = needed_flag(policy, (kind, map), key, value)
                && !conversion.is_opaque(key)
                && !conversion.is_transparent(key)
            {
                copy.put(map, key, kept.clone());
                let is_helms = HELM.iter().any(|prefix| key.starts_with(prefix));
                let report = (!is_helms).then(|| violation(kept == value, &what(), flag));
                (report, format!("it needs the syncer's {flag}"))
            } else {
                continue;
            };
            // Refusing an update protects nothing where the copy is just as exposed already.
            if kept != value
                && exposure::may_restrict(key)
                && exposure::may_widen(kind, original, current)
            {
                let why = format!("without {} it might be open to anybody; {fix}", what());
                return Err(forbidden(why));
            }
            reports.extend(report);
        }
    }
    Ok(reports)
}

/// Why a key is opaque, if the tenant could expect it on the copy.
fn why_opaque(conversion: &Conversion, key: &str) -> Option<&'static str> {
    if conversion.is_reserved(key) {
        return Some("it applies only in this cluster, since the super cluster sets its own");
    }
    conversion.is_made_opaque(key).then_some("the super cluster's administrator has made it opaque")
}

/// The flag that would have to allow a key, unless it needs none or is allowed.
fn needed_flag(
    policy: &Policy,
    place: (&str, &str),
    key: &str,
    value: &Value,
) -> Option<&'static str> {
    let (allowed, flag) = match place {
        ("Namespace", _) => (&policy.allow_namespace_metadata, "--allow-namespace-metadata"),
        ("ServiceAccount", ANNOTATIONS) => {
            (&policy.allow_service_account_annotations, "--allow-service-account-annotations")
        }
        _ if grants(key, value) => (&policy.allow_metadata, "--allow-metadata"),
        _ => return None,
    };
    (!allows(allowed, key)).then_some(flag)
}

pub(crate) fn grants(key: &str, value: &Value) -> bool {
    GRANTING.iter().any(|prefix| key.starts_with(prefix))
        || GRANTING_ENDS.iter().any(|end| key.ends_with(end))
        || (key.ends_with("/auth-secret") && value.as_str().is_some_and(|name| name.contains('/')))
        || (key == SAFE_TO_EVICT && value != "true")
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::json;

    use super::*;
    use crate::fixtures::conversion;

    #[test]
    fn a_key_is_copied_unless_it_grants_and_no_restriction_is_lost() {
        let (internal, snippet) = (
            "service.beta.kubernetes.io/aws-load-balancer-internal",
            "nginx.ingress.kubernetes.io/server-snippet",
        );
        for (kind, key, flag, has_it, expected) in [
            ("Service", internal, "", false, "copied"),
            ("Ingress", "nginx.ingress.kubernetes.io/whitelist-source-range", "", false, "copied"),
            ("Pod", "k8s.v1.cni.cncf.io/networks", "", false, "dropped Forbidden"),
            ("Pod", "iam.amazonaws.com/role", "", true, "copied KeptAgainstPolicy"),
            ("Pod", "iam.amazonaws.com/role", "--allow-metadata=iam.*", false, "copied"),
            ("Pod", SAFE_TO_EVICT, "", false, "dropped Forbidden"),
            ("Pod", "secret/x", "", false, "dropped Forbidden"),
            ("Pod", "pv.kubernetes.io/bind-completed", "", false, "dropped"),
            ("Pod", "tenancy.x-k8s.io/ignore-sync", "", false, "dropped Forbidden"),
            ("Service", "tenancy.x-k8s.io/v1.asked-ip", "", false, "dropped"),
            ("Namespace", "pod-security.kubernetes.io/enforce", "", false, "dropped Forbidden"),
            ("Service", "metallb.io/loadBalancerIPs", "", false, "dropped Forbidden"),
            ("Service", "metallb.io/address-pool", "", false, "refused"),
            ("Service", "secret/internal", "", false, "refused"),
            ("Ingress", snippet, "", false, "refused"),
            ("Ingress", snippet, "", true, "copied KeptAgainstPolicy"),
            ("Namespace", "istio-injection", "", false, "dropped Forbidden"),
            ("Namespace", "meta.helm.sh/release-name", "", false, "dropped"),
            ("Namespace", "team", "--allow-namespace-metadata=team", false, "copied"),
        ] {
            let policy = Policy::parse_from(format!("vc-syncer {flag}").split_whitespace());
            let spec = json!({"type": (kind == "Service").then_some("LoadBalancer"), "rules": []});
            let original = json!({"metadata": {"annotations": {key: "a"}}, "spec": spec});
            let current = if has_it { original.clone() } else { Value::Null };
            let mut copy = conversion().super_object(&original);
            let found =
                match apply((&policy, &conversion()), kind, (&original, &current), &mut copy) {
                    Err(_) => "refused".to_owned(),
                    Ok(reports) => {
                        let fate = if copy.annotation(key) == "a" { "copied" } else { "dropped" };
                        reports
                            .iter()
                            .fold(fate.to_owned(), |all, it| format!("{all} {}", it.reason))
                    }
                };
            assert_eq!(found, expected, "{kind} {key} {flag}");
            let exposed = (&original, &json!({"spec": spec}));
            assert!(apply((&policy, &conversion()), kind, exposed, &mut copy).is_ok(), "{key}");
            let guarded =
                json!({"metadata": {"annotations": {"allowlist": "10.0.0.0/8"}}, "spec": spec});
            let traded = apply((&policy, &conversion()), kind, (&original, &guarded), &mut copy);
            assert!(traded.is_err() || expected != "refused", "{key}");
        }
    }
}
