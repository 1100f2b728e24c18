//! The EndpointSlices of an imported Service. Each has the endpoints of one member.

use std::collections::BTreeSet;

use antrea_mc_api::subsets::Subsets;
use mc_core::model::{Backend, ClusterId, Port};
use mc_core::slices::SliceContent;
use mc_core::{ObjectKey, labels};
use mc_runtime::cache::Cached;
use mc_runtime::slices::slice_changes;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::endpoints::OfMember;
use super::service::Current;
use super::{Kind, Step};
use crate::watched::{MANAGER, SKIP_MIRROR, Service, Slice};

/// `desired` has each member's endpoints, in the order in which to write them.
pub(in crate::import) fn plan<'a>(
    exported: &'a ObjectKey,
    service: &'a Cached<Service>,
    current: &'a Current,
    desired: Vec<OfMember>,
) -> Box<dyn Iterator<Item = Step> + Send + 'a> {
    // DNS would mix our slices into a ServiceImport of another controller.
    let is_labelled = current.service_import.as_ref().is_none_or(|it| it.is_ours(Some(service)));
    let import = is_labelled.then_some(&*exported.name);
    // The slices of an earlier Service of this name are about to be garbage-collected. A slice with
    // no owner has been restored from a backup, and is adopted.
    let ours = current.slices.iter().map(|it| &**it).filter(|it| it.is_ours);
    let (usable, mut unclaimed): (Vec<&Cached<Slice>>, Vec<_>) =
        ours.partition(|it| it.owner_uid.is_empty() || it.owner_uid == service.target.uid);
    let mut members = Vec::from_iter(desired.into_iter().map(|member| (member, Vec::new())));
    for slice in usable {
        let by_label = members.iter().position(|((cluster, _), _)| *cluster == slice.cluster);
        match by_label
            .or_else(|| members.iter().position(|((_, its), _)| shares_address(slice, its)))
        {
            Some(at) => members[at].1.push(slice),
            None => unclaimed.push(slice),
        }
    }
    // A slice that changes hands may have other members' endpoints, whose slices must exist first.
    members.sort_by_key(|((cluster, _), slices)| slices.iter().any(|it| it.cluster != *cluster));
    let mut changes: Vec<Box<dyn Iterator<Item = Change> + Send>> = Vec::new();
    for ((cluster, endpoints), usable) in members {
        let source = cluster.clone();
        let build =
            move |content: &SliceContent| new_slice(service, import, cluster.as_ref(), content);
        let metadata = move |slice: &Slice, _: &SliceContent| {
            let labels = json!({labels::IMPORT_NAME: import, labels::SOURCE_CLUSTER: source.as_ref().map(ClusterId::as_str)});
            (slice.is_labelled != is_labelled || slice.cluster != source)
                .then(|| json!({"labels": labels}))
        };
        changes.push(slice_changes(&usable, &endpoints, build, metadata));
    }
    let mut last = Vec::from_iter(unclaimed.into_iter().map(|slice| Kind::Slice.delete(slice)));

    // The slices that mirror Antrea's Endpoints may go only once ours exist. The Endpoints are
    // emptied too, so any addresses that they have later are fresh ones from Antrea's controller.
    if let Some(old) = current.endpoints.as_ref().filter(|old| old.is_mirrored || !old.is_empty) {
        let patch = json!({"metadata": {"labels": {SKIP_MIRROR: "true"}}, "subsets": null});
        last.push(Step::Write(Kind::Endpoints, Change::Patch(old.target.clone(), patch)));
    }
    Box::new(
        changes.into_iter().flatten().map(|change| Step::Write(Kind::Slice, change)).chain(last),
    )
}

/// The deletes that need not wait for a write which is refused: those of the slices of members that
/// no longer export any of their addresses.
pub(in crate::import) fn withdrawals(current: &Current, exported: &Subsets) -> Vec<Step> {
    let addresses = BTreeSet::from_iter(exported.addresses());
    let is_withdrawn = |slice: &Slice| {
        slice.is_ours
            && exported.iter().all(|(common, _)| common.cluster != slice.cluster)
            && slice.subsets().is_some_and(|it| it.addresses().all(|ip| !addresses.contains(&ip)))
    };
    let withdrawn = current.slices.iter().filter(|slice| is_withdrawn(slice));
    withdrawn.map(|slice| Kind::Slice.delete(slice)).collect()
}

fn shares_address(slice: &Slice, endpoints: &[(Backend, Port)]) -> bool {
    let first = slice.content.as_ref().and_then(|content| content.backends.first());
    first.is_some_and(|first| endpoints.iter().any(|(it, _)| it.address == first.address))
}

fn new_slice(
    service: &Cached<Service>,
    import: Option<&str>,
    cluster: Option<&ClusterId>,
    content: &SliceContent,
) -> Value {
    let ObjectKey { namespace, name } = &service.target.key;
    let labels = [
        (labels::SERVICE_NAME, Some(&**name)),
        (labels::MANAGED_BY, Some(MANAGER)),
        (labels::IMPORT_NAME, import),
        (labels::SOURCE_CLUSTER, cluster.map(ClusterId::as_str)),
    ];
    let mut slice = json!(content.to_slice(Default::default(), None));
    slice["metadata"] = json!({
        "namespace": namespace,
        "generateName": format!("{name}-"),
        "labels": Value::from_iter(labels.into_iter().filter_map(|(key, value)| Some((key, value?)))),
        "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": service.target.uid, "controller": true}],
    });
    slice
}
