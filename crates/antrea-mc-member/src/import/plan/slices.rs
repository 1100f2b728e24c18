//! The EndpointSlices of an imported Service.

use std::net::IpAddr;
use std::sync::Arc;

use antrea_mc_api::subsets::Subsets;
use mc_core::slices::SliceContent;
use mc_core::{ObjectKey, labels};
use mc_runtime::cache::Cached;
use mc_runtime::slices::slice_changes;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::service::Current;
use super::{Kind, Step};
use crate::watched::own_endpoints::{Addresses, OWN_ADDRESSES, Own};
use crate::watched::{MANAGER, SKIP_MIRROR, Service, Slice};

/// `imported` are the endpoints that the leader lists, and `own` those of this cluster.
pub(in crate::import) fn plan<'a>(
    service: &'a Cached<Service>,
    current: &'a Current,
    imported: &Subsets,
    own: &Own,
) -> Box<dyn Iterator<Item = Step> + Send + 'a> {
    let ours = Addresses::from_iter(own.current.addresses().chain(own.marked.iter().copied()));
    let ours = Arc::new(ours);
    let own_in = move |content: &SliceContent| {
        let all = content.backends.iter().map(|backend| backend.address.ip());
        Vec::from_iter(all.filter(|ip| ours.contains(ip)))
    };
    let own_in_new = own_in.clone();
    let build = move |content: &SliceContent| {
        let mut slice = new_slice(service, content);
        if let Some(list) = listed(&own_in_new(content)) {
            slice["metadata"]["annotations"] = json!({OWN_ADDRESSES: list});
        }
        slice
    };
    let metadata = move |slice: &Slice, content: &SliceContent| {
        let own = own_in(content);
        (own != slice.own).then(|| json!({"annotations": {OWN_ADDRESSES: listed(&own)}}))
    };
    // The slices of an earlier Service of this name are about to be garbage-collected. A slice with
    // no owner has been restored from a backup, and is adopted.
    let (usable, doomed): (Vec<&Cached<Slice>>, Vec<_>) = (current.slices.iter().map(|it| &**it))
        .filter(|slice| slice.is_ours)
        .partition(|slice| slice.owner_uid.is_empty() || slice.owner_uid == service.target.uid);
    let changes =
        slice_changes(&usable, &own.merge_with_import(imported).backends(), build, metadata);
    let mut last = Vec::from_iter(doomed.into_iter().map(|slice| Kind::Slice.delete(slice)));

    // The slices that mirror Antrea's Endpoints may go only once ours exist. The Endpoints are
    // emptied too, so any addresses that they have later are fresh ones from Antrea's controller.
    if let Some(old) = current.endpoints.as_ref().filter(|old| old.is_mirrored || !old.is_empty) {
        let patch = json!({"metadata": {"labels": {SKIP_MIRROR: "true"}}, "subsets": null});
        last.push(Step::Write(Kind::Endpoints, Change::Patch(old.target.clone(), patch)));
    }
    Box::new(changes.map(|change| Step::Write(Kind::Slice, change)).chain(last))
}

fn listed(own: &[IpAddr]) -> Option<String> {
    (!own.is_empty()).then(|| Vec::from_iter(own.iter().map(IpAddr::to_string)).join(","))
}

fn new_slice(service: &Cached<Service>, content: &SliceContent) -> Value {
    let ObjectKey { namespace, name } = &service.target.key;
    let mut slice = json!(content.to_slice(Default::default(), None));
    slice["metadata"] = json!({
        "namespace": namespace,
        "generateName": format!("{name}-"),
        "labels": {labels::SERVICE_NAME: name, labels::MANAGED_BY: MANAGER},
        "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": service.target.uid, "controller": true}],
    });
    slice
}
