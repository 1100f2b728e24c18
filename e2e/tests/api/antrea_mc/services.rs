//! Services, from a ServiceExport to every member.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::antrea_mc::{AntreaCluster, COMMON};
use mc_e2e::{Bed, after_heavy_work, kinds, until_eq};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{POD_IP, await_reason, await_settled, pair};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        members_that_agree_are_merged_and_one_that_does_not_is_told,
        an_export_says_why_it_is_invalid_and_is_withdrawn,
        both_sides_are_repaired_and_nothing_foreign_or_malformed_is_touched,
        deleting_services_with_their_exports_leaves_the_member_ready,
        ten_thousand_pods_are_imported_whole_and_too_many_are_reported,
        a_withdrawal_does_not_wait_for_a_slice_that_is_refused,
        a_withdrawal_does_not_wait_for_an_import_that_is_too_large,
    ]
}

async fn members_that_agree_are_merged_and_one_that_does_not_is_told(bed: &Bed) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    let (east, west) =
        tokio::try_join!(leader.member("east", POD_IP), leader.member("west", POD_IP))?;
    let _operators = (
        leader.start_with_webhooks(&[]).await?,
        east.operator.start(&[]).await?,
        west.operator.start(&[]).await?,
    );
    east.export("app/web", 80, &["10.1.0.1", "10.1.0.2"]).await?;
    west.await_imported("web", &["10.1.0.1", "10.1.0.2"]).await?;
    let service = west.get(kinds::SERVICE, "app/antrea-mc-web").await?;
    assert_eq!(
        service["metadata"]["annotations"],
        json!({"multicluster.antrea.io/imported-service": "true"})
    );
    let ports = json!([{"name": "http", "port": 80, "protocol": "TCP"}]);
    west.await_field(kinds::IMPORT, "app/web", "/status/clusters", json!([{"cluster": "east"}]))
        .await?;
    let spec = west.get(kinds::IMPORT, "app/web").await?["spec"].take();
    assert_eq!(
        json!([spec["type"], spec["ips"], spec["ports"], spec["sessionAffinity"]]),
        json!(["ClusterSetIP", [service["spec"]["clusterIP"]], ports, "None"])
    );
    let export = leader.get(RESOURCE_EXPORT, &format!("{COMMON}/east-app-web-endpoints")).await?;
    assert_eq!(
        export["metadata"]["labels"],
        json!({"sourceClusterID": "east", "sourceKind": "Endpoints", "sourceName": "web", "sourceNamespace": "app"})
    );
    let origin = json!({"apiVersion": "mc-operators/v1", "kind": "Member", "name": "east"});
    let subset = json!({"addresses": [{"ip": "10.1.0.1", "targetRef": origin}, {"ip": "10.1.0.2"}], "ports": [{"name": "http", "port": 8080, "protocol": "TCP"}]});
    assert_eq!(
        export["spec"],
        json!({"clusterID": "east", "kind": "Endpoints", "namespace": "app", "name": "web", "endpoints": {"subsets": [subset]}})
    );

    west.export("app/web", 81, &["10.2.0.1"]).await?;
    await_reason(&west, "app/web", "ExportRejected").await?;
    east.await_field(kinds::EXPORT, "app/web", "/status/conditions/2/reason", "PortConflict")
        .await?;
    east.apply(&slice("app/web", 0, &["10.1.0.1"])).await?;
    west.await_imported("web", &["10.1.0.1"]).await?;
    let status = leader.operator.run(&["status"]).await?.success()?;
    assert!(
        status.contains("its ports differ from those that east exports: http 80/TCP"),
        "{status}"
    );

    east.export("app/web", 81, &["10.1.0.1"]).await?;
    east.await_imported("web", &["10.1.0.1", "10.2.0.1"]).await?;
    await_reason(&west, "app/web", "Succeed").await?;
    west.await_field(kinds::SERVICE, "app/antrea-mc-web", "/spec/ports/0/targetPort", 81).await?;
    assert_eq!(
        west.get(kinds::SERVICE, "app/antrea-mc-web").await?["metadata"]["uid"],
        service["metadata"]["uid"]
    );
    await_settled(&leader, &[]).await?;
    await_settled(&west, &["--endpoint-ip-type=PodIP"]).await?;

    east.delete(kinds::EXPORT, "app/web").await?;
    west.await_imported("web", &["10.2.0.1"]).await?;
    west.delete(kinds::EXPORT, "app/web").await?;
    leader.await_names(RESOURCE_EXPORT, &[]).await?;
    west.await_names(kinds::SERVICE, &["web", "kubernetes", "antrea-mc-webhook-service"]).await?;
    west.await_names(kinds::IMPORT, &[]).await
}

async fn an_export_says_why_it_is_invalid_and_is_withdrawn(bed: &Bed) -> Result<()> {
    let (leader, east) = pair(bed, "exportSelector=via!=other").await?;
    let _operators = (leader.start_with_webhooks(&[]).await?, east.operator.start(&[]).await?);
    east.apply(&kinds::EXPORT.object("app/web", json!({}))).await?;
    await_reason(&east, "app/web", "ServiceNotFound").await?;
    east.export("app/web", 80, &[]).await?;
    await_reason(&east, "app/web", "Succeed").await?;
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    let service = east.get(kinds::SERVICE, "app/web").await?;
    east.await_imported("web", &[service["spec"]["clusterIP"].as_str().unwrap()]).await?;
    east.apply(&kinds::EXPORT.object("app/antrea-mc-web", json!({}))).await?;
    await_reason(&east, "app/antrea-mc-web", "ImportedService").await?;

    east.patch(
        kinds::SERVICE,
        "app/web",
        json!({"spec": {"type": "ExternalName", "externalName": "a.test"}}),
    )
    .await?;
    await_reason(&east, "app/web", "ServiceTypeNotSupported").await?;
    leader.await_names(RESOURCE_EXPORT, &[]).await?;
    east.patch(
        kinds::SERVICE,
        "app/web",
        json!({"spec": {"type": "ClusterIP", "clusterIP": "None", "externalName": null}}),
    )
    .await?;
    await_reason(&east, "app/web", "ServiceNoClusterIP").await?;
    let long = format!("app/{}", "n".repeat(54));
    east.export(&long, 80, &["10.1.0.1"]).await?;
    await_reason(&east, &long, "NameTooLong").await?;

    east.add_namespace("app-a").await?;
    east.export("app/a-b", 80, &["10.1.0.1"]).await?;
    await_reason(&east, "app/a-b", "Succeed").await?;
    east.export("app-a/b", 80, &["10.1.0.2"]).await?;
    await_reason(&east, "app-a/b", "NameCollision").await?;
    // The first goes to another controller, and takes its condition along.
    east.patch(kinds::EXPORT, "app/a-b", json!({"metadata": {"labels": {"via": "other"}}})).await?;
    east.await_field(kinds::EXPORT, "app/a-b", "/status/conditions/0", Value::Null).await?;
    await_reason(&east, "app-a/b", "Succeed").await?;
    east.await_names(kinds::IMPORT, &["b"]).await?;

    let theirs = json!({"type": "Valid", "status": "True", "reason": "Valid", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    east.patch_status(kinds::EXPORT, "app/a-b", json!({"conditions": [theirs]})).await?;
    east.patch(kinds::EXPORT, "app/a-b", json!({"metadata": {"labels": null}})).await?;
    east.await_warning("app", "another controller has set its condition Valid").await?;
    east.await_field(kinds::EXPORT, "app/a-b", "/status/conditions", json!([theirs])).await
}

async fn both_sides_are_repaired_and_nothing_foreign_or_malformed_is_touched(
    bed: &Bed,
) -> Result<()> {
    let (leader, east) = pair(bed, POD_IP).await?;
    let (leading, _member) = (leader.operator.start(&[]).await?, east.operator.start(&[]).await?);
    let ports = json!([{"port": 1, "protocol": "TCP"}]);
    let service = east
        .apply(&kinds::SERVICE.object("app/antrea-mc-taken", json!({"spec": {"ports": ports}})))
        .await?;
    let import = east
        .apply(
            &kinds::IMPORT
                .object("app/shared", json!({"spec": {"type": "Headless", "ports": ports}})),
        )
        .await?;
    for name in ["web", "taken", "shared"] {
        east.export(&format!("app/{name}"), 80, &["10.1.0.1"]).await?;
    }
    leader
        .await_warning(
            COMMON,
            "east does not import it: it has a Service or Endpoints app/antrea-mc-taken of its own",
        )
        .await?;
    leader.await_warning(COMMON, "another controller has the ServiceImport app/shared").await?;
    for name in ["taken", "shared"] {
        east.delete(kinds::EXPORT, &format!("app/{name}")).await?;
    }
    leader.await_names(RESOURCE_IMPORT, &["app-web-endpoints", "app-web-service"]).await?;
    east.await_imported("shared", &[]).await?;
    east.await_imported("web", &["10.1.0.1"]).await?;

    for (half, kind, key) in [
        (&leader, RESOURCE_EXPORT, "antrea-multicluster/east-app-web-endpoints"),
        (&leader, RESOURCE_IMPORT, "antrea-multicluster/app-web-endpoints"),
        (&east, kinds::SERVICE, "app/antrea-mc-web"),
    ] {
        let old = mc_e2e::eventually(key, async || half.get(kind, key).await).await?;
        half.delete(kind, key).await?;
        until_eq(key, true, async || {
            Ok(half.get(kind, key).await?["metadata"]["uid"] != old["metadata"]["uid"])
        })
        .await?;
    }
    for (field, wrong) in [
        ("selector", json!({"selector": {"a": "b"}})),
        ("externalName", json!({"type": "ExternalName", "externalName": "a.test"})),
    ] {
        east.patch(kinds::SERVICE, "app/antrea-mc-web", json!({"spec": wrong})).await?;
        east.await_field(
            kinds::SERVICE,
            "app/antrea-mc-web",
            &format!("/spec/{field}"),
            Value::Null,
        )
        .await?;
    }
    let export = "antrea-multicluster/east-app-web-service";
    leader.patch(RESOURCE_EXPORT, export, json!({"metadata": {"labels": null}})).await?;
    leader.await_field(RESOURCE_EXPORT, export, "/metadata/labels/sourceClusterID", "east").await?;
    let ip = east.get(kinds::SERVICE, "app/antrea-mc-web").await?["spec"]["clusterIPs"].take();
    east.await_field(kinds::IMPORT, "app/web", "/spec/ips", ip).await?;
    await_settled(&leader, &[]).await?;
    east.await_imported("web", &["10.1.0.1"]).await?;

    leading.stop().await?;
    leader
        .patch(
            RESOURCE_IMPORT,
            "antrea-multicluster/app-web-endpoints",
            json!({"spec": {"endpoints": {"subsets": [{"addresses": [{"ip": "junk"}]}]}}}),
        )
        .await?;
    leader.await_warning(COMMON, "spec.endpoints: invalid IP address").await?;
    east.await_imported("web", &["10.1.0.1"]).await?;
    let mut later =
        leader.get(RESOURCE_IMPORT, "antrea-multicluster/app-web-service").await?["spec"].take();
    later["namespace"] = "later".into();
    leader
        .apply(
            &RESOURCE_IMPORT
                .object("antrea-multicluster/later-web-service", json!({"spec": later})),
        )
        .await?;
    await_settled(&east, &["--endpoint-ip-type=PodIP"]).await?;
    east.add_namespace("later").await?;
    east.await_field(kinds::IMPORT, "later/web", "/spec/type", "ClusterSetIP").await?;
    assert_eq!(
        [
            east.get(kinds::SERVICE, "app/antrea-mc-taken").await?,
            east.get(kinds::IMPORT, "app/shared").await?
        ],
        [service, import]
    );
    Ok(())
}

async fn deleting_services_with_their_exports_leaves_the_member_ready(bed: &Bed) -> Result<()> {
    let (leader, east) = pair(bed, POD_IP).await?;
    let (_leading, member) = (leader.operator.start(&[]).await?, east.operator.start(&[]).await?);
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    await_reason(&east, "app/web", "Succeed").await?;

    // The member learns that the Service has gone, and waits for the leader to take the withdrawal.
    // By the time that it writes the export's status, the export has gone too.
    leader.signal_api_server(Signal::STOP)?;
    let services = r#"mc_cache_objects{cache="exported-services"}"#;
    east.delete(kinds::SERVICE, "app/web").await?;
    until_eq("the Service's end", 0.0, async || member.metric(services).await).await?;
    east.delete(kinds::EXPORT, "app/web").await?;
    leader.signal_api_server(Signal::CONT)?;
    let refused = r#"kind="ServiceExport",result="error""#;
    until_eq("a status for the deleted export", 1.0, async || member.writes(refused).await).await?;
    assert_eq!(member.probe("/readyz").await?, (200, "ok\n".to_owned()));
    leader.await_names(RESOURCE_EXPORT, &[]).await?;
    east.await_absence(kinds::SERVICE, "app/antrea-mc-web").await
}

async fn ten_thousand_pods_are_imported_whole_and_too_many_are_reported(bed: &Bed) -> Result<()> {
    let (leader, east) = pair(bed, POD_IP).await?;
    let add = async |numbers: std::ops::Range<u32>, ports: u32| {
        for number in numbers {
            let mut slice = slice("app/web", number, &addresses(number % 10 * 1000, 1000));
            slice["ports"][0]["port"] = (8080 + number / 10 * ports).into();
            east.apply(&slice).await?;
        }
        anyhow::Ok(())
    };
    east.export("app/web", 80, &[]).await?;
    add(0..10, 0).await?;
    // An unoptimised build on a busy machine could miss a renewal.
    let flags = ["--leader-elect=false"];
    let _leading = leader.operator.start(&flags).await?;
    let member = east.operator.start(&flags).await?;
    let expected = std::collections::BTreeSet::from_iter(addresses(0, 10_000));
    after_heavy_work("all pods", async || {
        let imported = east.imported("web").await?;
        ensure!(imported == expected, "there are {}", imported.len());
        Ok(())
    })
    .await?;

    member.stop().await?;
    add(10..80, 1).await?;
    let _member = east.operator.start(&flags).await?;
    after_heavy_work("the refusal", async || {
        let export = east.get(kinds::EXPORT, "app/web").await?;
        let condition = &export["status"]["conditions"][0];
        ensure!(condition["reason"] == "ExportTooLarge", "{condition}");
        Ok(())
    })
    .await?;
    assert!(east.imported("web").await? == expected);
    Ok(())
}

async fn a_withdrawal_does_not_wait_for_a_slice_that_is_refused(bed: &Bed) -> Result<()> {
    let [leader, east, west] = super::trio(bed, [POD_IP; 2]).await?;
    let (_leading, _east, importer) = tokio::try_join!(
        leader.operator.start(&[]),
        east.operator.start(&[]),
        west.operator.start(&[])
    )?;
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    west.export("app/web", 80, &["10.2.0.1"]).await?;
    west.await_imported("web", &["10.1.0.1", "10.2.0.1"]).await?;

    crate::freeze_imported_slices(&west).await?;
    west.apply(&slice("app/web", 0, &["10.2.0.1", "10.2.0.2"])).await?;
    importer.await_log("it is frozen").await?;
    east.delete(kinds::EXPORT, "app/web").await?;
    west.await_imported("web", &["10.2.0.1"]).await
}

async fn a_withdrawal_does_not_wait_for_an_import_that_is_too_large(bed: &Bed) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    let ports = Value::from_iter(
        (1..=150).map(|port| json!({"name": format!("p{port}"), "port": port, "protocol": "TCP"})),
    );
    let export = async |member: u8, count: usize| {
        let ip = |at| json!({"ip": format!("10.{member}.{}.{}", at / 250, at % 250 + 1)});
        let subset = json!({"addresses": Value::from_iter((0..count).map(ip)), "ports": ports});
        for (kind, field, content) in [
            ("Service", "service", json!({"serviceSpec": {"ports": ports}})),
            ("Endpoints", "endpoints", json!({"subsets": [subset]})),
        ] {
            let key = format!("{COMMON}/m{member}-app-web-{field}");
            let spec = json!({"clusterID": format!("m{member}"), "kind": kind, "namespace": "app", "name": "web", field: content});
            leader.apply(&RESOURCE_EXPORT.object(&key, json!({"spec": spec}))).await?;
        }
        anyhow::Ok(())
    };
    let imported = async || {
        let import = leader.get(RESOURCE_IMPORT, &format!("{COMMON}/app-web-endpoints")).await?;
        Ok(import["spec"].to_string().matches(r#""ip""#).count())
    };
    let _operator = leader.operator.start(&[]).await?;
    tokio::try_join!(export(1, 1), export(2, 700))?;
    until_eq("two members", 701, imported).await?;
    export(3, 700).await?;
    let key = format!("{COMMON}/m3-app-web-endpoints");
    leader
        .await_field(RESOURCE_EXPORT, &key, "/status/conditions/0/reason", "ConvergeFailure")
        .await?;
    leader.delete(RESOURCE_EXPORT, &format!("{COMMON}/m1-app-web-endpoints")).await?;
    until_eq("the withdrawal", 700, imported).await
}
