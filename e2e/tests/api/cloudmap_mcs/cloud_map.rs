//! Living with Cloud Map as it is: paged, slow, lagging and at times broken.

use std::time::Duration;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::emulator::{Effect, Fault};
use mc_e2e::{Bed, kinds, until_eq};
use rustix::process::Signal;
use serde_json::json;

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        every_kind_of_namespace_is_used_as_it_needs,
        a_shared_namespace_is_used_only_if_its_owner_is_named,
        throttled_lists_stall_no_export_whose_ids_are_known,
        an_import_follows_our_own_pods_while_cloud_map_is_away,
        lagging_reads_leak_no_instance,
        lost_replies_and_failed_operations_are_made_good,
        one_broken_service_holds_up_no_other,
        throttling_is_said_once_and_outlasted,
        an_empty_answer_withdraws_no_export,
        a_failed_write_hides_no_endpoint_from_upstream,
        nothing_imported_is_lost_while_cloud_map_is_unreachable,
        what_is_deleted_in_cloud_map_comes_back,
    ]
}

async fn every_kind_of_namespace_is_used_as_it_needs(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let cloud_map = &set.cloud_map;
    // With pages this small, some pages of a filtered list are empty.
    cloud_map.configure(|settings| settings.page_size = 3);
    cloud_map.call("CreatePrivateDnsNamespace", &json!({"Name": "private", "Vpc": "vpc-1"}))?;
    cloud_map.call("CreatePublicDnsNamespace", &json!({"Name": "public"}))?;
    // A name that is used again gets another HttpName.
    cloud_map.call("CreateHttpNamespace", &json!({"Name": "reused"}))?;
    let named = |name: &str| -> Result<_> {
        let mut all = Vec::new();
        let mut input = json!({"Filters": [{"Name": "NAME", "Values": [name]}]});
        loop {
            let mut page = cloud_map.call("ListNamespaces", &input)?;
            all.extend(page["Namespaces"].as_array().into_iter().flatten().cloned());
            input["NextToken"] = page["NextToken"].take();
            if input["NextToken"].is_null() {
                return Ok(all);
            }
        }
    };
    cloud_map.call("DeleteNamespace", &json!({"Id": named("reused")?[0]["Id"]}))?;
    cloud_map.call("CreateHttpNamespace", &json!({"Name": "reused"}))?;
    assert_ne!(named("reused")?[0]["Properties"]["HttpProperties"]["HttpName"], "reused");

    let namespaces = ["private", "public", "reused"];
    let pods = ["10.1.0.1", "10.1.0.2", "10.1.0.3", "10.1.0.4"];
    for namespace in namespaces {
        east.add_namespace(namespace).await?;
        serve(&east, &format!("{namespace}/web"), &pods).await?;
    }
    let operator = east.operator.start(FAST).await?;
    for namespace in namespaces {
        await_imported(&east, &format!("{namespace}/web"), &pods).await?;
    }

    let service = |key| cloud_map.service(key).unwrap_or_default();
    assert_eq!(
        service("private/web")["DnsConfig"]["DnsRecords"],
        json!([{"Type": "SRV", "TTL": 60}])
    );
    assert_eq!(service("private/_mcs-exports")["Type"], "HTTP");
    assert_eq!(service("public/web")["NamespaceId"], named("public")?[1]["Id"]);
    assert_eq!(named("public")?[1]["Type"], "HTTP");
    assert_eq!(cloud_map.calls("CreateHttpNamespace"), 2, "one is for the claims");

    // The finalizer waits for instances on every page.
    east.delete(kinds::EXPORT, "reused/web").await?;
    await_gone(&east, kinds::EXPORT, "reused/web").await?;
    assert_eq!(cloud_map.instances("reused/web").len(), 0);
    assert_eq!(complaints(&operator), [""; 0]);
    Ok(())
}

async fn a_shared_namespace_is_used_only_if_its_owner_is_named(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let cloud_map = &set.cloud_map;
    // The other account's is the older, and has an instance that claims to be of the clusterset.
    cloud_map.share_namespace("demo");
    cloud_map.share_namespace("_mcs-clusters");
    from_upstream(&set, "demo/theirs", "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_polls(&operator).await?;
    assert_eq!(cloud_map.service(WEB).unwrap_or_default()["ResourceOwner"], "111122223333");
    assert!(!east.has(kinds::IMPORT, "demo/theirs").await?);
    operator.stop().await?;

    let refused = east.operator.run(&["diff", "--namespace-owner=4444"]).await?;
    assert!(refused.code == Some(2) && refused.stderr.contains("12 digits"), "{refused:?}");
    let _named = east.operator.start(&[FAST[0], "--namespace-owner=444455556666"]).await?;
    await_imported(&east, "demo/theirs", &["10.3.0.1"]).await?;
    serve(&east, "demo/api", &["10.1.0.2"]).await?;
    await_condition(&east, "demo/api", "Ready", "Exported").await?;
    assert_eq!(cloud_map.service("demo/api").unwrap_or_default()["ResourceOwner"], "444455556666");
    east.delete(kinds::EXPORT, "demo/api").await?;
    await_gone(&east, kinds::EXPORT, "demo/api").await?;
    assert_eq!(cloud_map.instances("demo/api").len(), 0);

    // A namespace of our own would be one that the owner's clusters never read.
    east.add_namespace("unshared").await?;
    serve(&east, "unshared/web", &["10.1.0.3"]).await?;
    let message = await_condition(&east, "unshared/web", "Ready", "Failed").await?;
    assert!(message.contains("444455556666 shares no Cloud Map namespace"), "{message}");
    assert!(!cloud_map.namespaces().contains(&"unshared".to_owned()));
    Ok(())
}

async fn throttled_lists_stall_no_export_whose_ids_are_known(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    for service in [WEB, RECORDS, "demo/api"] {
        set.cloud_map.ensure_service(service)?;
    }
    serve(&east, WEB, &["10.1.0.1"]).await?;
    serve(&east, "demo/api", &["10.1.1.1"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, "demo/api", &["10.1.1.1"]).await?;

    let lists = ["ListServices", "ListNamespaces"].map(|list| Fault::on(list, Effect::Throttle));
    set.cloud_map.set_faults(lists);
    for list in ["ListServices", "ListNamespaces"] {
        let failures = format!("cloudmap_mcs_calls_total{{operation=\"{list}\",result=\"error\"");
        operator.await_more(&failures, 1.0).await?;
    }
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await?;

    // Neither does a service that is gone, nor one that is new, need a list.
    set.cloud_map.lose("demo/api");
    set_pods(&east, "demo/api", &["10.1.1.2"]).await?;
    serve(&east, "demo/new", &["10.1.2.1"]).await?;
    await_instances(&set, "demo/api", &["tcp-10_1_1_2-8080"]).await?;
    await_condition(&east, "demo/new", "Ready", "Exported").await?;
    east.delete(kinds::EXPORT, WEB).await?;
    await_gone(&east, kinds::EXPORT, WEB).await
}

async fn an_import_follows_our_own_pods_while_cloud_map_is_away(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.1.0.1", "10.3.0.1"]).await?;
    let spec = async || anyhow::Ok(east.get(kinds::IMPORT, WEB).await?["spec"].take());
    await_ips(&east, WEB).await?;
    await_field(&east, kinds::IMPORT, WEB, "/spec/sessionAffinity", json!("None")).await?;
    let before = spec().await?;

    set.cloud_map.set_faults([Fault::all(Effect::Hang)]);
    set_pods(&east, WEB, &["!10.1.0.1", "10.1.0.2"]).await?;
    await_imported(&east, WEB, &["!10.1.0.1", "10.1.0.2", "10.3.0.1"]).await?;

    // This process has never heard of north but from the slices.
    operator.stop().await?;
    set.cloud_map.unplug();
    set_pods(&east, WEB, &["10.1.0.3"]).await?;
    let _restarted = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.1.0.3", "10.3.0.1"]).await?;
    assert_eq!(routes(&east, WEB_SINGLE).await?, ["TCP/80 10.1.0.3", "TCP/80 10.3.0.1"]);
    assert_eq!(spec().await?, before);
    east.delete(kinds::EXPORT, WEB).await?;
    await_imported(&east, WEB, &["10.3.0.1"]).await?;
    assert_eq!(await_ips(&east, WEB).await?, before["ips"]);
    Ok(())
}

async fn lagging_reads_leak_no_instance(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, "demo/other", "north", "10.3.0.1", &[])?;
    let operator = east.operator.start(FAST).await?;
    await_holding(&set, &operator).await?;
    // No read shows any write of this test.
    set.cloud_map.configure(|settings| {
        settings.discovery_lag = Duration::from_secs(3600);
        settings.list_lag = Duration::from_secs(3600);
    });
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_1-8080"]).await?;
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await?;

    east.delete(kinds::EXPORT, WEB).await?;
    await_gone(&east, kinds::EXPORT, WEB).await?;
    assert_eq!(
        (set.cloud_map.instances(WEB).len(), set.cloud_map.instances(RECORDS).len()),
        (0, 0)
    );
    // Two endpoints, each with its record.
    assert_eq!([registrations(&set, "web"), registrations(&set, "_mcs-exports")], [2, 2]);
    assert_eq!(complaints(&operator), [""; 0]);
    Ok(())
}

async fn lost_replies_and_failed_operations_are_made_good(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    set.cloud_map.configure(|settings| settings.operation_time = Duration::from_millis(1500));
    let operator = east.operator.start(FAST).await?;
    await_holding(&set, &operator).await?;
    // The SDK's retry of a lost call finds the first one running, or done.
    set.cloud_map.set_faults([
        Fault::on("CreateHttpNamespace", Effect::LoseReply).times(1),
        Fault::on("CreateService", Effect::LoseReply).times(1),
        Fault::on("RegisterInstance", Effect::LoseReply).for_service("web").times(1),
        Fault::on("DeregisterInstance", Effect::LoseReply).times(1),
    ]);
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await?;
    assert_eq!(complaints(&operator), [""; 0]);

    set.cloud_map.configure(|settings| settings.operation_time = Duration::ZERO);
    set.cloud_map.set_faults([Fault::on("RegisterInstance", Effect::FailOperation)]);
    set_pods(&east, WEB, &["10.1.0.2", "10.1.0.3"]).await?;
    assert!(await_condition(&east, WEB, "Ready", "Failed").await?.contains("INTERNAL_FAILURE"));
    set.cloud_map.set_faults([]);
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080", "tcp-10_1_0_3-8080"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await.map(drop)
}

async fn one_broken_service_holds_up_no_other(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    for (service, address) in [("demo/failing", "10.3.0.1"), ("demo/hanging", "10.3.0.2")] {
        from_upstream(&set, service, "north", address, &[])?;
    }
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, "demo/failing", &["10.3.0.1"]).await?;
    await_imported(&east, "demo/hanging", &["10.3.0.2"]).await?;

    set.cloud_map.set_faults([
        Fault::on("DiscoverInstances", Effect::ServerError).for_service("failing"),
        Fault::on("DiscoverInstances", Effect::Hang).for_service("hanging"),
        Fault::on("RegisterInstance", Effect::StallOperation).for_service("stalled"),
    ]);
    serve(&east, "demo/stalled", &["10.1.0.1"]).await?;
    until_eq("its record", 1, async || Ok(set.cloud_map.instances(RECORDS).len())).await?;
    serve(&east, WEB, &["10.1.0.2"]).await?;
    await_imported(&east, WEB, &["10.1.0.2"]).await?;
    operator.await_log("Cloud Map is failing (HTTP 500)").await?;
    assert_eq!(east.imported("demo/failing").await?, ["10.3.0.1"]);
    assert_eq!(east.imported("demo/hanging").await?, ["10.3.0.2"]);
    assert_eq!(set.cloud_map.instances("demo/stalled").len(), 0);

    set.cloud_map.set_faults([]);
    await_instances(&set, "demo/stalled", &["tcp-10_1_0_1-8080"]).await?;
    from_upstream(&set, "demo/hanging", "north", "10.3.0.3", &[])?;
    await_imported(&east, "demo/stalled", &["10.1.0.1"]).await?;
    await_imported(&east, "demo/hanging", &["10.3.0.2", "10.3.0.3"]).await
}

async fn throttling_is_said_once_and_outlasted(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let operator = east.operator.start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;

    set.cloud_map.set_faults([Fault::all(Effect::Throttle)]);
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    assert!(await_condition(&east, WEB, "Ready", "Failed").await?.contains("throttling"));
    operator.await_more("mc_reconcile_errors_total", 3.0).await?;
    assert_said_once(&operator, "throttling", "--poll-interval");
    assert_eq!(east.imported(WEB).await?, ["10.1.0.2"]);

    set.cloud_map.set_faults([Fault::on("RegisterInstance", Effect::Deny)]);
    operator.await_log("IAM denies servicediscovery:RegisterInstance").await?;
    set.cloud_map.set_faults([]);
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await
}

async fn an_empty_answer_withdraws_no_export(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.3.0.1"]).await?;

    set.cloud_map.set_faults([Fault::on("DiscoverInstances", Effect::EmptyReply)]);
    operator.await_log("an answer is empty").await?;
    operator.await_more("mc_reconcile_errors_total", 3.0).await?;
    assert_eq!(east.imported(WEB).await?, ["10.3.0.1"]);

    // After a restart the lists are all that it knows.
    drop(operator);
    for list in ["ListNamespaces", "ListServices"] {
        set.cloud_map.set_faults([Fault::on(list, Effect::EmptyReply)]);
        let operator = east.operator.start(FAST).await?;
        operator.await_log("an answer is empty").await?;
        operator.await_more("mc_reconcile_errors_total", 2.0).await?;
        assert_eq!(east.imported(WEB).await?, ["10.3.0.1"], "{list}");
    }
    Ok(())
}

async fn a_failed_write_hides_no_endpoint_from_upstream(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let _operator = east.operator.start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;

    let failure = Fault::on("RegisterInstance", Effect::FailOperation).for_service("web");
    set.cloud_map.set_faults([failure.times(1)]);
    set_pods(&east, WEB, &["!10.1.0.1"]).await?;
    let ready = async || Ok(set.cloud_map.instances(WEB)["tcp-10_1_0_1-8080"]["READY"].clone());
    until_eq("the instance to turn unready", "false", ready).await?;
    let instances = set.cloud_map.instances(WEB);
    assert!(instances["tcp-10_1_0_1-8080"].contains_key("CLUSTERSET_ID"), "{instances:?}");
    Ok(())
}

async fn nothing_imported_is_lost_while_cloud_map_is_unreachable(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let gone = from_upstream(&set, "demo/api", "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    for (import, cluster) in [(WEB, "east"), ("demo/api", "north")] {
        await_ips(&east, import).await?;
        // The status is written last.
        await_field(&east, kinds::IMPORT, import, "/status/clusters/0/cluster", cluster.into())
            .await?;
    }
    let versions = async || -> Result<_> {
        let of = async |import| imported_metadata(&east, import, "resourceVersion").await;
        Ok((of(WEB).await?, of("demo/api").await?))
    };
    let before = versions().await?;

    set.cloud_map.unplug();
    east.delete(kinds::EXPORT, WEB).await?;
    operator.await_more("mc_reconcile_errors_total", 8.0).await?;
    assert_said_once(&operator, "cannot reach Cloud Map: Connection refused", "check the network");

    // A process that starts during the outage knows nothing, and must not take that for "empty".
    operator.signal(Signal::KILL)?;
    let restarted = east.operator.start(&[FAST[0], "--leader-elect=false"]).await?;
    restarted.await_more("mc_reconcile_errors_total", 4.0).await?;
    assert_eq!(restarted.probe("/readyz").await?.0, 200);
    assert_eq!(versions().await?, before);
    assert!(east.has(kinds::EXPORT, WEB).await?);

    set.cloud_map.deregister("demo/api", &gone)?;
    set.cloud_map.plug_in().await?;
    await_gone(&east, kinds::EXPORT, WEB).await?;
    await_gone(&east, kinds::IMPORT, WEB).await?;
    await_gone(&east, kinds::IMPORT, "demo/api").await
}

async fn what_is_deleted_in_cloud_map_comes_back(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let id = "tcp-10_1_0_1-8080";
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    await_polls(&operator).await?;

    set.cloud_map.deregister(WEB, id)?;
    let service = set.cloud_map.service(WEB).unwrap_or_default();
    set.cloud_map.call("DeleteService", &json!({"Id": service["Id"]}))?;
    await_instances(&set, WEB, &[id]).await?;
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await
}
