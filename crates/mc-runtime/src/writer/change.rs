use std::collections::BTreeMap;

use axum::http::{Request, Uri};
use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::request;
use mc_core::ObjectKey;
use serde::Serialize;
use serde_json::{Value, json};

use crate::cache::{Cached, ObjectVersion, RawObject};
use crate::kind::Served;
use crate::transport::HonoursRetryAfter;

/// One write to one Kubernetes object, as a plan returns it.
///
/// Patches are JSON merge patches, so fields that we do not know survive, and `null` removes
/// one. Each applies only to the version that was read, and a delete only to that uid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Creates this object.
    Create(Value),
    /// Creates this object with strict field validation, so an unknown field is rejected.
    CreateStrict(Value),
    /// Patches anything but the status.
    Patch(ObjectVersion, Value),
    /// Patches the status; the value is what goes under `status`.
    PatchStatus(ObjectVersion, Value),
    /// Patches the object through this subresource.
    PatchSubresource(&'static str, ObjectVersion, Value),
    /// Deletes the object, and in the background what it owns.
    Delete(ObjectVersion),
    /// Deletes the object with this grace period, in seconds.
    DeleteWithGracePeriod(ObjectVersion, u32),
}

impl Change {
    /// Creates a typed object.
    pub fn create(object: &impl Serialize) -> Self {
        Self::Create(json!(object))
    }

    /// Deletes a cached object.
    pub fn delete<P>(object: &Cached<P>) -> Self {
        Self::Delete(object.target.clone())
    }

    /// Replaces the conditions in the status of `target`.
    pub fn conditions(target: &ObjectVersion, conditions: &[impl Serialize]) -> Self {
        Self::PatchStatus(target.clone(), json!({"conditions": conditions}))
    }

    /// Adds the finalizer `ours` to `target` or removes it. `None` if nothing would change.
    pub fn finalizer(
        target: &ObjectVersion,
        finalizers: &[String],
        ours: &str,
        is_wanted: bool,
    ) -> Option<Self> {
        let patch = mc_core::patch::finalizer(finalizers, ours, is_wanted)?;
        Some(Self::Patch(target.clone(), patch))
    }

    pub(super) fn verb(&self) -> &'static str {
        match self {
            Self::Create(_) | Self::CreateStrict(_) => "create",
            Self::Patch(..) | Self::PatchSubresource(..) => "patch",
            Self::PatchStatus(..) => "patch-status",
            Self::Delete(_) | Self::DeleteWithGracePeriod(..) => "delete",
        }
    }

    /// The version that it applies to, unless it creates an object.
    pub fn target_mut(&mut self) -> Option<&mut ObjectVersion> {
        match self {
            Self::Create(_) | Self::CreateStrict(_) => None,
            Self::Patch(target, _)
            | Self::PatchStatus(target, _)
            | Self::PatchSubresource(_, target, _)
            | Self::Delete(target)
            | Self::DeleteWithGracePeriod(target, _) => Some(target),
        }
    }

    /// The object that this change deletes, if it is a delete.
    pub(super) fn deleted_object(&self) -> Option<&ObjectVersion> {
        match self {
            Self::Delete(target) | Self::DeleteWithGracePeriod(target, _) => Some(target),
            _ => None,
        }
    }

    /// The object that this change patches, if it is a patch.
    pub(super) fn patched(&self) -> Option<&ObjectVersion> {
        match self {
            Self::Patch(target, _)
            | Self::PatchStatus(target, _)
            | Self::PatchSubresource(_, target, _) => Some(target),
            _ => None,
        }
    }

    /// The object's key; for one that the server will name, its prefix and `*`.
    pub(super) fn key(&self) -> ObjectKey {
        match self {
            Self::Create(object) | Self::CreateStrict(object) => {
                let field = |name| object["metadata"][name].as_str();
                let generated = || format!("{}*", field("generateName").unwrap_or_default());
                let name = field("name").map_or_else(generated, str::to_owned);
                ObjectKey::new(field("namespace").unwrap_or_default(), name)
            }
            Self::Patch(target, _)
            | Self::PatchStatus(target, _)
            | Self::PatchSubresource(_, target, _)
            | Self::Delete(target)
            | Self::DeleteWithGracePeriod(target, _) => target.key.clone(),
        }
    }

    pub(super) async fn send(&self, client: &Client, served: &Served) -> kube::Result<RawObject> {
        let ObjectKey { namespace, name } = self.key();
        let (requests, params) = (served.requests(&namespace), PatchParams::default());
        let send = async |request: Result<Request<_>, _>| {
            let mut request = request.map_err(kube::Error::BuildRequest)?;
            request.extensions_mut().insert(HonoursRetryAfter);
            client.request(request).await
        };
        match self {
            Self::Create(object) | Self::CreateStrict(object) => {
                let (version, kind) =
                    (json!(served.resource.api_version), json!(served.resource.kind));
                let fields = object.as_object().into_iter().flatten();
                let mut fields = BTreeMap::from_iter(fields.map(|(name, value)| (&**name, value)));
                fields.extend([("apiVersion", &version), ("kind", &kind)]);
                let body = serde_json::to_vec(&fields).map_err(kube::Error::SerdeError)?;
                let request = requests.create(&PostParams::default(), body);
                send(if matches!(self, Self::CreateStrict(_)) {
                    request.and_then(strictly)
                } else {
                    request
                })
                .await
            }
            Self::Patch(target, patch) => {
                send(requests.patch(&name, &params, &guarded(target, patch.clone()))).await
            }
            Self::PatchStatus(target, status) => {
                // Discovery lags, and once a CRD has gained the subresource, status sent to the
                // object itself is dropped without a word. So the subresource is always tried.
                let patch = guarded(target, json!({"status": status}));
                match send(requests.patch_subresource("status", &name, &params, &patch)).await {
                    Err(kube::Error::Api(status))
                        if status.code == 404 && !served.has_status_subresource =>
                    {
                        send(requests.patch(&name, &params, &patch)).await
                    }
                    reply => reply,
                }
            }
            Self::PatchSubresource(part, target, patch) => {
                send(requests.patch_subresource(
                    part,
                    &name,
                    &params,
                    &guarded(target, patch.clone()),
                ))
                .await
            }
            Self::Delete(target) | Self::DeleteWithGracePeriod(target, _) => {
                let this = Preconditions { uid: Some(target.uid.clone()), resource_version: None };
                let mut params = DeleteParams::background().preconditions(this);
                if let Self::DeleteWithGracePeriod(_, seconds) = self {
                    params = params.grace_period(*seconds);
                }
                send(requests.delete(&name, &params)).await
            }
        }
    }
}

/// Adds `fieldValidation=Strict` to a create, since kube offers that only for patches.
fn strictly(mut request: Request<Vec<u8>>) -> Result<Request<Vec<u8>>, request::Error> {
    let uri = format!("{}?fieldValidation=Strict", request.uri().path()).parse::<Uri>();
    *request.uri_mut() = uri.map_err(|error| request::Error::BuildRequest(error.into()))?;
    Ok(request)
}

fn guarded(target: &ObjectVersion, mut patch: Value) -> Patch<Value> {
    let guard = json!({"metadata": {"resourceVersion": target.resource_version}});
    json_patch::merge(&mut patch, &guard);
    Patch::Merge(patch)
}
