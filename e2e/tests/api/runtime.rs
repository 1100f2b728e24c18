//! What every binary offers, shown on cloudmap-mcs.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::SYSTEM_NAMESPACE;
use mc_e2e::programs::Program;
use mc_e2e::{Bed, Operator, eventually, kinds, run, until_eq};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cloudmap_mcs::fixtures::*;

const LEASE: &str = "cloud-map-mcs-system/aws-cloud-map-mcs-controller-for-k8s-lock";

pub(crate) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        one_replica_leads_and_sigterm_hands_over,
        a_long_list_is_read_once_whoever_led_before,
        a_leader_that_was_paused_past_its_lease_writes_nothing,
        anothers_lease_is_honoured_for_its_own_duration,
        an_api_server_outage_ends_a_leader_and_is_outlasted_otherwise,
        a_restored_cluster_is_listed_again,
        the_limit_of_open_files_is_raised,
        a_missing_crd_or_permission_is_said_once_and_mended_without_a_restart,
        a_dry_run_prints_each_change_once_and_writes_nothing,
        metrics_and_logs_tell_what_happens_and_no_secret,
        unrelated_objects_are_not_kept,
        bad_kubeconfigs_and_addresses_are_explained,
        a_context_is_chosen_and_named_and_commands_are_completed,
    ]
}

async fn await_readiness(operator: &Operator, status: u16, naming: &str) -> Result<()> {
    eventually(&format!("/readyz to answer {status}"), async || {
        let answer = operator.probe("/readyz").await?;
        ensure!(answer.0 == status && answer.1.contains(naming), "{answer:?}");
        Ok(())
    })
    .await
}

async fn one_replica_leads_and_sigterm_hands_over(bed: &Bed) -> Result<()> {
    let (_set, east) = east_alone(bed).await?;
    // With a lease this long, only its release can explain the handover.
    let flags = [FAST[0], "--leader-elect-lease-duration=1h"];
    let leader = east.operator.start(&flags).await?;
    leader.await_leading().await?;
    let standby = east.operator.start(&flags).await?;
    standby.await_log("standing by").await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    assert_eq!([standby.metric("mc_leader").await?, standby.writes("").await?], [0.0; 2]);
    let calls = "cloudmap_mcs_calls_total";
    assert!(leader.exceeds(calls, 0.0).await? && !standby.exceeds(calls, 0.0).await?);

    leader.stop().await?;
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    await_imported(&east, WEB, &["10.1.0.2"]).await?;
    assert_eq!(east.get(kinds::LEASE, LEASE).await?["spec"]["leaseTransitions"], 1);
    Ok(())
}

async fn a_long_list_is_read_once_whoever_led_before(bed: &Bed) -> Result<()> {
    let (_set, east) = east_alone(bed).await?;
    // More than a page of them.
    for number in 0..120 {
        east.apply(&kinds::NAMESPACE.object(&format!("other-{number}"), json!({}))).await?;
    }
    let lists = r#"mc_cache_lists_total{cache="namespaces"}"#;
    let leader = east.operator.start(FAST).await?;
    leader.await_log("caught up").await?;
    let standby = east.operator.start(FAST).await?;
    standby.await_log("standing by").await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    assert_eq!(leader.metric(r#"mc_cache_lists_total{cache="exports"}"#).await?, 1.0);
    assert_eq!(leader.metric(lists).await?, 1.0);

    leader.stop().await?;
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    await_imported(&east, WEB, &["10.1.0.2"]).await?;
    // An old etcd does not tell a quiet watch how far it has come.
    let expected = if bed.has_outdated_etcd().await? { 2.0 } else { 1.0 };
    assert_eq!(standby.metric(lists).await?, expected);
    Ok(())
}

async fn a_leader_that_was_paused_past_its_lease_writes_nothing(bed: &Bed) -> Result<()> {
    let (_set, east) = east_alone(bed).await?;
    let mut verbose = east.operator.clone();
    verbose.env("RUST_LOG", "debug");
    let paused = verbose.start(&[FAST[0], "--leader-elect-lease-duration=6s"]).await?;
    paused.await_leading().await?;
    paused.signal(Signal::STOP)?;
    let successor = east.operator.start(&["--leader-elect-lease-duration=1h"]).await?;
    successor.await_leading().await?;

    // Only the old leader could act on this export.
    successor.signal(Signal::STOP)?;
    let export = serve(&east, WEB, &["10.1.0.1"]).await?;
    paused.signal(Signal::CONT)?;
    assert_eq!(paused.exit_code().await?, Some(1));
    assert_said_once(&paused, "lost the lease", "start over as a standby");
    assert_eq!(east.get(kinds::EXPORT, WEB).await?, export);
    Ok(())
}

async fn anothers_lease_is_honoured_for_its_own_duration(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    // The holder's clock is years behind ours, which must not matter.
    let held = |seconds: u32| {
        let renewed = "2020-01-01T00:00:00.000000Z";
        let spec = json!({"holderIdentity": "other", "leaseDurationSeconds": seconds, "renewTime": renewed});
        kinds::LEASE.object(LEASE, json!({"spec": spec}))
    };
    east.apply(&held(3600)).await?;
    let standby = east.operator.start(&["--leader-elect-lease-duration=3s"]).await?;
    standby.await_log("standing by").await?;

    // A process that ignores the lease serves as a clock: it lists namespaces every four seconds.
    let clock = east.operator.start(&["--leader-elect=false"]).await?;
    until_eq(
        "eight seconds to pass",
        true,
        async || Ok(set.cloud_map.calls("ListNamespaces") >= 3),
    )
    .await?;
    assert_eq!((standby.metric("mc_leader").await?, clock.metric("mc_leader").await?), (0.0, 1.0));

    east.apply(&held(1)).await?;
    standby.await_log("leading").await.map(drop)
}

async fn an_api_server_outage_ends_a_leader_and_is_outlasted_otherwise(bed: &Bed) -> Result<()> {
    let (_set, mut east) = east_alone(bed).await?;
    let leader = east.operator.start(&[FAST[0], "--leader-elect-lease-duration=6s"]).await?;
    leader.await_leading().await?;
    let standby = east.operator.start(FAST).await?;
    standby.await_log("standing by").await?;

    let meanwhile = async {
        assert_eq!(leader.exit_code().await?, Some(1));
        leader.await_log("lost the lease").await?;
        standby.await_log("cannot reach the API server").await?;
        assert_eq!(standby.probe("/readyz").await?.0, 200);
        Ok(())
    };
    east.cluster.restart_api_server(meanwhile).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    await_readiness(&standby, 200, "ok").await
}

async fn a_restored_cluster_is_listed_again(bed: &Bed) -> Result<()> {
    let (_set, mut east) = east_alone(bed).await?;
    let operator = east.operator.start(&[FAST[0], "--leader-elect=false"]).await?;
    // Paused, it sees no outage. Then only the server's version tells of the restore.
    for (service, is_paused) in [("demo/seen", false), ("demo/unseen", true)] {
        let snapshot = east.snapshot().await?;
        // The restored cluster stays far behind the version at which the watches stand.
        for number in 0..200 {
            east.patch(
                kinds::NAMESPACE,
                "demo",
                json!({"metadata": {"labels": {"n": number.to_string()}}}),
            )
            .await?;
        }
        serve(&east, WEB, &["10.1.0.1"]).await?;
        await_imported(&east, WEB, &["10.1.0.1"]).await?;

        operator.signal(if is_paused { Signal::STOP } else { Signal::CONT })?;
        east.cluster.restore(&snapshot).await?;
        operator.signal(Signal::CONT)?;
        serve(&east, service, &["10.1.0.2"]).await?;
        await_imported(&east, service, &["10.1.0.2"]).await?;
    }
    Ok(())
}

async fn the_limit_of_open_files_is_raised(bed: &Bed) -> Result<()> {
    let (_set, mut east) = east_alone(bed).await?;
    // Too few for its watches, as a limit of 1,024 is for those of a hundred tenants.
    let script =
        format!("#!/bin/sh\nulimit -Sn 12\nexec '{}' \"$@\"\n", east.operator.program.display());
    east.operator.program = bed.write("limited", script)?;
    std::fs::set_permissions(&east.operator.program, Permissions::from_mode(0o755))?;
    let _operator = east.operator.start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await
}

async fn a_missing_crd_or_permission_is_said_once_and_mended_without_a_restart(
    bed: &Bed,
) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    let crd = "serviceimports.multicluster.x-k8s.io";
    let rules = east.get(kinds::CLUSTER_ROLE, "cloudmap-mcs").await?["rules"].take();
    let grant_all_but = async |resource: &str, verbs: &[&str]| {
        let mut rules = rules.clone();
        for rule in rules
            .as_array_mut()
            .into_iter()
            .flatten()
            .filter(|rule| rule["resources"][0] == resource)
        {
            let granted = rule["verbs"].as_array_mut().context("no verbs")?;
            granted.retain(|granted| verbs.iter().all(|verb| granted != verb));
            // A rule needs a verb.
            granted.push("none".into());
        }
        east.patch(kinds::CLUSTER_ROLE, "cloudmap-mcs", json!({"rules": rules})).await
    };
    east.delete(kinds::CRD, crd).await?;
    await_gone(&east, kinds::CRD, crd).await?;
    // Either verb gives a list, since a watch can stream one.
    grant_all_but("namespaces", &["list", "watch"]).await?;

    let operator = east.operator.spawn(FAST)?;
    await_readiness(&operator, 503, crd).await?;
    await_readiness(&operator, 503, "cannot list resource \"namespaces\"").await?;
    assert_eq!(operator.probe("/healthz").await?.0, 200);
    for (command, code) in [("diff", 2), ("status", 1)] {
        let failed = east.operator.run(&[command]).await?;
        assert_eq!((failed.code, failed.stderr.lines().count()), (Some(code), 1), "{failed:?}");
    }
    assert!(!east.has(kinds::LEASE, LEASE).await?);

    let crds = bed.write("crds.yaml", east.operator.run(&["crds"]).await?.success()?)?;
    run(east.tool(Program::Kubectl)?.args(["apply", "--server-side", "-f"]).arg(crds))
        .await?
        .success()?;
    grant_all_but("services", &["create"]).await?;
    await_readiness(&operator, 503, "cannot create resource \"services\"").await?;
    operator.await_more("mc_reconcile_errors_total", 2.0).await?;
    grant_all_but("", &[]).await?;
    await_imported(&east, WEB, &["10.3.0.1"]).await?;
    await_readiness(&operator, 200, "ok").await?;
    assert_said_once(&operator, crd, "install the chart");
    assert_said_once(&operator, "cannot list resource", "grant that");
    assert_said_once(&operator, "cannot create resource", "grant that");

    east.delete(kinds::CRD, crd).await?;
    await_readiness(&operator, 503, crd).await
}

async fn a_dry_run_prints_each_change_once_and_writes_nothing(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let nothing = east.operator.run(&["diff"]).await?;
    assert_eq!((nothing.code, nothing.stdout.as_str()), (Some(0), ""));

    east.add_namespace("fresh").await?;
    let export = serve(&east, "fresh/own", &["10.1.0.1"]).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    let subjects = |diff: &str| {
        let subjects =
            diff.lines().filter_map(|line| line.strip_prefix("+++ planned ")?.split(' ').next());
        let mut subjects: Vec<_> = subjects.map(str::to_owned).collect();
        subjects.sort();
        subjects.join(" ")
    };
    let expected = "CloudMapInstance CloudMapInstance CloudMapNamespace CloudMapService CloudMapService \
                    EndpointSlice Service ServiceExport ServiceExport ServiceImport";
    let diff = east.operator.run(&["diff"]).await?;
    assert_eq!((diff.code, subjects(&diff.stdout).as_str()), (Some(1), expected), "{diff:?}");
    assert!(diff.stdout.contains(&format!("+  - {FINALIZER}")), "{}", diff.stdout);

    let operator = east.operator.start(&[FAST[0], FAST[1], "--dry-run"]).await?;
    until_eq("the same diffs", expected, async || Ok(subjects(&operator.stdout()))).await?;
    // Both plans run again, and only what is new is printed.
    set_pods(&east, "fresh/own", &["10.1.0.1", "10.1.0.2"]).await?;
    from_upstream(&set, WEB, "north", "10.3.0.2", &[])?;
    let more = format!(
        "CloudMapInstance CloudMapInstance {}",
        expected.replace("EndpointSlice", "EndpointSlice EndpointSlice")
    );
    until_eq("three more diffs", more.as_str(), async || Ok(subjects(&operator.stdout()))).await?;
    await_polls(&operator).await?;
    assert_eq!(subjects(&operator.stdout()), more);

    assert_eq!((east.get(kinds::EXPORT, "fresh/own").await?, set.cloud_map.writes()), (export, 0));
    assert!(!east.has(kinds::IMPORT, WEB).await? && !east.has(kinds::LEASE, LEASE).await?);
    set.cloud_map.unplug();
    assert_eq!(east.operator.run(&["diff"]).await?.code, Some(2));
    Ok(())
}

async fn metrics_and_logs_tell_what_happens_and_no_secret(bed: &Bed) -> Result<()> {
    let (_set, mut east) = east_alone(bed).await?;
    east.operator.env("RUST_LOG", "trace");
    east.operator.args.clear();
    // The flags of controller-runtime, spelled as Go allows.
    let operator = east
        .operator
        .start(&["-leader-elect", "--zap-encoder=json", "--zap-time-encoding", "epoch"])
        .await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_ips(&east, WEB).await?;

    for series in [
        "mc_reconciles_total{queue=\"export\"}",
        "mc_reconcile_duration_seconds_count{queue=\"import\"}",
        "mc_queue_wait_seconds_count",
        "mc_writes_total{kind=\"ServiceImport\",result=\"ok\",verb=\"create\"}",
        "mc_writes_total{kind=\"CloudMapInstance\",result=\"ok\",verb=\"register\"}",
        "mc_cache_objects{cache=\"exports\"}",
        "mc_cache_synced",
        "mc_leader",
        "cloudmap_mcs_calls_total{operation=\"DiscoverInstances\"",
    ] {
        assert!(operator.metric(series).await? > 0.0, "{series}");
    }
    let metrics = operator.metrics().await?;
    let process = ["process_resident_memory_bytes ", "process_cpu_seconds_total "];
    let process = process.into_iter().filter(|_| cfg!(target_os = "linux"));
    for series in ["mc_queue_depth{", "mc_reconcile_errors_total{"].into_iter().chain(process) {
        assert!(metrics.contains(series), "{series}");
    }

    operator.stop().await?;
    let log = operator.log();
    let lines: Vec<Value> = log.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    assert!(lines.iter().any(|line| line["level"] == "DEBUG" && line["kind"] == "ServiceImport"));
    assert!(
        lines.iter().any(|line| line["level"] == "WARN" && line["flag"] == "--zap-time-encoding")
    );
    for secret in [east.operator.token.as_str(), "emulator-secret", "Signature="] {
        assert!(!log.contains(secret) && !metrics.contains(secret), "{secret}");
    }
    Ok(())
}

async fn unrelated_objects_are_not_kept(bed: &Bed) -> Result<()> {
    let (_set, east) = east_alone(bed).await?;
    // More than a page of them.
    for number in 0..120 {
        let service = format!("demo/other-{number}");
        east.apply(&http_service(&service)).await?;
        set_pods(&east, &service, &["10.1.1.1"]).await?;
    }
    let operator = east.operator.start(FAST).await?;
    let kept = async || operator.metric("mc_cache_objects{cache=\"exported-").await;
    assert_eq!(kept().await?, 0.0);

    east.export("demo/other-7").await?;
    await_imported(&east, "demo/other-7", &["10.1.1.1"]).await?;
    assert_eq!(kept().await?, 2.0);
    east.delete(kinds::EXPORT, "demo/other-7").await?;
    until_eq("the caches to empty", 0.0, kept).await
}

async fn bad_kubeconfigs_and_addresses_are_explained(bed: &Bed) -> Result<()> {
    let (_set, east) = east_alone(bed).await?;
    let taken = std::net::TcpListener::bind("127.0.0.1:0")?;
    let taken = format!("--metrics-bind-address={}", taken.local_addr()?);
    let broken = bed.write("broken", "users: [\n  token: hunter2")?.display().to_string();
    let mut no_cluster = east.operator.clone();
    no_cluster.variables.remove("KUBECONFIG");
    for (launcher, args, named) in [
        (&no_cluster, &["status"][..], "pass --kubeconfig"),
        (&east.operator, &["status", "--kubeconfig", "/no/such/file"], "/no/such/file"),
        (&east.operator, &["status", "--kubeconfig", &broken], "it is malformed"),
        (&east.operator, &["status", "--context=west"], "has no context \"west\""),
        (
            &east.operator,
            &[&taken, "--health-probe-bind-address=0"],
            "give --metrics-bind-address a free address",
        ),
    ] {
        let failed = launcher.run(args).await?;
        assert!(failed.code == Some(1) && failed.stderr.contains(named), "{failed:?}");
        assert!(!failed.stderr.contains("hunter2"));
    }

    let elsewhere = east.operator.spawn(&[&format!("--namespace=not-{SYSTEM_NAMESPACE}")])?;
    await_readiness(&elsewhere, 503, "leases").await
}

async fn a_context_is_chosen_and_named_and_commands_are_completed(bed: &Bed) -> Result<()> {
    let (_set, east) = east_alone(bed).await?;
    let (server, ca) = east.server();
    let wrapped = data_encoding::BASE64_MIME.encode(ca.as_bytes());
    let context = |name: &str| json!({"name": name, "context": {"cluster": "east", "user": name}});
    let plugin =
        json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "no-such-plugin"});
    let file = json!({
        "current-context": "plugin",
        "contexts": [context("plugin"), context("token")],
        "clusters": [{"name": "east", "cluster": {"server": server, "certificate-authority-data": wrapped}}],
        "users": [
            {"name": "plugin", "user": {"exec": plugin}},
            {"name": "token", "user": {"token": east.operator.token}},
            {"name": "unused", "user": {"auth-provider": {"name": "gcp", "config": null}}},
        ],
    });
    let mut operator = east.operator.clone();
    operator.env(
        "KUBECONFIG",
        format!("/no/such/file:{}", bed.write("many", file.to_string())?.display()),
    );
    let failed = operator.run(&["status"]).await?;
    assert!(failed.code == Some(1) && failed.stderr.contains("no-such-plugin"), "{failed:?}");
    let handed = operator.run(&["handback", "--context=token", "--dry-run"]).await?;
    let first = handed.stderr.lines().next().unwrap_or_default();
    assert!(handed.code == Some(0) && first.contains(r#"context="token""#), "{handed:?}");

    let script = operator.run(&["completions", "bash"]).await?.success()?;
    assert!(["cloudmap-mcs", "handback", "--context"].iter().all(|word| script.contains(word)));
    Ok(())
}
