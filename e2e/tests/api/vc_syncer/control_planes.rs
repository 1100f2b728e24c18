//! The `tenant` commands and the objects of a control plane. No pod of one runs here: the scenario has that.

use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::vc_syncer::objects::virtual_cluster;
use mc_e2e::{Bed, ClusterOptions, Launcher, Output, crds_of};

use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_tenant_comes_with_one_command_and_goes_after_a_question,
        a_bad_spec_fails_only_its_own_tenant,
        a_tenant_that_is_restored_while_paused_can_be_deleted,
        create_says_what_is_in_its_way,
        a_super_cluster_without_service_cidrs_gets_a_range_that_covers_its_own,
    ]
}

const STATEFUL_SET: Kind = Kind("apps/v1", "StatefulSet");

async fn tenant(super_cluster: &SuperCluster, line: &str, answer: &str) -> Result<Output> {
    let laptop: Launcher = crate::laptop(&super_cluster.operator, super_cluster);
    laptop
        .run_answering(&Vec::from_iter(["tenant"].into_iter().chain(line.split(' '))), answer)
        .await
}

#[track_caller]
fn assert_fails(output: &Output, why: &str) {
    assert!(output.code != Some(0) && output.stderr.contains(why), "{output:?}");
}

fn hosted(name: &str, control_plane: Value) -> Value {
    VC.object(
        &format!("{name}/{name}"),
        json!({"spec": Value::from_iter([("controlPlane", control_plane)])}),
    )
}

async fn a_tenant_comes_with_one_command_and_goes_after_a_question(bed: &Bed) -> Result<()> {
    let super_cluster =
        SuperCluster::start(bed, &["--set=controlPlanes.registry=registry.test"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let run = async |line, answer| tenant(&super_cluster, line, answer).await;
    assert!(run("create blue --dry-run", "").await?.success()?.contains("controlPlane"));
    run("create blue --wait=false --expose=loadbalancer", "").await?.success()?;

    // The namespace enforces `restricted`, and no controller makes the pod here.
    let template =
        super_cluster.await_object(STATEFUL_SET, "blue/control-plane").await?["spec"]["template"]
            .take();
    assert_eq!(
        template["spec"]["initContainers"][1]["image"],
        "registry.test/kube-apiserver:v1.34.3"
    );
    assert_eq!(
        super_cluster.get(kinds::NAMESPACE, "blue").await?["metadata"]["labels"]["pod-security.kubernetes.io/enforce"],
        "restricted"
    );
    super_cluster.apply(&kinds::SERVICE_ACCOUNT.object("blue/default", json!({}))).await?;
    super_cluster.apply(&kinds::POD.object("blue/control-plane-0", template)).await?;
    super_cluster.await_field(VC, "default/blue", "/status/phase", "Starting").await?;
    // The phase may be from before the claim existed.
    mc_e2e::until_eq("the cause in the list", true, async || {
        Ok(run("list", "").await?.success()?.contains("no default StorageClass"))
    })
    .await?;
    let laptop = crate::laptop(&super_cluster.operator, &super_cluster);
    mc_e2e::until_eq("an empty diff", "", async || laptop.run(&["diff"]).await?.success()).await?;
    let before = writes(&operator).await?;
    operator.await_more(r#"mc_reconciles_total{queue="control-planes"}"#, 3.0).await?;
    assert_eq!(writes(&operator).await?, before);

    assert_fails(&run("kubeconfig blue", "").await?, "no external address");
    let address = json!({"loadBalancer": {"ingress": [{"ip": "2001:db8::1"}]}});
    super_cluster.patch_status(kinds::SERVICE, "blue/apiserver-svc", address).await?;
    let kubeconfig: Value = run("kubeconfig blue", "").await?.success()?.parse()?;
    assert_eq!(kubeconfig["clusters"][0]["cluster"]["server"], "https://[2001:db8::1]:6443");

    let declined = run("delete blue", "y\n").await?;
    assert_fails(&declined, "nothing was changed");
    assert!(
        declined.stdout.lines().any(|line| line.starts_with("blue") && line.contains("etcd")),
        "{declined:?}"
    );
    assert_fails(
        &run("delete blue --yes --namespace=kube-public", "").await?,
        "add `--namespace default`",
    );
    assert!(!is_terminating(&super_cluster, VC, "default/blue").await?);
    run("delete blue --wait=false", "blue\r\n").await?.success()?;
    await_terminating(&super_cluster, kinds::NAMESPACE, "blue").await?;
    super_cluster.await_absence(VC, "default/blue").await
}

async fn a_bad_spec_fails_only_its_own_tenant(bed: &Bed) -> Result<()> {
    let super_cluster = SuperCluster::start(bed, &[]).await?;
    let _operator = super_cluster.operator.start(OFTEN).await?;
    super_cluster.add_namespace("taken").await?;
    super_cluster.add_namespace("managed").await?;
    let mut managed = virtual_cluster("managed/managed", "managed");
    (managed["spec"]["controlPlane"], managed["status"]) =
        (json!({}), json!({"phase": "Creating"}));
    for (object, why) in
        [(hosted("taken", json!({})), "is not this tenant's"), (managed, "somebody else provides")]
    {
        let name = super_cluster.apply(&object).await?["metadata"]["name"].take();
        let message = await_condition(
            &super_cluster,
            name.as_str().unwrap(),
            "ControlPlaneAccepted",
            "False",
        )
        .await?;
        assert!(message.contains(why), "{message}");
    }
    assert_eq!(super_cluster.get(VC, "managed/managed").await?["status"]["phase"], "Creating");
    assert_fails(
        &tenant(&super_cluster, "kubeconfig taken -n taken", "").await?,
        "has no control plane",
    );
    tenant(&super_cluster, "delete taken -n taken --yes", "").await?.success()?;
    assert!(!is_terminating(&super_cluster, kinds::NAMESPACE, "taken").await?);

    for (name, spec, why) in [
        ("old", json!({"version": "v1.20.0"}), "too old"),
        ("huge", json!({"storage": "a lot"}), "is no size"),
        ("odd", json!({"serviceAnnotations": {"no key": ""}}), "no key"),
        ("fine", json!({}), "Its spec is valid"),
    ] {
        let (key, mut object) = (format!("default/{name}"), hosted(name, spec));
        object["metadata"]["namespace"] = "default".into();
        super_cluster.apply(&object).await?;
        eventually(why, async || {
            let conditions = super_cluster.get(VC, &key).await?["status"]["conditions"].to_string();
            anyhow::ensure!(conditions.contains(why), "it has {conditions}");
            Ok(())
        })
        .await?;
    }
    super_cluster.await_object(STATEFUL_SET, "fine/control-plane").await?;
    for namespace in ["taken", "managed", "old"] {
        assert_eq!(super_cluster.list(kinds::SECRET, namespace, "").await?, [Value::Null; 0]);
    }
    Ok(())
}

async fn a_tenant_that_is_restored_while_paused_can_be_deleted(bed: &Bed) -> Result<()> {
    let super_cluster = SuperCluster::start(bed, &[]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    let mut paused = hosted("blue", json!({"paused": true}));
    paused["metadata"]["namespace"] = "default".into();
    let uid = super_cluster.apply(&paused).await?["metadata"]["uid"].take();
    super_cluster.await_field(VC, "default/blue", "/status/phase", "Paused").await?;
    operator.stop().await?;
    for (namespace, uid) in [("data", uid), ("older", json!("of-an-earlier-tenant"))] {
        let annotations = json!({
            "tenancy.x-k8s.io/cluster": "blue",
            "tenancy.x-k8s.io/namespace": namespace,
            "tenancy.x-k8s.io/vcnamespace": "default",
            "tenancy.x-k8s.io/vcname": "blue",
            "tenancy.x-k8s.io/vcuid": uid,
        });
        let metadata = json!({"metadata": {"annotations": annotations}});
        super_cluster
            .apply(&kinds::NAMESPACE.object(&format!("blue-{namespace}"), metadata))
            .await?;
    }
    super_cluster.patch(VC, "default/blue", json!({"metadata": {"finalizers": null}})).await?;
    super_cluster.delete(VC, "default/blue").await?;
    let uid = super_cluster.apply(&paused).await?["metadata"]["uid"].take();

    let _operator = super_cluster.operator.start(&[]).await?;
    let owner = "/metadata/annotations/tenancy.x-k8s.io~1vcuid";
    super_cluster.await_field(kinds::NAMESPACE, "blue", owner, uid).await?;
    tenant(&super_cluster, "delete blue --yes --wait=false", "").await?.success()?;
    super_cluster.await_absence(VC, "default/blue").await?;
    for (name, is_deleted) in [("blue", true), ("blue-data", true), ("blue-older", false)] {
        assert_eq!(
            is_terminating(&super_cluster, kinds::NAMESPACE, name).await?,
            is_deleted,
            "{name}"
        );
    }
    Ok(())
}

async fn create_says_what_is_in_its_way(bed: &Bed) -> Result<()> {
    let super_cluster = SuperCluster::start(bed, &[]).await?;
    let (precious, free) = (bed.write("precious", "mine")?, bed.dir().join("free"));
    for (line, why) in [
        ("Blue".to_owned(), "cannot name a namespace"),
        ("kube-public".to_owned(), "the namespace kube-public exists"),
        ("blue --version=1.34".to_owned(), "all three numbers"),
        (format!("blue --output={}", precious.display()), "precious exists"),
        (format!("blue --output={} --timeout=1s", free.display()), "waits for a syncer"),
        ("blue --wait=false".to_owned(), "tenant kubeconfig blue"),
    ] {
        assert_fails(&tenant(&super_cluster, &format!("create {line}"), "").await?, why);
    }
    assert!(std::fs::read_to_string(precious)? == "mine" && !free.exists());

    let mut older = crds_of("vc-syncer")?.remove(0);
    let spec = older
        .pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties")
        .unwrap();
    spec.as_object_mut().unwrap().remove("controlPlane");
    super_cluster.apply(&older).await?;
    eventually("the older CRD", async || {
        let output =
            tenant(&super_cluster, &format!("create t{} --wait=false", fastrand::u32(..)), "")
                .await?;
        anyhow::ensure!(output.stderr.contains("vc-syncer crds | kubectl apply"), "{output:?}");
        Ok(())
    })
    .await
}

async fn a_super_cluster_without_service_cidrs_gets_a_range_that_covers_its_own(
    bed: &Bed,
) -> Result<()> {
    let options = ClusterOptions {
        is_older: true,
        service_range: "10.100.0.0/16",
        ..ClusterOptions::default()
    };
    let super_cluster = SuperCluster::on(Cluster::start(bed, "super", options).await?, &[]).await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    tenant(&super_cluster, "create blue --wait=false", "").await?.success()?;
    let set = super_cluster.await_object(STATEFUL_SET, "blue/control-plane").await?;
    assert!(set.to_string().contains("--service-cluster-ip-range=10.96.0.0/12"), "{set}");
    Ok(())
}
