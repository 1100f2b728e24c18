//! The write that turns a live object into the child that it should be.

use mc_core::patch::difference;
use mc_runtime::cache::Meta;
use mc_runtime::writer::Change;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Child, ChildKind};
use crate::api::{ORIGIN_NAME_LABEL, ORIGIN_NAMESPACE_LABEL};

/// Something else has a child's name. Knative's conformance tests know these words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("There is an existing {kind:?} {name:?} that we do not own.")]
pub(crate) struct NotOwned {
    pub kind: ChildKind,
    pub name: String,
}

pub(super) fn change(child: &Child, live: Option<&Value>) -> Result<Option<Change>, NotOwned> {
    let Some(live) = live else { return Ok(Some(Change::Create(child.manifest()))) };
    let meta = Meta::deserialize(&live["metadata"]).unwrap_or_default();
    let mut patch = difference(&ours_in(child, live), &ours_in(child, &child.manifest()));
    if !is_ours(child, &meta) {
        // A restored backup has no owners. Such a Gateway can be used, though not changed.
        let will_do = child.kind == ChildKind::Gateway && patch.is_none();
        let refusal = NotOwned { kind: child.kind, name: meta.name };
        return if will_do { Ok(None) } else { Err(refusal) };
    }
    // Its owner has been made again. Adopting it beats the garbage collector, and a gap.
    if let Some(owner) = &child.owner
        && meta.controller().is_some_and(|old| old.uid != owner.uid)
    {
        let others = meta.owner_references.iter().filter(|other| other.controller != Some(true));
        let owners: Vec<_> = others.chain([owner]).collect();
        patch.get_or_insert_default()["metadata"]["ownerReferences"] = json!(owners);
    }
    Ok(patch.map(|patch| Change::Patch(meta.target(), patch)))
}

fn is_ours(child: &Child, live: &Meta) -> bool {
    let Some(owner) = &child.owner else {
        let same = |label| live.labels.get(label) == child.labels.get(label);
        return same(ORIGIN_NAMESPACE_LABEL) && same(ORIGIN_NAME_LABEL);
    };
    let group = |api_version: &str| api_version.split('/').next().map(str::to_owned);
    live.controller().is_some_and(|live| {
        (&live.kind, &live.name, group(&live.api_version))
            == (&owner.kind, &owner.name, group(&owner.api_version))
    })
}

/// The fields of `object` that are ours to set.
fn ours_in(child: &Child, object: &Value) -> Value {
    let metadata = &object["metadata"];
    match child.kind {
        ChildKind::Gateway => json!({"spec": object["spec"]}),
        ChildKind::Secret => {
            let labels = child.labels.keys().map(|key| (key, metadata["labels"][key].clone()));
            json!({"metadata": {"labels": Value::from_iter(labels)}, "data": object["data"]})
        }
        ChildKind::VirtualService | ChildKind::DestinationRule => {
            let metadata =
                json!({"labels": metadata["labels"], "annotations": metadata["annotations"]});
            json!({"metadata": metadata, "spec": object["spec"]})
        }
    }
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
        let child = Child::istio(kind, ObjectKey::new("app", "x"), owner, spec);
        Child { annotations: strings(&[("kept", "1")]), ..child }
    }

    /// The patch that `child` needs after someone has made `edit`.
    fn patch(child: &Child, edit: &Value) -> Result<Option<Value>, NotOwned> {
        let mut live = child.manifest();
        json_patch::merge(&mut live, edit);
        let Some(Change::Patch(_, patch)) = change(child, Some(&live))? else { return Ok(None) };
        json_patch::merge(&mut live, &patch);
        assert_eq!(change(child, Some(&live)), Ok(None), "one patch is enough");
        Ok(Some(patch))
    }

    fn owned_by(kind: &str, uid: &str) -> Value {
        json!({"metadata": {"ownerReferences": [controller_reference("group/v2", kind, "web", uid)]}})
    }

    #[test]
    fn only_what_differs_is_patched_and_extras_are_removed() {
        let routes = child(ChildKind::VirtualService);
        assert_eq!(patch(&routes, &json!({"status": {"a": 1}})), Ok(None));
        let edit = json!({"metadata": {"annotations": {"old": "1"}}, "spec": {"tcp": [], "selector": {"b": "c"}}});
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

        let mut ownerless = json!({"metadata": {"ownerReferences": null}});
        assert_eq!(patch(&child(ChildKind::Gateway), &ownerless), Ok(None));
        ownerless["spec"] = json!({"hosts": ["b"]});
        assert!(patch(&child(ChildKind::Gateway), &ownerless).is_err());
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
