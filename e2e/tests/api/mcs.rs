//! What both operators of Multi-Cluster Services must do, and short ways to wait for it.

use anyhow::{Context, Result, ensure};
use mc_e2e::cloudmap_mcs::{http_service, slice};
use mc_e2e::{Cluster, Kind, Launcher, Operator, eventually, kinds, until_eq};
use serde_json::{Value, json};

pub(crate) const AFFINITY: &str = "mc-operators/cluster-affinity";

/// Gives the Service `key` these pods. Each is `address zone`, after `!` if it is not ready or `~`
/// if it is draining.
pub(crate) async fn set_zoned_pods(cluster: &Cluster, key: &str, pods: &[&str]) -> Result<()> {
    let endpoint = |pod: &&str| {
        let (address, zone) =
            pod.split_once(' ').map_or((*pod, None), |(ip, zone)| (ip, Some(zone)));
        let (is_unready, is_draining) = (pod.starts_with('!'), pod.starts_with('~'));
        let conditions = json!({"ready": !is_unready && !is_draining, "serving": !is_unready, "terminating": is_draining});
        json!({"addresses": [address.trim_start_matches(['!', '~'])], "zone": zone, "conditions": conditions})
    };
    let mut slice = slice(key, "a", &[""; 0]);
    slice["endpoints"] = pods.iter().map(endpoint).collect();
    cluster.apply(&slice).await.map(drop)
}

/// Waits until a proxy would use just these endpoints of the import `key`. Each is `address`, after
/// `~` if it is draining, and with the zone of its hint.
pub(crate) async fn await_usable(cluster: &Cluster, key: &str, expected: &[&str]) -> Result<()> {
    let (namespace, name) = key.split_once('/').context("no namespace")?;
    let describe = |endpoint: &Value| {
        let is = |condition| endpoint["conditions"][condition] == true;
        let mark =
            if is("ready") { "" } else { (is("serving") && is("terminating")).then_some("~")? };
        let zone = endpoint["hints"]["forZones"][0]["name"].as_str().unwrap_or_default();
        Some(format!("{mark}{} {zone}", endpoint["addresses"][0].as_str()?).trim_end().to_owned())
    };
    until_eq(&format!("{key} in {}", cluster.name), expected, async || {
        let selector = format!("multicluster.kubernetes.io/service-name={name}");
        let slices = cluster.list(kinds::SLICE, namespace, &selector).await?;
        let endpoints = slices.iter().filter_map(|slice| slice["endpoints"].as_array()).flatten();
        let mut usable = Vec::from_iter(endpoints.filter_map(describe));
        usable.sort();
        Ok(usable)
    })
    .await
}

/// Waits until an object's condition Ready has `status`, and `words` in its message.
pub(crate) async fn await_ready(
    cluster: &Cluster,
    kind: Kind<'_>,
    key: &str,
    status: &str,
    words: &str,
) -> Result<()> {
    eventually(&format!("the {} {key} to be Ready={status}: {words}", kind.1), async || {
        let conditions = cluster.get(kind, key).await?["status"]["conditions"].take();
        let ready = conditions.as_array().into_iter().flatten().find(|it| it["type"] == "Ready");
        let is_it =
            |it: &Value| it["status"] == status && it["message"].to_string().contains(words);
        ensure!(ready.is_some_and(is_it), "{conditions}");
        Ok(())
    })
    .await
}

pub(crate) async fn await_gauge(operator: &Operator, gauge: &str, value: u32) -> Result<()> {
    until_eq(gauge, f64::from(value), async || operator.metric(gauge).await).await
}

/// Waits until `status` has a line that begins with `start` and has `words`.
pub(crate) async fn await_row(operator: &Launcher, start: &str, words: &str) -> Result<()> {
    eventually(&format!("a status with {start:?} and {words:?}"), async || {
        let status = operator.run(&["status"]).await?.success()?;
        ensure!(
            status.lines().any(|line| line.starts_with(start) && line.contains(words)),
            "{status}"
        );
        Ok(())
    })
    .await
}

/// Waits until `status key` names `link` as the first broken one, with `words`. Without a `link`,
/// none is broken.
pub(crate) async fn await_broken(
    operator: &Launcher,
    key: &str,
    link: &str,
    words: &str,
) -> Result<()> {
    let verdict = match link {
        "" => "No link is broken.".to_owned(),
        _ => format!("The first broken link is {link}: "),
    };
    eventually(&format!("{verdict}{words}"), async || {
        let trace = operator.run(&["status", key]).await?.success()?;
        let last = trace.lines().last().unwrap_or_default();
        ensure!(last.starts_with(&verdict) && last.contains(words), "{trace}");
        Ok(())
    })
    .await
}

/// Runs the pod `key` on a Node, in a cluster that has controllers.
pub(crate) async fn run_pod(cluster: &Cluster, key: &str, ip: &str, is_ready: bool) -> Result<()> {
    cluster.apply(&kinds::NODE.object("node", json!({}))).await?;
    let (_, name) = key.split_once('/').context("no namespace")?;
    let app = name.split('-').next();
    let container = json!({"name": "main", "image": "none", "ports": [{"name": "http", "containerPort": 8080}]});
    let spec =
        json!({"nodeName": "node", "hostname": name, "subdomain": app, "containers": [container]});
    let pod = kinds::POD.object(key, json!({"metadata": {"labels": {"app": app}}, "spec": spec}));
    eventually("the pod", async || cluster.apply(&pod).await).await?;
    let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
    let status =
        json!({"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": [ready]});
    cluster.patch_status(kinds::POD, key, status).await.map(drop)
}

/// Mends one Service link by link, in a `cluster` that has controllers and whose `operator` is not
/// running yet. `status` must name each cause, and the conditions and gauges agree with it.
pub(crate) async fn each_cause_is_named(
    cluster: &Cluster,
    operator: &Launcher,
) -> Result<Operator> {
    const KEY: &str = "shop/web";
    let broken = async |link, words| await_broken(operator, KEY, link, words).await;
    let running = operator.start(&[]).await?;
    running.await_leading().await?;
    broken("Namespace", "kubectl create namespace shop").await?;
    cluster.add_namespace("shop").await?;
    broken("Exports", "no cluster exports shop/web").await?;

    let export = kinds::EXPORT.object(KEY, json!({}));
    cluster.apply(&export).await?;
    broken("Service", "there is no Service shop/web").await?;
    await_ready(cluster, kinds::EXPORT, KEY, "False", "Service").await?;
    await_gauge(&running, "mc_unready_exports", 1).await?;
    let set_spec =
        async |spec| cluster.apply(&kinds::SERVICE.object(KEY, json!({"spec": spec}))).await;
    set_spec(json!({"type": "ExternalName", "externalName": "a.test"})).await?;
    broken("Service", "ExternalName").await?;
    cluster.delete(kinds::SERVICE, KEY).await?;
    cluster.apply(&http_service(KEY)).await?;
    broken("Pods", "no selector and no EndpointSlice").await?;

    let select = async |app: &str, port: &str| {
        set_spec(json!({"selector": {"app": app}, "ports": [{"name": "http", "port": 80, "targetPort": port}]})).await
    };
    run_pod(cluster, "shop/web-0", "10.1.0.1", false).await?;
    select("wbe", "htpp").await?;
    broken("Pods", "the selector app=wbe matches no running pod").await?;
    select("web", "htpp").await?;
    broken("Pods", "no pod has a container port named htpp").await?;
    await_ready(cluster, kinds::EXPORT, KEY, "True", "has no ready pod").await?;
    select("web", "http").await?;
    broken("Pods", "none of 1 addresses is ready").await?;
    await_ready(cluster, kinds::IMPORT, KEY, "False", "no exporting cluster has a ready pod")
        .await?;
    await_gauge(&running, "mc_empty_imports", 1).await?;

    run_pod(cluster, "shop/web-0", "10.1.0.1", true).await?;
    broken("", "").await?;
    for (kind, gauge) in
        [(kinds::EXPORT, "mc_unready_exports"), (kinds::IMPORT, "mc_empty_imports")]
    {
        await_ready(cluster, kind, KEY, "True", "").await?;
        await_gauge(&running, gauge, 0).await?;
    }
    let import = cluster.get(kinds::IMPORT, KEY).await?;
    assert_eq!(import["status"]["endpointSliceObjects"], "Present");
    let backend =
        import["metadata"]["annotations"]["multicluster.kubernetes.io/derived-service"].as_str();
    let backend =
        cluster.get(kinds::SERVICE, &format!("shop/{}", backend.context("no backend")?)).await?;
    assert_eq!(backend["spec"]["clusterIPs"], import["spec"]["ips"]);

    let prefer = async |value: Value| {
        cluster
            .patch(kinds::EXPORT, KEY, json!({"metadata": {"annotations": {AFFINITY: value}}}))
            .await
    };
    prefer("near".into()).await?;
    broken("ServiceExport", "is not local or none").await?;
    prefer(Value::Null).await?;

    cluster.delete(kinds::EXPORT, KEY).await?;
    broken("ServiceExport", "create one with its name").await?;
    cluster.await_absence(kinds::IMPORT, KEY).await?;
    let theirs = json!({"spec": {"type": "Headless", "ports": []}});
    cluster.apply(&kinds::IMPORT.object(KEY, theirs)).await?;
    cluster.apply(&export).await?;
    broken("ServiceImport", "another program has made it").await?;
    cluster.delete(kinds::IMPORT, KEY).await?;
    running.stop().await?;
    broken("Operator", "no operator holds the Lease").await?;
    let running = operator.start(&[]).await?;
    broken("", "").await.map(|()| running)
}

/// `east` and `west` both export `key`, and their operators run.
pub(crate) async fn clients_stay_close_and_pods_drain(
    east: &Cluster,
    west: &Cluster,
    key: &str,
) -> Result<()> {
    let distribute = async |distribution: Value| {
        for cluster in [east, west] {
            cluster
                .patch(kinds::SERVICE, key, json!({"spec": {"trafficDistribution": distribution}}))
                .await?;
        }
        anyhow::Ok(())
    };
    for (cluster, pod) in [(east, "10.1.0.1 a"), (west, "10.2.0.1 b")] {
        cluster.apply(&http_service(key)).await?;
        set_zoned_pods(cluster, key, &[pod]).await?;
        cluster.apply(&kinds::EXPORT.object(key, json!({}))).await?;
    }
    await_usable(west, key, &["10.1.0.1", "10.2.0.1"]).await?;
    let ips =
        async || anyhow::Ok(west.await_object(kinds::IMPORT, key).await?["spec"]["ips"].take());
    await_ready(west, kinds::EXPORT, key, "True", "").await?;
    distribute("PreferClose".into()).await?;
    await_usable(west, key, &["10.1.0.1 a", "10.2.0.1 b"]).await?;
    let first_ips = ips().await?;
    ensure!(first_ips[0].is_string(), "it has no IP");

    // Without zones, only the cluster is known to be close.
    set_zoned_pods(east, key, &["10.1.0.1"]).await?;
    set_zoned_pods(west, key, &["10.2.0.1"]).await?;
    await_usable(west, key, &["10.2.0.1"]).await?;
    distribute(Value::Null).await?;
    await_usable(west, key, &["10.1.0.1", "10.2.0.1"]).await?;

    let prefer = async |value: &str| {
        west.patch(kinds::EXPORT, key, json!({"metadata": {"annotations": {AFFINITY: value}}}))
            .await
    };
    prefer("nearby").await?;
    west.await_warning(key.split('/').next().unwrap_or_default(), "is not local or none").await?;
    prefer("local").await?;
    for (own, expected) in [
        ("10.2.0.1", &["10.2.0.1"][..]),
        ("!10.2.0.1", &["10.1.0.1"]),
        ("10.2.0.2", &["10.2.0.2"]),
        ("~10.2.0.2", &["10.1.0.1", "~10.2.0.2"]),
    ] {
        set_zoned_pods(west, key, &[own]).await?;
        await_usable(west, key, expected).await?;
    }
    await_usable(east, key, &["10.1.0.1", "~10.2.0.2"]).await?;

    set_zoned_pods(west, key, &[]).await?;
    set_zoned_pods(east, key, &["~10.1.0.1"]).await?;
    await_usable(west, key, &["~10.1.0.1"]).await?;
    set_zoned_pods(east, key, &[]).await?;
    await_usable(west, key, &[]).await?;
    set_zoned_pods(east, key, &["10.1.0.2"]).await?;
    await_usable(west, key, &["10.1.0.2"]).await?;
    assert_eq!(ips().await?, first_ips);
    Ok(())
}
