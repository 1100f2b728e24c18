//! A copy with [`keys::REMAKING`] has the only record of a tenant's Service, which was deleted to
//! be made anew with the copy's IP. This finishes that job.

use mc_runtime::queue::NotYet;
use mc_runtime::writer::Change;
use serde_json::Value;

use super::take_ips;
use crate::conversion::keys;
use crate::down;
use crate::held::{Object, Objects};
use crate::json::{ANNOTATIONS, Json};
use crate::key::Kind;
use crate::rules::{Downward, endpoints};
use crate::run::{Run, Side};

/// [`down::sync`] for Endpoints and EndpointSlices, whose copies must outlast a remaking.
pub(crate) async fn sync_addresses(run: &mut Run<'_>, rule: &dyn Downward) -> anyhow::Result<()> {
    let mut service = run.copy_key();
    if run.key.kind == Kind::EndpointSlice
        && let Some(slice) = run.tenant.of(Kind::EndpointSlice).find(&run.key.object)?
    {
        service = service.sibling(slice.label(endpoints::SERVICE_NAME));
    }
    let copy = run.syncer.host.of(Kind::Service).find(&service)?;
    if copy.is_some_and(|copy| !copy.annotation(keys::REMAKING).is_empty()) {
        return Err(NotYet("its Service is being made anew".to_owned()).into());
    }
    down::sync(run, rule).await
}

pub(super) async fn finish(run: &mut Run<'_>, mut copy: Object) -> anyhow::Result<()> {
    let (originals, key) = (run.tenant.of(Kind::Service), &run.key.object);
    let mut record: Value = serde_json::from_str(copy.annotation(keys::REMAKING))?;
    let mut live = originals.find_live(key).await?;
    if live.as_ref().is_some_and(|live| live.uid() == copy.annotation(keys::UID)) {
        // Nothing has been deleted yet.
        record.clear("", &["endpoints"]);
    }
    if live.is_none() {
        let mut service = record["service"].clone();
        take_ips(&copy, &mut service);
        let mut made = run.write(Side::Tenant, originals, Change::Create(service)).await;
        if made.as_ref().is_err_and(|error| run.refusal(error).is_some()) {
            // The IP has been taken since the probe. Any is better than no Service.
            record.clear("service.spec", &["clusterIP", "clusterIPs"]);
            made =
                run.write(Side::Tenant, originals, Change::Create(record["service"].clone())).await;
        }
        live = made?.as_ref().map(Object::of);
    }
    if record.has("endpoints") {
        restore_endpoints(run, record["endpoints"].take()).await?;
    }
    let mut restamped = copy.json.clone();
    restamped.put(ANNOTATIONS, keys::REMAKING, Value::Null);
    live.inspect(|live| restamped.put(ANNOTATIONS, keys::UID, live.uid()));
    run.converge(Side::Super, run.syncer.host.of(Kind::Service), &mut copy, restamped).await
}

async fn restore_endpoints(run: &mut Run<'_>, recorded: Value) -> anyhow::Result<()> {
    let (originals, copies) = (run.tenant.of(Kind::Endpoints), run.syncer.host.of(Kind::Endpoints));
    let mut live = originals.find_live(&run.key.object).await?;
    if live.is_none() {
        live = run
            .write(Side::Tenant, originals, Change::Create(recorded))
            .await?
            .as_ref()
            .map(Object::of);
    }
    let copy = copies.find(&run.copy_key())?.filter(|copy| down::is_a_copy(run, copy));
    let Some((live, mut copy)) = live.zip(copy) else { return Ok(()) };
    let mut restamped = copy.json.clone();
    restamped.put(ANNOTATIONS, keys::UID, live.uid());
    run.converge(Side::Super, copies, &mut copy, restamped).await
}
