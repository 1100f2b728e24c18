use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use mc_core::ObjectKey;
use serde::Serialize;
use serde_json::{Value, json};

use crate::cache::{RawObject, Target};
use crate::kind::Served;

/// One write to one Kubernetes object, as a plan returns it.
///
/// Patches are JSON merge patches, so fields that we do not know survive, and `null` removes
/// one. Each applies only to the version that was read, and a delete only to that uid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Creates this object.
    Create(Value),
    /// Patches anything but the status.
    Patch(Target, Value),
    /// Patches the status; the value is what goes under `status`.
    PatchStatus(Target, Value),
    /// Deletes the object, and in the background what it owns.
    Delete(Target),
}

impl Change {
    /// Creates a typed object.
    pub fn create(object: &impl Serialize) -> Self {
        Self::Create(json!(object))
    }

    pub(super) fn verb(&self) -> &'static str {
        match self {
            Self::Create(_) => "create",
            Self::Patch(..) => "patch",
            Self::PatchStatus(..) => "patch-status",
            Self::Delete(_) => "delete",
        }
    }

    /// The object's key; for one that the server will name, its prefix and `*`.
    pub(super) fn key(&self) -> ObjectKey {
        match self {
            Self::Create(object) => {
                let field = |name| object["metadata"][name].as_str();
                let generated = || format!("{}*", field("generateName").unwrap_or_default());
                let name = field("name").map_or_else(generated, str::to_owned);
                ObjectKey::new(field("namespace").unwrap_or_default(), name)
            }
            Self::Patch(target, _) | Self::PatchStatus(target, _) | Self::Delete(target) => {
                target.key.clone()
            }
        }
    }

    pub(super) async fn send(&self, client: &Client, served: &Served) -> kube::Result<RawObject> {
        let ObjectKey { namespace, name } = self.key();
        let (requests, params) = (served.requests(&namespace), PatchParams::default());
        let send = async |request: Result<_, _>| {
            client.request(request.map_err(kube::Error::BuildRequest)?).await
        };
        match self {
            Self::Create(object) => {
                let mut object = object.clone();
                json_patch::merge(&mut object, &json!({"apiVersion": served.resource.api_version}));
                send(requests.create(&PostParams::default(), object.to_string().into_bytes())).await
            }
            Self::Patch(target, patch) => {
                send(requests.patch(&name, &params, &guarded(target, patch.clone()))).await
            }
            Self::PatchStatus(target, status) => {
                // Asking beats discovery, which lags: once a CRD has gained the subresource,
                // status sent to the object itself is dropped without a word.
                let patch = guarded(target, json!({"status": status}));
                match send(requests.patch_subresource("status", &name, &params, &patch)).await {
                    Err(kube::Error::Api(status)) if status.code == 404 => {
                        send(requests.patch(&name, &params, &patch)).await
                    }
                    reply => reply,
                }
            }
            Self::Delete(target) => {
                let this = Preconditions { uid: Some(target.uid.clone()), resource_version: None };
                send(requests.delete(&name, &DeleteParams::background().preconditions(this))).await
            }
        }
    }
}

fn guarded(target: &Target, mut patch: Value) -> Patch<Value> {
    let guard = json!({"metadata": {"resourceVersion": target.resource_version}});
    json_patch::merge(&mut patch, &guard);
    Patch::Merge(patch)
}
