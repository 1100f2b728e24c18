//! Projected tokens. Left as they are, they would give a pod an identity in the super cluster.
//! So the tenant issues them, and they reach the pod through a Secret.

use std::time::Duration;

use data_encoding::BASE64URL_NOPAD;
use k8s_openapi::jiff::Timestamp;
use mc_core::Warning;
use serde_json::{Value, json};

use super::PodContext;
use crate::conversion::forbidden;
use crate::conversion::names::TOKEN_SECRET;
use crate::json::Json;

/// The name of the Secret with the tokens of the tenant's pod that has this uid.
pub fn secret_name(uid: &str) -> String {
    format!("{TOKEN_SECRET}{uid}")
}

/// For each projected token of `original`, its key in the Secret and the TokenRequest for it.
pub fn requests(original: &Value) -> Vec<(String, Value)> {
    let bound =
        json!({"apiVersion": "v1", "kind": "Pod", "name": original.name(), "uid": original.uid()});
    let mut requests = Vec::new();
    for volume in original.items("spec.volumes") {
        for (position, source) in volume.items("projected.sources").iter().enumerate() {
            let Some(token) = source.get("serviceAccountToken") else { continue };
            let mut spec = json!({"boundObjectRef": bound});
            spec.copy_from(token, "expirationSeconds");
            spec.set(
                "audiences",
                Some([token.text("audience")]).filter(|[audience]| !audience.is_empty()),
            );
            requests.push((key(volume.text("name"), position), json!({"spec": spec})));
        }
    }
    requests
}

/// When the token in a TokenRequest's `reply` stops working. The reply gives an hour for the default
/// token, which lasts a year.
pub fn expiry(reply: &Value) -> Option<Timestamp> {
    let claimed = || {
        let payload = reply.text("status.token").split('.').nth(1)?;
        let claims = BASE64URL_NOPAD.decode(payload.as_bytes()).ok()?;
        Timestamp::from_second(serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_i64()?).ok()
    };
    claimed().or_else(|| reply.text("status.expirationTimestamp").parse().ok())
}

/// How long to keep a token that has `life` left. `jitter`, from 0 to 1, spreads the renewals of pods
/// that were created together.
pub fn time_to_keep(life: Duration, jitter: f64) -> Duration {
    // The kubelet takes a minute or two to update a Secret's files.
    let margin = (life / 5).max(Duration::from_secs(300));
    let longest = life.saturating_sub(margin).min(Duration::from_secs(24 * 3600));
    // The tenant chooses the expiry, and must not be able to turn renewal into a busy loop.
    longest.mul_f64(1.0 - jitter / 4.0).max(Duration::from_secs(60))
}

pub(super) fn swap(_: &PodContext, original: &Value, copy: &mut Value) -> Result<(), Warning> {
    for volume in copy.items_mut("spec.volumes") {
        let name = volume.text("name").to_owned();
        // The kubelet gives a token to the pod's user, but a Secret's files are root's.
        let mode = volume.at("projected.defaultMode").as_u64().filter(|mode| mode & 0o004 == 0);
        let mode = mode.filter(|_| needs_readable_token(original)).map(|mode| mode | 0o444);
        for (position, source) in volume.items_mut("projected.sources").iter_mut().enumerate() {
            if let Some(kind) =
                ["podCertificate", "clusterTrustBundle"].iter().find(|kind| source.has(kind))
            {
                return Err(forbidden(format!(
                    "the volume {name} projects a {kind}, which would be the super cluster's; use a Secret or ConfigMap"
                )));
            }
            if let Some(token) = source.get("serviceAccountToken") {
                let mut item = json!({"key": key(&name, position), "path": token["path"]});
                item.set("mode", mode);
                *source = json!({"secret": {"name": secret_name(original.uid()), "items": [item]}});
            }
        }
    }
    Ok(())
}

/// With an `fsGroup` the files are readable by that group anyway.
fn needs_readable_token(pod: &Value) -> bool {
    let mut holders = pod.items("spec.containers").iter().chain([&pod["spec"]]);
    !pod.has("spec.securityContext.fsGroup")
        && holders.any(|it| it.has("securityContext.runAsUser"))
}

fn key(volume: &str, position: usize) -> String {
    format!("{volume}.{position}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tokens_own_expiry_counts_before_that_of_the_reply() {
        let jwt = |claims: &str| format!("e30.{}.e30", BASE64URL_NOPAD.encode(claims.as_bytes()));
        for (token, second) in [(jwt(r#"{"exp":99}"#), 99), (jwt("[]"), 7), ("opaque".into(), 7)] {
            let status = json!({"token": token, "expirationTimestamp": "1970-01-01T00:00:07Z"});
            assert_eq!(expiry(&json!({"status": status})).unwrap().as_second(), second, "{token}");
        }
    }

    #[test]
    fn renewals_are_spread_and_leave_the_kubelet_time() {
        for (life, kept) in
            [(0, [60, 60]), (600, [300, 225]), (3600, [2880, 2160]), (31_536_000, [86_400, 64_800])]
        {
            let keep = |jitter| time_to_keep(Duration::from_secs(life), jitter).as_secs();
            assert_eq!([0.0, 1.0].map(keep), kept, "{life}");
        }
    }
}
