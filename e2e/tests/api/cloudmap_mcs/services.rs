//! What exporting a Service does, for each shape of Service.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::ClusterSet;
use mc_e2e::emulator::Settings;
use mc_e2e::{Bed, ClusterOptions, kinds, until_eq};
use serde_json::{Value, json};

use super::crds::{self, east_on_old_crds};
use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        an_export_reaches_every_cluster_and_follows_its_pods,
        clusters_join_and_leave_an_import,
        the_oldest_export_decides_whether_an_import_is_headless,
        ports_are_exported_and_imported_whole,
        ipv6_services_are_exported_and_imported,
        an_ipv6_export_fails_alone_in_an_ipv4_cluster,
        many_endpoints_fill_several_slices_and_then_nothing_is_written,
        only_namespaces_that_exist_here_import,
    ]
}

async fn an_export_reaches_every_cluster_and_follows_its_pods(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    // Each has another generation of the CRDs, and so another layout.
    let old_crds = crds::of_2022()?;
    let (east, west) = tokio::try_join!(
        set.add("cls1", ClusterOptions::default()),
        crds::add_with(bed, &set, "cls2", &old_crds, &[])
    )?;
    let operators =
        [east.operator.start(BY_RECORDS).await?, west.operator.start(BY_RECORDS).await?];
    let (key, derived) = ("demo/nginx-hello", "imported-9cfu7k5mkr");

    let export = serve(&east, key, &["10.1.0.1", "10.1.0.2"]).await?;
    await_condition(&east, key, "Ready", "Exported").await?;
    assert_eq!(east.get(kinds::EXPORT, key).await?["metadata"]["finalizers"], json!([FINALIZER]));
    let registered = &set.cloud_map.instances(key)["tcp-10_1_0_1-8080"];
    let created = created_millis(&export)?;
    let ours = [
        ("SERVICE_EXPORT_CREATION_TIMESTAMP", &*created),
        ("K8S_CONTROLLER", &registered["K8S_CONTROLLER"]),
    ];
    assert_eq!(*registered, upstream_attributes("cls1", "10.1.0.1", &ours));

    await_imported(&east, key, &["10.1.0.1", "10.1.0.2"]).await?;
    await_imported(&west, key, &["10.1.0.1", "10.1.0.2"]).await?;
    let ips = await_ips(&west, key).await?;
    let import = west.get(kinds::IMPORT, key).await?;
    let service = west.get(kinds::SERVICE, &format!("demo/{derived}")).await?;
    let annotation = format!(r#"[{{"cluster":"cls1","derived-service":"{derived}"}}]"#);
    assert_eq!(
        import["metadata"]["annotations"]["multicluster.k8s.aws/derived-service"],
        annotation
    );
    let ports = json!([{"name": "http", "protocol": "TCP", "port": 80}]);
    assert_eq!(
        import["spec"],
        json!({"type": "ClusterSetIP", "ips": [service["spec"]["clusterIP"]], "ports": ports, "sessionAffinity": "None"})
    );
    assert_eq!(import["status"], json!({"clusters": [{"cluster": "cls1"}]}));
    assert_eq!(service["metadata"]["ownerReferences"][0]["uid"], import["metadata"]["uid"]);
    assert_eq!(service["spec"]["ports"][0]["targetPort"], 8080);
    let slices = west.derived(kinds::SLICE, key).await?;
    assert_eq!(slices[0]["metadata"]["labels"]["kubernetes.io/service-name"], derived);
    assert_eq!(slices[0]["metadata"]["ownerReferences"][0]["uid"], service["metadata"]["uid"]);

    // Readiness follows. An unset one is ready, and only the exporter keeps the node's name.
    let mut changed = slice(key, "a", &["!10.1.0.1", "10.1.0.3"]);
    changed["endpoints"][1] =
        json!({"addresses": ["10.1.0.3"], "hostname": "web-0", "nodeName": "n1"});
    east.apply(&changed).await?;
    for (member, node) in [(&east, json!("n1")), (&west, Value::Null)] {
        await_imported(member, key, &["!10.1.0.1", "10.1.0.3"]).await?;
        let endpoint = member.derived(kinds::SLICE, key).await?[0]["endpoints"][1].take();
        assert_eq!((&endpoint["hostname"], &endpoint["nodeName"]), (&json!("web-0"), &node));
    }

    // The import and its IP outlast the pods.
    set_pods(&east, key, &[]).await?;
    await_imported(&west, key, &[]).await?;
    await_polls(&operators[1]).await?;
    set_pods(&east, key, &["10.1.0.4"]).await?;
    await_imported(&west, key, &["10.1.0.4"]).await?;
    let later = west.get(kinds::IMPORT, key).await?;
    assert_eq!(
        (&later["metadata"]["uid"], &later["spec"]["ips"]),
        (&import["metadata"]["uid"], &ips)
    );

    east.delete(kinds::EXPORT, key).await?;
    await_gone(&east, kinds::EXPORT, key).await?;
    assert_eq!(
        (set.cloud_map.instances(key).len(), set.cloud_map.instances(RECORDS).len()),
        (0, 0)
    );
    for (member, operator) in [&east, &west].into_iter().zip(&operators) {
        await_gone(member, kinds::IMPORT, key).await?;
        until_eq("its Service to go", 0, async || {
            Ok(member.derived(kinds::SERVICE, key).await?.len())
        })
        .await?;
        await_imported(member, key, &[]).await?;
        assert_eq!(complaints(operator), [""; 0]);
        // The API server raises Events of its own about Services.
        let mut events = member.list(kinds::EVENT, "demo", "").await?;
        events.retain(|event| event["reportingController"] == "cloudmap-mcs");
        assert_eq!(events, [Value::Null; 0]);
    }
    Ok(())
}

async fn clusters_join_and_leave_an_import(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    from_upstream(&set, WEB, "stranger", "10.9.0.1", &[("CLUSTERSET_ID", "another")])?;
    let _operator = east.operator.start(FAST).await?;
    let ips = await_ips(&east, WEB).await?;

    let south = from_upstream(&set, WEB, "south", "10.4.0.1", &[])?;
    await_imported(&east, WEB, &["10.3.0.1", "10.4.0.1"]).await?;
    let service = derived_service(&east, WEB, "south").await?;
    await_field(
        &east,
        kinds::IMPORT,
        WEB,
        "/spec/ips",
        json!([ips[0], service["spec"]["clusterIP"]]),
    )
    .await?;
    let clusters = json!([{"cluster": "north"}, {"cluster": "south"}]);
    await_field(&east, kinds::IMPORT, WEB, "/status/clusters", clusters).await?;
    let import = east.get(kinds::IMPORT, WEB).await?;
    assert!(
        import["metadata"]["annotations"].to_string().contains(&text(&service["metadata"]["name"]))
    );

    set.cloud_map.deregister(WEB, &south)?;
    await_gone(&east, kinds::SERVICE, &key_of(&service)).await?;
    assert_eq!(east.imported(WEB).await?, ["10.3.0.1"]);
    await_field(&east, kinds::IMPORT, WEB, "/status/clusters", json!([{"cluster": "north"}]))
        .await?;
    let import = east.get(kinds::IMPORT, WEB).await?;
    assert_eq!(import["spec"]["ips"], ips);
    assert!(!import["metadata"]["annotations"].to_string().contains("south"));
    Ok(())
}

async fn the_oldest_export_decides_whether_an_import_is_headless(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    let _operator = east.operator.start(FAST).await?;
    let mut headless = http_service(WEB);
    headless["spec"]["clusterIP"] = "None".into();
    east.apply(&headless).await?;
    set_pods(&east, WEB, &["10.1.0.1"]).await?;
    east.export(WEB).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    assert_eq!(set.cloud_map.instances(WEB)["tcp-10_1_0_1-8080"]["SERVICE_TYPE"], "Headless");
    let spec = east.get(kinds::IMPORT, WEB).await?["spec"].take();
    assert_eq!((&spec["type"], &spec["ips"]), (&json!("Headless"), &Value::Null));
    assert_eq!(derived_service(&east, WEB, "east").await?["spec"]["clusterIP"], "None");

    let older = from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    await_field(&east, kinds::IMPORT, WEB, "/spec/type", json!("ClusterSetIP")).await?;
    assert_eq!(await_ips(&east, WEB).await?.as_array().map(Vec::len), Some(2));
    await_imported(&east, WEB, &["10.1.0.1", "10.3.0.1"]).await?;

    set.cloud_map.deregister(WEB, &older)?;
    await_field(&east, kinds::IMPORT, WEB, "/spec/type", json!("Headless")).await?;
    assert_eq!(east.get(kinds::IMPORT, WEB).await?["spec"]["ips"], Value::Null);
    await_imported(&east, WEB, &["10.1.0.1"]).await
}

async fn ports_are_exported_and_imported_whole(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    let _operator = east.operator.start(FAST).await?;
    let mut ports = json!([
        {"name": "alt", "protocol": "TCP", "port": 81, "targetPort": "web"},
        {"name": "dns", "protocol": "UDP", "port": 53, "targetPort": 53},
        {"name": "http", "protocol": "TCP", "port": 80, "targetPort": "web"},
    ]);
    east.apply(&kinds::SERVICE.object(WEB, json!({"spec": {"ports": ports}}))).await?;
    let slice_ports = |name: &str, web: u16| {
        json!([
            {"name": name, "protocol": "TCP", "port": web},
            {"name": "dns", "protocol": "UDP", "port": 53},
            {"name": "http", "protocol": "TCP", "port": web},
        ])
    };
    let set_slice = async |suffix: &str, address: &str, ports: Value| {
        let mut slice = slice(WEB, suffix, &[address]);
        slice["ports"] = ports;
        east.apply(&slice).await
    };
    // The two pods give the name `web` different numbers.
    set_slice("a", "10.1.0.1", slice_ports("alt", 1111)).await?;
    set_slice("b", "10.1.0.2", slice_ports("alt", 2222)).await?;
    set_slice("no-number", "10.1.0.3", json!([{"name": "http"}])).await?;
    let mut names = slice(WEB, "fqdn", &["web.example.com"]);
    names["addressType"] = "FQDN".into();
    east.apply(&names).await?;
    east.export(WEB).await?;

    let tcp =
        ["tcp-10_1_0_1-1111", "tcp-10_1_0_1-1111-80", "tcp-10_1_0_2-2222", "tcp-10_1_0_2-2222-80"];
    await_instances(&set, WEB, &[&tcp[..], &["udp-10_1_0_1-53", "udp-10_1_0_2-53"]].concat())
        .await?;
    let imported_ports = async || {
        let mut slices = east.derived(kinds::SLICE, WEB).await?;
        slices.sort_by_key(|slice| text(&slice["endpoints"][0]["addresses"][0]));
        Ok(Value::from_iter(slices.iter().map(|slice| slice["ports"].clone())))
    };
    until_eq(
        "the slices",
        json!([slice_ports("alt", 1111), slice_ports("alt", 2222)]),
        imported_ports,
    )
    .await?;
    let derived = key_of(&derived_service(&east, WEB, "east").await?);
    await_field(&east, kinds::SERVICE, &derived, "/spec/ports", ports.clone()).await?;

    ports[0]["name"] = "admin".into();
    east.patch(kinds::SERVICE, WEB, json!({"spec": {"ports": ports}})).await?;
    set_slice("a", "10.1.0.1", slice_ports("admin", 1111)).await?;
    set_slice("b", "10.1.0.2", slice_ports("admin", 2222)).await?;
    await_field(&east, kinds::SERVICE, &derived, "/spec/ports", ports).await?;
    await_field(&east, kinds::IMPORT, WEB, "/spec/ports/0/name", json!("admin")).await?;
    until_eq(
        "the slices",
        json!([slice_ports("admin", 1111), slice_ports("admin", 2222)]),
        imported_ports,
    )
    .await?;

    // An older export has another number for `http`. Each derived Service keeps its own.
    from_upstream(&set, WEB, "north", "10.3.0.1", &[("SERVICE_PORT", "8000")])?;
    await_field(
        &east,
        kinds::IMPORT,
        WEB,
        "/spec/ports/2",
        json!({"name": "http", "protocol": "TCP", "port": 8000}),
    )
    .await?;
    assert_eq!(east.get(kinds::SERVICE, &derived).await?["spec"]["ports"][2]["port"], 80);
    Ok(())
}

async fn ipv6_services_are_exported_and_imported(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let east = set.add("east", DUAL_STACK).await?;
    let _operator = east.operator.start(FAST).await?;
    let mut service = http_service(WEB);
    service["spec"]["ipFamilies"] = json!(["IPv6", "IPv4"]);
    service["spec"]["ipFamilyPolicy"] = "RequireDualStack".into();
    east.apply(&service).await?;
    east.apply(&slice(WEB, "v6", &["2001:db8::1"])).await?;
    east.apply(&slice(WEB, "v4", &["10.1.0.1"])).await?;
    east.export(WEB).await?;

    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_instances(&set, WEB, &["tcp-10_1_0_1-8080", "tcp-2001_db8__1-8080"]).await?;
    assert_eq!(seen_by_upstream(&set, WEB), ["tcp-2001_db8__1-8080"]);
    assert_eq!(
        set.cloud_map.instances(WEB)["tcp-2001_db8__1-8080"]["AWS_INSTANCE_IPV6"],
        "2001:db8::1"
    );
    await_imported(&east, WEB, &["10.1.0.1", "2001:db8::1"]).await?;
    assert!(text(&await_ips(&east, WEB).await?[1]).starts_with("fd00:96::"));

    // Upstream exports both families of a dual-stack Service. They get a slice each.
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    from_upstream(&set, WEB, "north", "2001:db8::3", &[])?;
    await_imported(&east, WEB, &["10.1.0.1", "10.3.0.1", "2001:db8::1", "2001:db8::3"]).await?;
    assert_eq!(east.derived(kinds::SLICE, WEB).await?.len(), 4);
    Ok(())
}

async fn an_ipv6_export_fails_alone_in_an_ipv4_cluster(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    from_upstream(&set, WEB, "north", "2001:db8::3", &[])?;
    from_upstream(&set, WEB, "south", "10.4.0.1", &[])?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.4.0.1"]).await?;
    assert_eq!(await_ips(&east, WEB).await?.as_array().map(Vec::len), Some(1));
    assert!(await_events(&east, "ImportFailed").await?[0].contains("IPv6"));
    operator.await_more("mc_reconcile_errors_total{queue=\"import\"}", 2.0).await?;
    assert_said_once(&operator, "cannot create Service", "not configured on this cluster");
    Ok(())
}

async fn many_endpoints_fill_several_slices_and_then_nothing_is_written(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let mut addresses: Vec<_> = (1..=250).map(|host| format!("10.1.0.{host}")).collect();
    east.apply(&http_service(WEB)).await?;
    for (number, chunk) in addresses.chunks(100).enumerate() {
        east.apply(&slice(WEB, &number.to_string(), chunk)).await?;
    }
    east.export(WEB).await?;
    let operator = east.operator.start(FAST).await?;
    addresses.sort();
    until_eq("all endpoints", addresses, async || east.imported(WEB).await).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    assert_eq!(east.derived(kinds::SLICE, WEB).await?.len(), 3);
    // A write is counted only once its reply is in.
    await_polls(&operator).await?;

    let slice_writes = async || operator.writes(r#"kind="EndpointSlice""#).await;
    let (slices_before, cloud_map_before) = (slice_writes().await?, set.cloud_map.export_writes());
    let mut changed = east.get(kinds::SLICE, "demo/web-1").await?;
    changed["endpoints"][0]["conditions"]["ready"] = false.into();
    east.patch(kinds::SLICE, "demo/web-1", json!({"endpoints": changed["endpoints"]})).await?;
    let is_unready = async || Ok(east.imported(WEB).await?.contains(&"!10.1.0.101".to_owned()));
    until_eq("one endpoint to turn unready", true, is_unready).await?;
    let written = async || Ok(set.cloud_map.export_writes() - cloud_map_before);
    until_eq("the writes to Cloud Map", 3, written).await?;
    await_polls(&operator).await?;
    assert_eq!(
        (slice_writes().await? - slices_before, set.cloud_map.export_writes() - cloud_map_before),
        // The endpoint, the new record and the old.
        (1.0, 3)
    );

    operator.stop().await?;
    let restarted = east.operator.start(FAST).await?;
    await_holding(&set, &restarted).await?;
    await_polls(&restarted).await?;
    assert!(restarted.metric("mc_reconciles_total{queue=\"import\"}").await? > 0.0);
    assert_eq!(
        (writes(&restarted).await?, set.cloud_map.export_writes() - cloud_map_before),
        (0.0, 3)
    );
    Ok(())
}

async fn only_namespaces_that_exist_here_import(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let east =
        set.add("east", ClusterOptions { controllers: true, ..ClusterOptions::default() }).await?;
    from_upstream(&set, "later/api", "north", "10.3.0.1", &[])?;
    from_upstream(&set, WEB, "north", "10.3.0.2", &[])?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.3.0.2"]).await?;
    assert!(!east.has(kinds::NAMESPACE, "later").await?);

    for _ in 0..2 {
        east.add_namespace("later").await?;
        await_imported(&east, "later/api", &["10.3.0.1"]).await?;
        serve(&east, "later/own", &["10.1.0.1"]).await?;
        await_condition(&east, "later/own", "Ready", "Exported").await?;

        // Our finalizer and our imports must not keep the namespace alive.
        east.delete(kinds::NAMESPACE, "later").await?;
        await_gone(&east, kinds::NAMESPACE, "later").await?;
        assert_eq!(set.cloud_map.instances("later/own").len(), 0);
    }
    assert_eq!(operator.logged("ERROR"), [""; 0]);
    Ok(())
}
