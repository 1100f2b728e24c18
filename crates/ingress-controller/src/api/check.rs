//! Rejects a spec that would give no routes, or routes that Istio refuses. Everything else passes,
//! since stricter validation is the job of Knative's own webhook.

use std::time::Duration;

use mc_core::names::{is_dns_label, is_dns_subdomain};

use super::{Invalid, Spec};

pub(super) fn spec(spec: &Spec) -> Result<(), Invalid> {
    let root = || "spec".to_owned();
    require(!spec.rules.is_empty(), root, "rules", "there must be at least one")?;
    for (at, rule) in spec.rules.iter().enumerate() {
        let rule_at = || format!("spec.rules[{at}]");
        require(!rule.http.paths.is_empty(), rule_at, "http.paths", "there must be at least one")?;
        require(!rule.hosts.contains(&String::new()), rule_at, "hosts", "one is empty")?;
    }
    require(
        spec.rules.iter().any(|rule| !rule.hosts.is_empty()),
        root,
        "rules",
        "none has a host",
    )?;
    for (split, at) in spec.splits() {
        require(is_dns_label(&split.service_name), &at, "serviceName", "must name a Service")?;
        let has_namespace = is_dns_label(&split.service_namespace);
        require(has_namespace, &at, "serviceNamespace", "must name a namespace")?;
        let is_port = split.port().map_or_else(is_dns_label, |port| (1..=65535).contains(&port));
        require(is_port, &at, "servicePort", "must be from 1 to 65535, or a port's name")?;
        require((0..=100).contains(&split.percent), &at, "percent", "must be from 0 to 100")?;
    }
    for (path, at) in spec.paths() {
        let is_served = path.splits.iter().any(|split| split.percent > 0);
        require(is_served, at, "splits", "one must have a percent above 0")?;
        require(path.timeout.is_none_or(is_a_time), at, "timeout", "must be 1ms or more")?;
        let retries = path.retries.unwrap_or_default();
        require(retries.attempts.unwrap_or(0) >= 0, at, "retries.attempts", "must be 0 or more")?;
        let per_try = retries.per_try_timeout.is_none_or(is_a_time);
        require(per_try, at, "retries.perTryTimeout", "must be 1ms or more")?;
    }
    for (at, tls) in spec.tls.iter().enumerate() {
        let at = || format!("spec.tls[{at}]");
        require(is_dns_subdomain(&tls.secret_name), at, "secretName", "must name a Secret")?;
        require(
            is_dns_label(&tls.secret_namespace),
            at,
            "secretNamespace",
            "must name a namespace",
        )?;
    }
    Ok(())
}

fn is_a_time(time: kube::core::Duration) -> bool {
    time >= Duration::from_millis(1)
}

fn require(
    holds: bool,
    at: impl Fn() -> String,
    field: &str,
    problem: &str,
) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid::new(format!("{}.{field}", at()), problem)) }
}
