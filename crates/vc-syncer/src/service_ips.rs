//! `--mirror-service-ips`. A Service's IP cannot change, so the tenant's Service is deleted and
//! made anew with the IP of its copy, which stays. Between those two the copy has the only record
//! of the Service, in [`keys::REMAKING`], and any later run finishes the job from that.

use mc_core::names::digest;
use mc_runtime::queue::NotYet;
use mc_runtime::writer::{Change, WriteError};
use serde_json::{Value, json};

use crate::conversion::service::cluster_ip;
use crate::conversion::{Refusal, keys};
use crate::down;
use crate::held::{Object, Objects};
use crate::json::{ANNOTATIONS, Json};
use crate::key::Kind;
use crate::rules::{Downward, endpoints};
use crate::run::{Run, Side, Standing};

/// Labels the Service with which we try whether the tenant can allocate an IP.
const PROBE: &str = "tenancy.x-k8s.io/v1.ip-probe";

/// [`down::sync`] for a Service, with the remaking around it.
pub(crate) async fn sync(run: &mut Run<'_>, rule: &dyn Downward) -> anyhow::Result<()> {
    let originals = run.tenant.of(Kind::Service);
    if let Some(probe) =
        originals.find(&run.key.object)?.filter(|probe| probe.label(PROBE) == "true")
    {
        return run.write(Side::Tenant, originals, Change::Delete(probe.target)).await.map(drop);
    }
    // Also with the flag off: it may have been turned off half-way.
    if let Some(copy) =
        own_copy(run).await?.filter(|copy| !copy.annotation(keys::REMAKING).is_empty())
    {
        return finish(run, copy).await;
    }
    down::sync(run, rule).await?;

    // The tenant's API server makes its own Service anew, always with the first IP of the range.
    if !run.syncer.options.mirror_service_ips || run.key.object == endpoints::api_server() {
        return Ok(());
    }
    let Some((original, copy)) = originals.find(&run.key.object)?.zip(own_copy(run).await?) else {
        return Ok(());
    };
    let differs =
        cluster_ip(&original).zip(cluster_ip(&copy)).is_some_and(|(ours, theirs)| ours != theirs);
    if !differs || original.is_terminating() || copy.annotation(keys::UID) != original.uid() {
        return Ok(());
    }
    if run.syncer.writer.is_dry_run() {
        run.warn(&Refusal {
            reason: "Remade",
            message: format!("it would be made anew with the IP {}", copy.text("spec.clusterIP")),
        })
        .await;
        return Ok(());
    }
    begin(run, &original, copy).await
}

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

async fn own_copy(run: &Run<'_>) -> anyhow::Result<Option<Object>> {
    let copy = run
        .syncer
        .host
        .of(Kind::Service)
        .find(&run.copy_key())?
        .filter(|copy| down::is_a_copy(run, copy));
    Ok(if copy.is_some() && run.standing().await? == Standing::Open { copy } else { None })
}

/// Nothing is deleted until the tenant has shown that it can allocate the IP.
async fn begin(run: &mut Run<'_>, original: &Object, mut copy: Object) -> anyhow::Result<()> {
    let originals = run.tenant.of(Kind::Service);
    let unmirrored = |why: &str| Refusal {
        reason: "NotMirrored",
        message: format!("it cannot have the IP {}: {why}", copy.text("spec.clusterIP")),
    };
    if original.has("metadata.finalizers") {
        return Err(unmirrored("it has a finalizer, so it cannot be made anew").into());
    }
    let name = format!("vc-ip-probe-{}", &digest(original.uid())[..10]);
    let mut probe = json!({
        "metadata": {"namespace": original.namespace(), "name": name, "labels": {PROBE: "true"}},
        "spec": {"ports": [{"port": 1}], "ipFamilyPolicy": original.at("spec.ipFamilyPolicy")},
    });
    take_ips(&copy, &mut probe);
    match run.write(Side::Tenant, originals, Change::Create(probe)).await {
        Ok(Some(probe)) => {
            drop(run.write(Side::Tenant, originals, Change::Delete(probe.target)).await?)
        }
        Ok(None) => {}
        Err(error) if matches!(error.downcast_ref(), Some(WriteError::Refused(_))) => {
            let cause = error.root_cause().to_string();
            let cause = cause.rsplit_once("Invalid value: ").map_or(&*cause, |(_, cause)| cause);
            return Err(unmirrored(&format!(
                "{cause}; this cluster's Service range must cover the super cluster's"
            ))
            .into());
        }
        Err(error) => return Err(error),
    }
    // The API server deletes a Service's Endpoints with it.
    let manual = run
        .tenant
        .of(Kind::Endpoints)
        .find(&run.key.object)?
        .filter(|_| !original.has("spec.selector"));
    let record = json!({"service": reborn(original), "endpoints": manual.as_deref().map(reborn)});
    let mut recorded = copy.json.clone();
    recorded.put(ANNOTATIONS, keys::REMAKING, record.to_string());
    run.converge(Side::Super, run.syncer.host.of(Kind::Service), &mut copy, recorded).await?;
    finish(run, copy).await
}

async fn finish(run: &mut Run<'_>, mut copy: Object) -> anyhow::Result<()> {
    let (originals, key) = (run.tenant.of(Kind::Service), &run.key.object);
    let mut record: Value = serde_json::from_str(copy.annotation(keys::REMAKING))?;
    let mut live = originals.find_live(key).await?;
    if let Some(old) = live.take_if(|live| live.uid() == copy.annotation(keys::UID)) {
        // If it has been edited or has gained a finalizer, the record is void.
        if reborn(&old) == record["service"] && !old.has("metadata.finalizers") {
            run.write(Side::Tenant, originals, Change::Delete(old.target)).await?;
        } else {
            record.clear("", &["endpoints"]);
            live = Some(old);
        }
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

/// What creates the like of `object`, with its owners.
fn reborn(object: &Value) -> Value {
    let mut object = object.clone();
    object.clear("metadata", &["uid", "generation"]);
    object.clear("", &["status"]);
    object
}

fn take_ips(copy: &Value, service: &mut Value) {
    for field in ["spec.clusterIP", "spec.clusterIPs", "spec.ipFamilies"] {
        service.follow(copy, field);
    }
}
