//! A control plane that upstream's vc-manager provisions. Its pods cannot run without nodes, so a
//! cluster of the test bed answers for them.

use anyhow::Result;
use mc_e2e::vc_syncer::{SuperCluster, tenant};
use mc_e2e::{Bed, ClusterOptions, Launcher, documents, upstream};

use super::*;

/// The variable that names a binary of upstream's vc-manager.
const MANAGER: &str = "UPSTREAM_VC_MANAGER";

const STATEFUL_SET: Kind = Kind("apps/v1", "StatefulSet");

pub(super) fn all() -> Vec<Trial> {
    crate::tests![&[MANAGER, Launcher::BINARIES, upstream::DATA] => pods_are_led_to_the_api_server_that_vc_manager_made]
}

/// The least that vc-manager provisions from.
fn cluster_version(name: &str) -> Value {
    let component = |name: &str, service: &str, port: u16| {
        let labels = json!({"component-name": name});
        let containers = json!([{"name": name, "image": "registry.test/control-plane:1"}]);
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
        let set = json!({"replicas": 1, "serviceName": service, "selector": {"matchLabels": labels}, "template": template});
        let exposed = json!({"type": "NodePort", "selector": labels, "ports": [{"port": port}]});
        json!({
            "metadata": {"name": name},
            "statefulset": STATEFUL_SET.object(name, json!({"spec": set})),
            "service": kinds::SERVICE.object(service, json!({"spec": exposed})),
        })
    };
    let spec = json!({"etcd": component("etcd", "etcd", 2379), "apiServer": component("apiserver", "apiserver-svc", 6443)});
    Kind(VC.0, "ClusterVersion").object(name, json!({"spec": spec}))
}

/// Does for a StatefulSet of one pod what its controller and a node would.
async fn run_component(super_cluster: &SuperCluster, key: &str, ip: &str) -> Result<()> {
    let (mut set, pod) = (super_cluster.await_object(STATEFUL_SET, key).await?, format!("{key}-0"));
    super_cluster.apply(&kinds::POD.object(&pod, set["spec"]["template"].take())).await?;
    super_cluster.run_pod(&pod, ip).await?;
    let ready = json!({"replicas": 1, "readyReplicas": 1});
    super_cluster.patch_status(STATEFUL_SET, key, ready).await.map(drop)
}

async fn pods_are_led_to_the_api_server_that_vc_manager_made(bed: &Bed) -> Result<()> {
    let options = ClusterOptions::default();
    let (cluster, blue) =
        tokio::try_join!(Cluster::start(bed, "super", options), tenant(bed, "blue", options))?;
    let theirs = |name: &str| {
        let all = documents(&upstream::file("vc-syncer", name)?)?;
        anyhow::Ok(all.into_iter().find(Value::is_object).unwrap())
    };
    for plural in ["virtualclusters", "clusterversions"] {
        cluster.add_crd(&theirs(&format!("tenancy.x-k8s.io_{plural}.yaml"))?).await?;
    }
    let super_cluster = SuperCluster::on(cluster, &[]).await?;
    let (sample, name) = (theirs("virtualcluster_1_nodeport.yaml")?, "default/vc-sample-1");
    let version = cluster_version(sample["spec"]["clusterVersionName"].as_str().unwrap());
    super_cluster.apply(&version).await?;
    super_cluster.apply(&sample).await?;
    let mut manager = bed.command(std::env::var(MANAGER)?.as_ref());
    manager.env("KUBECONFIG", super_cluster.kubeconfig());
    manager.args(["--leader-election=false", "--metrics-addr=0", "--health-addr=0"]);
    let _manager = bed.spawn("vc-manager", &mut manager)?;

    super_cluster.await_field(VC, name, "/status/phase", "Pending").await?;
    let status = super_cluster.get(VC, name).await?["status"].take();
    let key = status["clusterNamespace"].as_str().unwrap();
    super_cluster.await_object(kinds::NAMESPACE, key).await?;
    super_cluster
        .apply(&kinds::SERVICE_ACCOUNT.object(&format!("{key}/default"), json!({})))
        .await?;
    run_component(&super_cluster, &format!("{key}/etcd"), "10.244.0.2").await?;
    run_component(&super_cluster, &format!("{key}/apiserver"), "10.244.0.3").await?;
    super_cluster.await_field(VC, name, "/status/phase", "Running").await?;

    // vc-manager writes brackets around any host name, as if it were an IPv6 address.
    let kubeconfig =
        std::fs::read_to_string(blue.kubeconfig())?.replace("127.0.0.1", "[127.0.0.1]");
    let secret = json!({"stringData": {"admin-kubeconfig": kubeconfig}});
    super_cluster.patch(kinds::SECRET, &format!("{key}/admin-kubeconfig"), secret).await?;
    // An API server advertises its pod's IP. The other address is a stranger's.
    blue.apply(&endpoints("default/kubernetes", &["10.244.0.3", "10.244.0.9"])).await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    let (copy, own) = (format!("{key}-default/kubernetes"), json!([{"ip": "10.244.0.3"}]));
    super_cluster.await_field(kinds::ENDPOINTS, &copy, "/subsets/0/addresses", own).await
}
