//! Taking over from the syncer of cluster-api-provider-nested, and handing back to it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use mc_e2e::vc_syncer::objects::{pod, service};
use mc_e2e::vc_syncer::{SYSTEM, SuperCluster, tenant};
use mc_e2e::{Bed, ClusterOptions, Launcher, documents, upstream};

use super::*;

/// The variable that names a binary of upstream's syncer.
const PEER: &str = "UPSTREAM_VC_SYNCER";

const COPIED: [Kind; 7] = [
    kinds::NAMESPACE,
    kinds::POD,
    kinds::SERVICE,
    kinds::ENDPOINTS,
    kinds::CONFIG_MAP,
    kinds::SECRET,
    kinds::SERVICE_ACCOUNT,
];

pub(super) fn all() -> Vec<Trial> {
    [
        crate::tests![crate::CLUSTERS => what_breaks_a_rule_already_keeps_its_values_and_is_reported],
        crate::tests![&[Launcher::BINARIES, upstream::DATA] => the_chart_installs_beside_upstreams_and_waits_for_its_pods_to_go],
        crate::tests![&[Launcher::BINARIES, PEER] => neither_we_nor_upstream_recreate_what_the_other_made],
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// The copy that upstream makes of `original`, as far as it matters here.
fn as_upstream_copies(original: &Value, vc: &Value) -> Value {
    let (mut copy, metadata) = (original.clone(), &original["metadata"]);
    let mut stamps = json!({"cluster": "blue", "namespace": "default", "uid": metadata["uid"], "vcname": "blue", "vcnamespace": "blue"});
    let qualified = |stamps: &Value| {
        Value::from_iter(
            stamps
                .as_object()
                .unwrap()
                .iter()
                .map(|(key, value)| (format!("tenancy.x-k8s.io/{key}"), value.clone())),
        )
    };
    if original["kind"] == "Namespace" {
        stamps["vcuid"] = vc["metadata"]["uid"].clone();
        return kinds::NAMESPACE
            .object("blue-default", json!({"metadata": {"annotations": qualified(&stamps)}}));
    }
    stamps["ownerReferences"] = "null".into();
    let labels = qualified(&json!({"cluster": "blue", "vcname": "blue", "vcnamespace": "blue"}));
    copy["metadata"] = json!({"namespace": "blue-default", "name": metadata["name"], "labels": labels, "annotations": qualified(&stamps)});
    copy.as_object_mut().unwrap().remove("status");
    copy
}

async fn what_breaks_a_rule_already_keeps_its_values_and_is_reported(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let vc = super_cluster.get(kinds::VIRTUAL_CLUSTER, "blue/blue").await?;
    for object in [
        kinds::NAMESPACE.object("default", json!({})),
        kinds::SERVICE_ACCOUNT.object("default/default", json!({})),
        service("default/db", json!({"externalIPs": ["192.0.2.1"]})),
        endpoints("default/db", &["10.244.0.9"]),
        pod(
            "default/web",
            json!({"hostNetwork": true, "tolerations": [{"key": "master", "operator": "Exists"}]}),
        ),
    ] {
        super_cluster.apply(&as_upstream_copies(&blue.apply(&object).await?, &vc)).await?;
    }
    let before = super_cluster.run_pod("blue-default/web", "10.244.0.7").await?;

    let diff = super_cluster
        .operator
        .run(&["diff", "--port=80", "-v=4", "--cert-file=a", "--lock-object-namespace=vc-manager"])
        .await?;
    assert_eq!(diff.code, Some(1), "{diff:?}");
    for words in [
        "has no Pod Security level",
        "external IP \"192.0.2.1\" stays",
        "10.244.0.9",
        "toleration of master stays",
        "token of the super cluster",
    ] {
        assert!(
            diff.stdout
                .lines()
                .any(|line| line.starts_with("# KeptAgainstPolicy") && line.contains(words)),
            "{words}: {}",
            diff.stdout
        );
    }
    let _operator = super_cluster.operator.start(&[]).await?;
    blue.await_field(kinds::POD, "default/web", "/status/phase", "Running").await?;
    blue.await_warning("default", "toleration of master stays").await?;
    super_cluster.await_warning("blue", "has no Pod Security level").await?;
    let after = super_cluster.get(kinds::POD, "blue-default/web").await?;
    assert_eq!(
        (after.pointer(UID), &after["spec"]["tolerations"]),
        (before.pointer(UID), &before["spec"]["tolerations"])
    );

    blue.patch(
        kinds::SERVICE,
        "default/db",
        json!({"spec": {"externalIPs": ["192.0.2.1", "192.0.2.2"], "sessionAffinity": "ClientIP"}}),
    )
    .await?;
    blue.apply(&endpoints("default/db", &["10.244.0.10", "10.244.0.9", "192.0.2.3"])).await?;
    super_cluster
        .await_field(kinds::SERVICE, "blue-default/db", "/spec/sessionAffinity", "ClientIP")
        .await?;
    super_cluster
        .await_field(kinds::SERVICE, "blue-default/db", "/spec/externalIPs", json!(["192.0.2.1"]))
        .await?;
    super_cluster
        .await_field(
            kinds::ENDPOINTS,
            "blue-default/db",
            "/subsets/0/addresses",
            json!([{"ip": "10.244.0.9"}, {"ip": "192.0.2.3"}]),
        )
        .await
}

async fn the_chart_installs_beside_upstreams_and_waits_for_its_pods_to_go(bed: &Bed) -> Result<()> {
    let options = ClusterOptions::default();
    let (cluster, blue) =
        tokio::try_join!(Cluster::start(bed, "super", options), tenant(bed, "blue", options))?;
    let theirs = |name| documents(&upstream::file("vc-syncer", name)?);
    let crd = theirs("tenancy.x-k8s.io_virtualclusters.yaml")?
        .into_iter()
        .find(Value::is_object)
        .unwrap();
    cluster.add_crd(&crd).await?;
    for object in theirs("all_in_one.yaml")? {
        cluster.apply(&object).await?;
    }
    let super_cluster = SuperCluster::on(cluster, &[]).await?;
    super_cluster.attach(&blue).await?;
    super_cluster
        .await_field(
            kinds::CRD,
            "virtualclusters.tenancy.x-k8s.io",
            "/spec/versions",
            crd["spec"]["versions"].clone(),
        )
        .await?;

    let operator = super_cluster.operator.start(&[]).await?;
    operator.await_log("standing by until the Deployment vc-syncer").await?;
    assert!(!super_cluster.has(kinds::NAMESPACE, "blue-default").await?);
    super_cluster
        .patch(kinds::DEPLOYMENT, &format!("{SYSTEM}/vc-syncer"), json!({"spec": {"replicas": 0}}))
        .await?;
    super_cluster.await_object(kinds::NAMESPACE, "blue-default").await?;

    // The upgrade of the CRD, after which upstream's samples must be whole.
    let ours = bed.write("crds.yaml", super_cluster.operator.run(&["crds"]).await?.success()?)?;
    let mut kubectl = super_cluster.tool(mc_e2e::programs::Program::Kubectl)?;
    mc_e2e::run(kubectl.args(["apply", "--server-side", "--force-conflicts", "-f"]).arg(ours))
        .await?
        .success()?;
    let sample = theirs("virtualcluster_1_nodeport.yaml")?.remove(0);
    assert_eq!(super_cluster.apply(&sample).await?["spec"], sample["spec"]);
    Ok(())
}

async fn neither_we_nor_upstream_recreate_what_the_other_made(bed: &Bed) -> Result<()> {
    let (mut super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    super_cluster.cluster.start_controllers().await?;
    let port = mc_e2e::free_port()?;
    let start_peer = || {
        let mut command = bed.command(std::env::var(PEER)?.as_ref());
        command.arg("--super-master-kubeconfig").arg(super_cluster.kubeconfig());
        command.args([
            "--leader-elect=false",
            "--address=127.0.0.1",
            &format!("--port={port}"),
            "--feature-gates=RootCACertConfigMapSupport=true",
        ]);
        bed.spawn("upstream-syncer", &mut command)
    };
    let exchange = async |round: u8| {
        let name = format!("default/web{round}");
        for object in [
            config_map(&name, "a"),
            kinds::SECRET.object(&name, json!({"stringData": {"a": "b"}})),
            service(&name, json!({"type": "NodePort"})),
            endpoints(&name, &["192.0.2.1"]),
            pod(&name, json!({})),
        ] {
            blue.apply(&object).await?;
        }
        super_cluster.run_pod(&format!("blue-{name}"), &format!("10.244.0.{round}")).await?;
        blue.await_field(kinds::POD, &name, "/status/phase", "Running").await?;
        super_cluster.await_object(kinds::ENDPOINTS, &format!("blue-{name}")).await.map(drop)
    };
    let census = async || {
        let mut all = BTreeSet::new();
        for (cluster, kind) in COPIED
            .map(|kind| (&super_cluster.cluster, kind))
            .into_iter()
            .chain([(&blue, kinds::POD), (&blue, kinds::NODE)])
        {
            let identity = |it: &Value| {
                json!([
                    kind.1,
                    it["metadata"]["name"],
                    it["metadata"]["uid"],
                    it["metadata"]["deletionTimestamp"],
                    it["spec"],
                    it["data"],
                    it["subsets"]
                ])
                .to_string()
            };
            all.extend(cluster.list(kind, "", "").await?.iter().map(identity));
        }
        anyhow::Ok(all)
    };
    blue.apply(&config_map("default/kube-root-ca.crt", "ca")).await?;
    let peer = start_peer()?;
    exchange(1).await?;
    drop(peer);

    // Upstream leaves this taint on the virtual node of a Ready node.
    let stale = r#",{"effect":"NoSchedule","key":"node.kubernetes.io/not-ready"}"#;
    let before = BTreeSet::from_iter(census().await?.iter().map(|it| it.replace(stale, "")));

    let operator = super_cluster.operator.start(OFTEN).await?;
    await_rest(&operator).await?;
    assert_eq!(Vec::from_iter(before.difference(&census().await?)), [""; 0]);
    exchange(2).await?;
    await_rest(&operator).await?;
    operator.stop().await?;

    let (before, peer) = (census().await?, start_peer()?);
    exchange(3).await?;
    // Its checker runs once a minute, and the first time before it has loaded the tenant.
    let (patience, pause) = (Duration::from_secs(150), Duration::from_secs(1));
    mc_e2e::retry("a second check of each kind", patience, pause, async || {
        let (_, metrics) = mc_e2e::http_get(format!("http://127.0.0.1:{port}/metrics")).await?;
        let counts = metrics.lines().filter(|line| line.starts_with(CHECKS));
        let fewest = counts.filter_map(|line| line.rsplit(' ').next()?.parse::<u32>().ok()).min();
        anyhow::ensure!(fewest >= Some(2), "one has had {fewest:?}");
        Ok(())
    })
    .await?;
    assert_eq!(Vec::from_iter(before.difference(&census().await?)), [""; 0], "{}", peer.log());
    Ok(())
}
