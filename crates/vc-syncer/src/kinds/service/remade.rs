//! Recreates a tenant's Service that was deleted in order to get its copy's IP. The only record of
//! that Service is the annotation [`keys::REMAKING`] on the copy.

use anyhow::{Result, ensure};
use mc_runtime::queue::Pending;
use mc_runtime::writer::Change;
use serde_json::Value;

use super::SERVICE;
use super::mirror::take_ips;
use crate::conversion::keys;
use crate::json::{ANNOTATIONS, Json};
use crate::kinds::endpoints::ENDPOINTS;
use crate::object::Object;
use crate::plan::{Input, Plan, Side, Step};

/// Fails while the Service `name` is being recreated, so that its endpoints' copies are not
/// deleted.
pub(crate) fn ensure_finished(input: &Input<'_>, name: &str) -> Result<()> {
    let copy = input.caches.get(Side::Super, &SERVICE, &input.copy_key().sibling(name))?;
    let is_finished = copy.is_none_or(|copy| copy.annotation(keys::REMAKING).is_empty());
    ensure!(is_finished, Pending("its Service is being made anew".to_owned()));
    Ok(())
}

pub(super) fn finish(input: &Input<'_>, plan: &mut Plan, mut copy: Object) -> Result<()> {
    let mut record: Value = serde_json::from_str(copy.annotation(keys::REMAKING))?;
    let Some(service) = input.get_live(Side::Tenant, &SERVICE, input.key)? else {
        return create_service(input, plan, &copy, record["service"].take());
    };
    // If the Service still has its old uid, nothing has been deleted yet.
    if record.has("endpoints") && service.uid() != copy.annotation(keys::UID) {
        let Some(endpoints) = input.get_live(Side::Tenant, &ENDPOINTS, input.key)? else {
            plan.write(Side::Tenant, &ENDPOINTS, Change::Create(record["endpoints"].take()));
            plan.push(Step::Replan);
            return Ok(());
        };
        let copy = input.caches.get(Side::Super, &ENDPOINTS, &input.copy_key())?;
        if let Some(mut copy) = copy.filter(|copy| input.is_a_copy(copy)) {
            let mut desired = copy.json.clone();
            desired.put(ANNOTATIONS, keys::UID, endpoints.uid());
            plan.converge(input, (Side::Super, &ENDPOINTS), &mut copy, desired)?;
        }
    }
    let mut desired = copy.json.clone();
    desired.put(ANNOTATIONS, keys::REMAKING, Value::Null);
    desired.put(ANNOTATIONS, keys::UID, service.uid());
    plan.converge(input, (Side::Super, &SERVICE), &mut copy, desired)
}

fn create_service(
    input: &Input<'_>,
    plan: &mut Plan,
    copy: &Value,
    mut service: Value,
) -> Result<()> {
    if input.rejections.is_empty() {
        take_ips(copy, &mut service);
        plan.attempt(|plan| {
            plan.write(Side::Tenant, &SERVICE, Change::Create(service));
            Ok(())
        })?;
    } else {
        // The IP has been taken since the probe. Any IP is better than no Service.
        service.clear("spec", &["clusterIP", "clusterIPs"]);
        plan.write(Side::Tenant, &SERVICE, Change::Create(service));
    }
    plan.push(Step::Replan);
    Ok(())
}
