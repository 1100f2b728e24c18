//! Each mistake gives one message that names its cause and its fix, and fails nothing else.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::emulator::{Effect, Fault};
use mc_e2e::{Bed, kinds, until_eq};
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        no_region_or_no_credentials,
        no_identity,
        a_missing_or_external_name_service,
        a_malformed_instance,
        a_huge_export,
        no_right_to_create_namespaces,
        a_quota_reached,
        a_rollout_in_a_full_namespace_keeps_the_import,
    ]
}

async fn no_region_or_no_credentials(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    serve(&east, "demo/api", &["10.1.0.2"]).await?;

    let mut no_region = east.operator.clone();
    no_region.variables.remove("AWS_REGION");
    let operator = no_region.spawn(FAST)?;
    assert_eq!(operator.exit_code().await?, Some(1));
    assert_said_once(&operator, "no AWS Region", "set AWS_REGION");
    assert_eq!(no_region.run(&["diff"]).await?.code, Some(2));

    let mut no_credentials = east.operator.clone();
    no_credentials.variables.retain(|name, _| !name.contains("ACCESS_KEY"));
    let operator = no_credentials.start(FAST).await?;
    for export in [WEB, "demo/api"] {
        assert!(
            await_condition(&east, export, "Ready", "Failed").await?.contains("no AWS credentials")
        );
    }
    operator.await_more("mc_reconcile_errors_total", 2.0).await?;
    assert_said_once(&operator, "no AWS credentials", "IRSA or EKS Pod Identity");
    assert_eq!((complaints(&operator).len(), set.cloud_map.calls("ListNamespaces")), (1, 0));
    Ok(())
}

async fn no_identity(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let property = "cluster.clusterset.k8s.io";
    let set_id = async |id: &str| {
        east.apply(&kinds::CLUSTER_PROPERTY.object(property, json!({"spec": {"value": id}}))).await
    };
    east.delete(kinds::CLUSTER_PROPERTY, property).await?;
    let export = serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(FAST).await?;
    operator.await_more("mc_reconcile_errors_total", 4.0).await?;
    assert_said_once(
        &operator,
        "no identity",
        "create the ClusterProperty cluster.clusterset.k8s.io,",
    );
    assert_eq!((east.get(kinds::EXPORT, WEB).await?, set.cloud_map.writes()), (export, 0));
    assert!(east.operator.run(&["status"]).await?.success()?.contains("no identity"));
    assert_eq!(east.operator.run(&["diff"]).await?.code, Some(2));

    set_id("not a label").await?;
    operator.await_log("\"not a label\" is not a cluster id").await?;
    set_id("east").await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;

    // Losing the identity stops the work, and undoes none of it.
    east.delete(kinds::CLUSTER_PROPERTY, property).await?;
    operator.await_more("mc_reconcile_errors_total", 10.0).await?;
    assert_eq!((east.imported(WEB).await?.len(), set.cloud_map.instances(WEB).len()), (1, 1));
    set_id("east").await?;
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await?;
    await_imported(&east, WEB, &["10.1.0.2"]).await
}

async fn a_missing_or_external_name_service(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let operator = east.operator.start(FAST).await?;
    let external = json!({"spec": {"type": "ExternalName", "externalName": "db.example.com"}});
    east.apply(&kinds::SERVICE.object("demo/db", external)).await?;
    east.export("demo/db").await?;
    east.export("demo/typo").await?;
    let too_long = format!("demo/z{}", "z".repeat(70));
    east.export(&too_long).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;

    await_condition(&east, "demo/db", "Valid", "InvalidServiceType").await?;
    await_condition(&east, "demo/typo", "Valid", "NoService").await?;
    await_condition(&east, &too_long, "Valid", "NoService").await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    await_polls(&operator).await?;
    assert_said_once(&operator, "ExternalName", "change its type");
    assert_said_once(&operator, "there is no Service demo/typo", "create it");
    assert!(
        set.cloud_map.service("demo/db").is_none() && !east.has(kinds::IMPORT, "demo/db").await?
    );

    let table = east.operator.run(&["status"]).await?.success()?;
    assert!(
        table.lines().any(|row| row.split_whitespace().take(2).eq(["demo/typo", "no"])
            && row.contains("no Service")),
        "{table}"
    );
    let report: Value =
        serde_json::from_str(&east.operator.run(&["status", "-o", "json"]).await?.success()?)?;
    assert_eq!(
        report["exports"][2],
        json!({"namespace": "demo", "name": "web", "ready": true, "unknown": false, "problem": null, "conflicts": []})
    );
    assert_eq!(
        (&report["version"], &report["imports"][0]["readyEndpoints"]),
        (&json!(1), &json!(1))
    );

    // The export outlives its Service, without a finalizer, and works again when that is back.
    east.delete(kinds::SERVICE, WEB).await?;
    await_condition(&east, WEB, "Valid", "NoService").await?;
    assert_eq!(east.get(kinds::EXPORT, WEB).await?["metadata"]["finalizers"], Value::Null);
    await_gone(&east, kinds::IMPORT, WEB).await?;
    east.apply(&http_service(WEB)).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await
}

async fn a_malformed_instance(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    let bad = from_upstream(&set, WEB, "north", "10.3.0.2", &[("READY", "maybe")])?;
    // The API server would refuse a whole slice for either of these.
    from_upstream(&set, WEB, "north", "127.0.0.1", &[])?;
    from_upstream(&set, WEB, "north", "10.3.0.3", &[("HOSTNAME", "Not_A_Label")])?;
    from_upstream(&set, "demo/junk", "north", "10.3.0.4", &[("SERVICE_PORT", "eighty")])?;
    // It names no clusterset, so it is some other program's and no mistake.
    set.cloud_map.register(
        WEB,
        "task",
        &[("AWS_INSTANCE_IPV4".into(), "10.8.0.1".into())].into(),
    )?;
    let operator = east.operator.start(FAST).await?;

    await_imported(&east, WEB, &["10.3.0.1"]).await?;
    from_upstream(&set, WEB, "north", "10.3.0.5", &[])?;
    await_imported(&east, WEB, &["10.3.0.1", "10.3.0.5"]).await?;
    await_polls(&operator).await?;
    let notes = await_events(&east, "MalformedInstance").await?;
    assert!(
        matches!(&notes[..], [note] if note.contains("and 2 more") && note.contains("READY")),
        "{notes:?}"
    );
    assert_said_once(&operator, &bad, "correct or deregister it");
    assert_said_once(&operator, "SERVICE_PORT: \"eighty\"", "correct or deregister it");
    assert!(!east.has(kinds::IMPORT, "demo/junk").await?);

    // An export whose every instance is unreadable is not known to be gone.
    let rewrite = |ready| from_upstream(&set, "demo/api", "north", "10.3.0.6", &[("READY", ready)]);
    rewrite("true")?;
    let ips = await_ips(&east, "demo/api").await?;
    rewrite("perhaps")?;
    operator.await_log("perhaps").await?;
    rewrite("false")?;
    await_imported(&east, "demo/api", &["!10.3.0.6"]).await?;
    assert_eq!(await_ips(&east, "demo/api").await?, ips);
    Ok(())
}

async fn a_huge_export(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let operator = east.operator.start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    let before = operator.metric("process_resident_memory_bytes").await?;

    // Together these are 60 MB, and the last has 100,000 pairs of an address and a port.
    let spec = json!({"spec": {"exportedAnnotations": {"note": "x".repeat(1_000_000)}}});
    for number in 0..60 {
        let key = format!("demo/big-{number}");
        east.apply(&kinds::EXPORT.object(&key, spec.clone())).await?;
        await_condition(&east, &key, "Valid", "NoService").await?;
    }
    let ports =
        Vec::from_iter((1..=100).map(|port| json!({"name": format!("p{port}"), "port": port})));
    let pods = Vec::from_iter((0..1000).map(|pod| format!("10.7.{}.{}", pod / 250, pod % 250 + 1)));
    let mut slice = slice("demo/big-0", "a", &pods);
    slice["ports"] = json!(ports);
    east.apply(&slice).await?;
    // Cloud Map has no room for it, which spares the test a thousand registrations.
    for pod in &pods {
        from_upstream(
            &set,
            "demo/big-0",
            "far",
            &pod.replacen("10.7", "10.9", 1),
            &[("CLUSTERSET_ID", "another")],
        )?;
    }
    east.apply(&kinds::SERVICE.object("demo/big-0", json!({"spec": {"ports": ports}}))).await?;
    let message = await_condition(&east, "demo/big-0", "Ready", "Failed").await?;
    for part in ["exportedAnnotations are left out", "100000 of 100000 endpoints are left out"] {
        assert!(message.contains(part), "{message}");
    }
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await?;
    let growth = (operator.metric("process_resident_memory_bytes").await? - before) / 1e6;
    assert!(growth < 55.0, "it has grown by {growth} MB");
    Ok(())
}

async fn no_right_to_create_namespaces(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    set.cloud_map.ensure_service(RECORDS)?;
    set.cloud_map.set_faults([Fault::on("CreateHttpNamespace", Effect::Deny)]);
    let operator = east.operator.start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    operator.await_log("cannot create the Cloud Map service").await?;
    assert_said_once(&operator, CLAIMS, "IAM denies servicediscovery:CreateHttpNamespace");

    set.cloud_map.call("CreateHttpNamespace", &json!({"Name": "_mcs-clusters"}))?;
    await_holding(&set, &operator).await
}

async fn a_quota_reached(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    set.cloud_map.configure(|settings| {
        settings.instances_per_service = 2;
        settings.namespace_quota = 2;
    });
    let operator = east.operator.start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1", "10.1.0.2"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;

    // A rollout in a full service gets through, by making room.
    set_pods(&east, WEB, &["10.1.0.3", "10.1.0.4"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_3-8080", "tcp-10_1_0_4-8080"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;

    serve(&east, "demo/large", &["10.1.1.1", "10.1.1.2", "10.1.1.3"]).await?;
    east.add_namespace("second").await?;
    serve(&east, "second/web", &["10.1.2.1"]).await?;
    assert!(
        await_condition(&east, "demo/large", "Ready", "Failed")
            .await?
            .contains("quota of instances")
    );
    assert!(
        await_condition(&east, "second/web", "Ready", "Failed")
            .await?
            .contains("quota of namespaces")
    );
    set_pods(&east, WEB, &["10.1.0.3"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_3-8080"]).await?;
    operator.await_more("mc_reconcile_errors_total", 2.0).await?;
    assert_eq!(set.cloud_map.instances("demo/large").len(), 2);
    assert_said_once(&operator, "demo/large", "export fewer pods or ports");
    assert_said_once(&operator, "second/web", "Service Quotas");

    set.cloud_map.configure(|settings| settings.instances_per_service = 3);
    until_eq("the third instance", 3, async || Ok(set.cloud_map.instances("demo/large").len()))
        .await
}

async fn a_rollout_in_a_full_namespace_keeps_the_import(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    // One record and one endpoint fill it, and slow operations leave time to see any gap.
    set.cloud_map.configure(|settings| {
        settings.instances_per_namespace = 2;
        settings.operation_time = std::time::Duration::from_secs(1);
    });
    let _operator = east.operator.start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    let uid = async || anyhow::Ok(east.get(kinds::IMPORT, WEB).await?["metadata"]["uid"].take());
    let before = (uid().await?, await_ips(&east, WEB).await?);

    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await?;
    await_imported(&east, WEB, &["10.1.0.2"]).await?;
    assert_eq!((uid().await?, await_ips(&east, WEB).await?), before);
    Ok(())
}
