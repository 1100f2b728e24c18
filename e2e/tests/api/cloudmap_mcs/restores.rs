//! The cluster is restored from a backup, and others have put their marks on what is imported.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::Member;
use mc_e2e::{Bed, kinds, until_eq};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        restored_objects_are_adopted_with_their_ips_and_others_labels,
        a_snapshot_restore_is_no_twin_and_keeps_the_imports,
    ]
}

/// The import, its Service and its slices.
async fn objects(member: &Member) -> Result<Vec<Value>> {
    let mut objects = vec![member.get(kinds::IMPORT, WEB).await?];
    objects.extend(member.derived(kinds::SERVICE, WEB).await?);
    objects.extend(member.derived(kinds::SLICE, WEB).await?);
    Ok(objects)
}

/// Waits until the Service has `ips` and is the import's, and both slices are the Service's.
async fn await_adoption(member: &Member, ips: &Value) -> Result<()> {
    mc_e2e::eventually("the adoption", async || {
        let all = objects(member).await?;
        let [import, service, slices @ ..] = &all[..] else { anyhow::bail!("there is no Service") };
        let owner = |object: &Value| object["metadata"]["ownerReferences"][0]["uid"].clone();
        let uid = &service["metadata"]["uid"];
        anyhow::ensure!(owner(service) == import["metadata"]["uid"], "{service}");
        anyhow::ensure!(
            service["spec"]["clusterIPs"] == *ips && import["spec"]["ips"] == *ips,
            "{service}"
        );
        anyhow::ensure!(slices.len() == 2, "there are {} slices", slices.len());
        for slice in slices {
            anyhow::ensure!(
                owner(slice) == *uid && slice["endpoints"][0]["targetRef"]["uid"] == *uid,
                "{slice}"
            );
        }
        Ok(())
    })
    .await
}

async fn restored_objects_are_adopted_with_their_ips_and_others_labels(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let export =
        |labels| east.patch(kinds::EXPORT, WEB, json!({"spec": {"exportedLabels": labels}}));
    export(json!({"tier": "gold"})).await?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.1.0.1", "10.3.0.1"]).await?;
    let ips = await_ips(&east, WEB).await?;
    let theirs = json!({"metadata": {"labels": {"team": "a"}, "annotations": {"note": "b"}}});
    let of_kinds = [kinds::IMPORT, kinds::SERVICE, kinds::SLICE, kinds::SLICE];
    for (kind, object) in of_kinds.into_iter().zip(objects(&east).await?) {
        east.patch(kind, &key_of(&object), theirs.clone()).await?;
    }
    let marks = async || {
        let of = |object: &Value| {
            text(&object["metadata"]["labels"]["team"])
                + &text(&object["metadata"]["annotations"]["note"])
        };
        anyhow::Ok(Vec::from_iter(objects(&east).await?.iter().map(of)))
    };

    operator.stop().await?;
    let restored = [kinds::SERVICE, kinds::SLICE, kinds::EXPORT, kinds::IMPORT];
    east.recreate(&restored, |object| object["metadata"]["namespace"] == "demo").await?;
    let uids = imported_metadata(&east, WEB, "uid").await?;
    let operator = east.operator.start(FAST).await?;
    await_adoption(&east, &ips).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    export(json!({"tier": null})).await?;
    await_imported(&east, WEB, &["10.1.0.2", "10.3.0.1"]).await?;
    await_field(&east, kinds::IMPORT, WEB, "/metadata/labels", json!({"team": "a"})).await?;
    assert_eq!(imported_metadata(&east, WEB, "uid").await?, uids);
    assert_eq!(marks().await?, ["ab"; 4]);

    // Velero also leaves out a Service's IP, so that it gets a new one.
    operator.stop().await?;
    let mut service = east.get(kinds::SERVICE, WEB_SINGLE).await?;
    east.delete(kinds::SERVICE, WEB_SINGLE).await?;
    let metadata = service["metadata"].take();
    let metadata = json!({"labels": metadata["labels"], "annotations": metadata["annotations"]});
    let spec = json!({"ports": service["spec"]["ports"], "clusterIP": "10.96.0.99"});
    east.apply(&kinds::SERVICE.object(WEB_SINGLE, json!({"metadata": metadata, "spec": spec})))
        .await?;
    east.recreate(&[kinds::SLICE], |object| object["metadata"]["namespace"] == "demo").await?;
    let operator = east.operator.start(FAST).await?;
    await_adoption(&east, &ips).await?;
    assert_eq!(marks().await?, ["ab"; 4]);
    assert_eq!(complaints(&operator), [""; 0]);
    Ok(())
}

async fn a_snapshot_restore_is_no_twin_and_keeps_the_imports(bed: &Bed) -> Result<()> {
    let (set, mut east) = east_alone(bed).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let flags = [FAST[0], FAST[1], "--leader-elect=false"];
    let first = east.operator.start(&flags).await?;
    await_imported(&east, WEB, &["10.1.0.1", "10.3.0.1"]).await?;
    let ips = await_ips(&east, WEB).await?;
    let uids = imported_metadata(&east, WEB, "uid").await?;
    let snapshot = east.snapshot().await?;

    // The first restore is under a running process, and before the second it crashes.
    let mut operator = first;
    for crashes in [false, true] {
        set_pods(&east, WEB, &["10.1.0.2"]).await?;
        serve(&east, "demo/later", &["10.1.1.1"]).await?;
        await_imported(&east, "demo/later", &["10.1.1.1"]).await?;
        await_instances(&set, WEB, &["tcp-10_1_0_2-8080", "tcp-10_3_0_1-8080"]).await?;
        if crashes {
            operator.signal(Signal::KILL)?;
        }
        east.cluster.restore(&snapshot).await?;
        if crashes {
            operator = east.operator.start(&flags).await?;
        }
        await_instances(&set, WEB, &["tcp-10_1_0_1-8080", "tcp-10_3_0_1-8080"]).await?;
        await_instances(&set, "demo/later", &[]).await?;
        await_adoption(&east, &ips).await?;
        until_eq("the objects", uids.clone(), async || imported_metadata(&east, WEB, "uid").await)
            .await?;
        assert_eq!(operator.logged("another cluster"), [""; 0]);
    }
    Ok(())
}
