//! Projected tokens. Left as they are, they would give a pod an identity in the super cluster.
//! So the tenant issues them, and they reach the pod through a Secret.

use std::time::Duration;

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

/// How long to keep a token that has `life` left.
pub fn time_to_keep(life: Duration) -> Duration {
    // The tenant chooses the expiry, and must not be able to turn renewal into a busy loop.
    (life / 2).clamp(Duration::from_secs(60), Duration::from_secs(24 * 3600))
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
