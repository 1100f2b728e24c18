//! Plans which children to write or delete, and the change that makes a live object match a child.

use std::sync::Arc;

use mc_runtime::cache::{Cached, Meta};
use mc_runtime::writer::Change;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Child, ChildKind, Digests, Server, content};
use crate::api::{
    INGRESS_ANNOTATION, KNATIVE_GROUP, MANAGERS, ORIGIN_NAME_LABEL, ORIGIN_NAMESPACE_LABEL,
};

/// The object that has a child's name.
#[derive(Deserialize)]
pub(super) struct Live {
    metadata: Meta,
    /// Its `spec`, or a Secret's `data`.
    #[serde(alias = "data")]
    spec: Option<Box<RawValue>>,
}

/// An object that we do not own has a child's name. Knative's conformance tests expect this text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("There is an existing {kind:?} {name:?} that we do not own.")]
pub(crate) struct NotOwned {
    pub kind: ChildKind,
    pub name: String,
}

/// A child that is missing from the cache, or differs from the cached object.
pub(crate) struct Write {
    pub child: Child,
    pub exists: bool,
}

/// The writes and deletes that leave an owner with just the desired children of one kind.
pub(crate) struct RoutesPlan {
    pub writes: Vec<Write>,
    pub deletes: Vec<Change>,
}

impl RoutesPlan {
    pub(crate) fn new<P: AsRef<Digests>>(current: &[Arc<Cached<P>>], desired: Vec<Child>) -> Self {
        let deletes = deletes(current, &desired);
        let write = |child: Child| {
            let cached = current.iter().find(|cached| cached.target.key == child.key);
            let is_current = cached.is_some_and(|cached| cached.value.as_ref().is(&child));
            (!is_current).then_some(Write { child, exists: cached.is_some() })
        };
        Self { writes: desired.into_iter().filter_map(write).collect(), deletes }
    }

    pub(crate) fn creates_any(&self) -> bool {
        self.writes.iter().any(|write| !write.exists)
    }
}

/// The deletions of those of `current` that are not `desired`.
pub(crate) fn deletes<P>(current: &[Arc<Cached<P>>], desired: &[Child]) -> Vec<Change> {
    let unwanted =
        current.iter().filter(|it| desired.iter().all(|child| child.key != it.target.key));
    unwanted.map(|cached| Change::delete(cached)).collect()
}

/// The change that makes `live` match `child`. It consumes `child`, whose routes may be large.
pub(super) fn change(mut child: Child, live: Option<&Live>) -> Result<Option<Change>, NotOwned> {
    let mut body = child.body.take();
    let Some(live) = live else { return Ok(Some(Change::Create(child.manifest_with(body)))) };
    let meta = &live.metadata;
    let has_same_certificate = serves_certificate_of(live, &body["spec"]);
    let field = if child.kind == ChildKind::Secret { "data" } else { "spec" };
    let body = content::difference(live.spec.as_deref(), body[field].take());

    // A restore drops owner references. An orphan is recognised by its content or its label.
    let is_shared = child.kind == ChildKind::Gateway && child.owner.is_none();
    // net-istio gives a wildcard Gateway its Secret as an owner.
    let is_of_a_secret = is_shared && meta.controller().is_some_and(|owner| owner.kind == "Secret");
    let is_orphan = (child.owner.is_some() || is_shared) && meta.controller().is_none();
    let is_known = body.is_none() || has_same_certificate || has_label_of(&child, meta);
    let may_write = is_ours(&child, meta) || is_of_a_secret || (is_orphan && is_known);
    if !may_write {
        // Somebody else's Gateway can be used if it already has the desired spec.
        let will_do = child.kind == ChildKind::Gateway && body.is_none();
        let refusal = NotOwned { kind: child.kind, name: meta.name.clone() };
        return if will_do { Ok(None) } else { Err(refusal) };
    }
    let mut patch = metadata_patch(&child, meta);
    if let Some(body) = body {
        patch.get_or_insert_default()[field] = body;
    }
    if is_of_a_secret {
        let others = meta.owner_references.iter().filter(|other| other.controller != Some(true));
        patch.get_or_insert_default()["metadata"]["ownerReferences"] =
            json!(Vec::from_iter(others));
    }
    // If the owner was recreated, adopt the child before the garbage collector deletes it and
    // interrupts traffic.
    if let Some(owner) = &child.owner
        && meta.controller().is_none_or(|old| old.uid != owner.uid)
    {
        let others = meta.owner_references.iter();
        let others =
            others.filter(|other| other.controller != Some(true) && other.uid != owner.uid);
        let owners: Vec<_> = others.chain([owner]).collect();
        patch.get_or_insert_default()["metadata"]["ownerReferences"] = json!(owners);
    }
    Ok(patch.map(|patch| Change::Patch(meta.target(), patch)))
}

fn is_ours(child: &Child, live: &Meta) -> bool {
    let Some(owner) = &child.owner else {
        let same = |label| live.labels.get(label) == child.labels.get(label);
        let [theirs, ours] =
            [&live.annotations, &child.annotations].map(|it| it.get(INGRESS_ANNOTATION));
        return same(ORIGIN_NAMESPACE_LABEL) && same(ORIGIN_NAME_LABEL) && theirs == ours;
    };
    let group = |api_version: &str| api_version.split('/').next().map(str::to_owned);
    live.controller().is_some_and(|live| {
        (&live.kind, &live.name, group(&live.api_version))
            == (&owner.kind, &owner.name, group(&owner.api_version))
    })
}

/// Whether `live` has the label that names the Ingress of `child`.
fn has_label_of(child: &Child, live: &Meta) -> bool {
    let mut own = child
        .labels
        .iter()
        .filter(|(key, _)| key.starts_with(KNATIVE_GROUP) && key.ends_with("ingress"));
    own.any(|(key, value)| live.labels.get(key) == Some(value))
}

/// Whether `live` and the `desired` spec are of Gateways with one server, for the same Secret.
fn serves_certificate_of(live: &Live, desired: &Value) -> bool {
    #[derive(Deserialize)]
    struct Spec {
        servers: [Server; 1],
    }
    let live = live.spec.as_deref().and_then(|spec| Spec::deserialize(spec).ok());
    let [live, desired] = [live, Spec::deserialize(desired).ok()]
        .map(|spec| spec.map(|Spec { servers: [server] }| server.tls.credential_name));
    live == desired && live.is_some_and(|name| !name.is_empty())
}

/// Sets the labels and annotations of `child`, and removes only those that we wrote earlier.
fn metadata_patch(child: &Child, live: &Meta) -> Option<Value> {
    let metadata =
        |labels, annotations| json!({"metadata": {"labels": labels, "annotations": annotations}});
    let (current, desired) = match child.kind {
        // The label keys of Gateways and Secret copies never change, so none needs removing.
        // net-istio sets a Gateway's labels only when it creates the Gateway.
        ChildKind::Gateway if child.owner.is_some() => return None,
        ChildKind::Gateway | ChildKind::Secret => {
            let mut labels = live.labels.clone();
            labels.extend(child.labels.clone());
            let labelled = |labels| json!({"metadata": {"labels": labels}});
            (labelled(&live.labels), labelled(&labels))
        }
        _ => {
            let mut desired = metadata(&child.labels, &child.annotations);
            live.foreign_keys(&MANAGERS).add_to(&mut desired);
            (metadata(&live.labels, &live.annotations), desired)
        }
    };
    mc_core::patch::difference(&current, &desired)
}

#[cfg(test)]
mod tests {
    use mc_core::ObjectKey;
    use mc_core::derived::controller_reference;

    use super::*;
    use crate::fixtures::strings;

    fn child(kind: ChildKind) -> Child {
        let owner = controller_reference("group/v1", "Ingress", "web", "new");
        let spec = json!({"hosts": ["a"], "selector": {"app": "gateway"}});
        let child = Child::owned(kind, ObjectKey::new("app", "x"), owner, spec);
        Child { annotations: strings(&[("kept", "1")]), ..child }
    }

    /// The patch that `child` needs after someone has made `edit`.
    fn patch(child: &Child, edit: &Value) -> Result<Option<Value>, NotOwned> {
        let mut live = child.manifest();
        json_patch::merge(&mut live, edit);
        let change = |live: &Value| change(child.clone(), Some(&Live::deserialize(live).unwrap()));
        let Some(Change::Patch(_, patch)) = change(&live)? else { return Ok(None) };
        json_patch::merge(&mut live, &patch);
        assert_eq!(change(&live), Ok(None), "one patch is enough");
        Ok(Some(patch))
    }

    fn owned_by(kind: &str, uid: &str) -> Value {
        json!({"metadata": {"ownerReferences": [controller_reference("group/v2", kind, "web", uid)]}})
    }

    #[test]
    fn only_what_differs_is_patched_and_extras_are_removed() {
        let routes = child(ChildKind::VirtualService);
        assert_eq!(patch(&routes, &json!({"status": {"a": 1}})), Ok(None));
        let written = json!({"f:metadata": {"f:annotations": {"f:old": {}}}});
        let managers = json!([{"manager": "controller", "fieldsV1": written}]);
        let metadata = json!({"annotations": {"old": "1", "theirs": "1"}, "labels": {"theirs": "1"}, "managedFields": managers});
        let edit = json!({"metadata": metadata, "spec": {"tcp": [], "selector": {"b": "c"}}});
        let spec = json!({"tcp": null, "selector": {"b": null}});
        let expected = json!({"metadata": {"annotations": {"old": null}}, "spec": spec});
        assert_eq!(patch(&routes, &edit), Ok(Some(expected)));
        assert_eq!(patch(&child(ChildKind::Gateway), &edit), Ok(Some(json!({"spec": spec}))));
    }

    #[test]
    fn what_another_controls_is_left_alone() {
        let refusal =
            patch(&child(ChildKind::VirtualService), &owned_by("Other", "new")).unwrap_err();
        assert_eq!(
            refusal.to_string(),
            r#"There is an existing VirtualService "x" that we do not own."#
        );
        assert_eq!(patch(&child(ChildKind::Gateway), &owned_by("Other", "new")), Ok(None));
    }

    #[test]
    fn an_object_without_an_owner_is_adopted_only_if_it_has_our_marks() {
        let is_adopted = |child: &Child, mut edit: Value| {
            edit["metadata"]["ownerReferences"] = Value::Null;
            patch(child, &edit)
                .is_ok_and(|patch| patch.unwrap()["metadata"]["ownerReferences"][0]["uid"] == "new")
        };
        let other_spec = || json!({"spec": {"hosts": ["b"]}});
        let bare = child(ChildKind::DestinationRule);
        assert!(is_adopted(&bare, json!({})) && !is_adopted(&bare, other_spec()));

        let label = format!("{KNATIVE_GROUP}/ingress");
        let labels = strings(&[(&label, "web"), (crate::api::ROUTE_LABELS[0], "web")]);
        let labelled = Child { labels, ..child(ChildKind::VirtualService) };
        assert!(is_adopted(&labelled, other_spec()));
        let of_another = json!({"metadata": {"labels": {label: "shop"}}, "spec": {"hosts": ["b"]}});
        assert!(!is_adopted(&labelled, of_another));

        let serving = |host, secret| json!({"spec": {"servers": [{"hosts": [host], "tls": {"credentialName": secret}}]}});
        let wildcard = Child { body: serving("*.a", "copy"), ..child(ChildKind::Gateway) };
        assert!(is_adopted(&wildcard, serving("*.b", "copy")));
        assert!(!is_adopted(&wildcard, serving("*.b", "theirs")));
    }

    #[test]
    fn the_child_of_a_predecessor_is_adopted() {
        let patch =
            patch(&child(ChildKind::Gateway), &owned_by("Ingress", "old")).unwrap().unwrap();
        assert_eq!(patch["metadata"]["ownerReferences"][0]["uid"], "new");
    }

    #[test]
    fn a_secret_of_another_origin_is_never_overwritten() {
        let labels = strings(&[(ORIGIN_NAMESPACE_LABEL, "app"), (ORIGIN_NAME_LABEL, "cert")]);
        let body = json!({"data": {"tls.crt": "YQ=="}});
        let copy = Child { owner: None, labels, body, ..child(ChildKind::Secret) };
        let edit = json!({"metadata": {"labels": {"theirs": "1"}}, "data": {"more": "Yg=="}});
        assert_eq!(patch(&copy, &edit), Ok(Some(json!({"data": {"more": null}}))));
        assert!(
            patch(&copy, &json!({"metadata": {"labels": {ORIGIN_NAME_LABEL: "other"}}})).is_err()
        );
        assert!(patch(&copy, &json!({"metadata": {"labels": null}})).is_err());
    }
}
