//! `status` and `diff` outside the pod take the settings of the operator's Deployment.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::AntreaCluster;
use mc_e2e::antrea_mc::objects::RESOURCE_EXPORT;
use mc_e2e::cloudmap_mcs::ClusterSet;
use mc_e2e::emulator::Settings;
use mc_e2e::kubean_infomanifest::objects::*;
use mc_e2e::kubean_infomanifest::{Kubean, OPERATOR, SYSTEM};
use mc_e2e::{Bed, Cluster, ClusterOptions, Release, free_port, kinds, until_eq};
use serde_json::json;

use crate::laptop;

pub(crate) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        the_flags_and_the_namespace_are_those_of_the_one_release_that_is_meant,
        a_mounted_configuration_file_counts,
        a_cluster_names_the_region_and_never_a_url,
        a_cluster_cannot_make_the_user_trust_a_kubeconfig,
    ]
}

async fn the_flags_and_the_namespace_are_those_of_the_one_release_that_is_meant(
    bed: &Bed,
) -> Result<()> {
    let kubean = Kubean::start(bed, &[Generation::Today], &["--set=globalManifest=false"]).await?;
    kubean.apply_all(&[config(SYSTEM, "a.test"), mirrors(SYSTEM, "filesRepo: a")]).await?;
    kubean.apply_all(&small_site()).await?;
    let _operator = kubean.operator.start(&[]).await?;
    let laptop = laptop(&kubean.operator, &kubean);
    until_eq("an empty diff", "", async || laptop.run(&["diff"]).await?.success()).await?;
    let status = laptop.run(&["status"]).await?;
    assert!(
        !status.stdout.contains("OUT OF DATE") && status.stdout.contains("a.test"),
        "{status:?}"
    );
    assert!(status.stderr.contains("Deployment kubean-system/kubean-infomanifest"), "{status:?}");
    assert!(laptop.run(&["diff", "--global"]).await?.stdout.contains("manifest-global"));

    let twin = Release { operator: OPERATOR, namespace: "elsewhere", helm_args: &[] };
    twin.install_as(&kubean, "twin").await?;
    let unsure = laptop.run(&["diff"]).await?;
    assert!(unsure.stderr.contains("elsewhere/twin-kubean-infomanifest and kubean-"), "{unsure:?}");
    for choice in ["--namespace=kubean-system", "--global=false"] {
        let chosen = laptop.run(&["diff", choice]).await?;
        assert!(
            chosen.code == Some(0) && chosen.stderr.contains("Deployment kubean-"),
            "{chosen:?}"
        );
    }
    let mut stranger = kubean.operator.clone();
    stranger.variables.remove("POD_NAMESPACE");
    let refused = stranger.run(&["status"]).await?;
    assert!(refused.stderr.contains("cannot list resource \"deployments\""), "{refused:?}");
    Ok(())
}

async fn a_mounted_configuration_file_counts(bed: &Bed) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    let east = leader.member("east", "configMap=antrea").await?;
    let laptop = laptop(&east.operator, &east);
    let unmounted = laptop.run(&["status"]).await?;
    assert!(unmounted.stderr.contains("without its --config"), "{unmounted:?}");

    let data = json!({"controller_manager_config.yaml": "podCIDRs: [10.77.0.0/16]"});
    east.apply(&kinds::CONFIG_MAP.object("kube-system/antrea", json!({"data": data}))).await?;
    east.add_gateway_node("a", "192.0.2.1").await?;
    let file = bed.write("config.yaml", "podCIDRs: [10.77.0.0/16]")?;
    let webhook = format!("--webhook-bind-address=127.0.0.1:{}", free_port()?);
    let _operator =
        east.operator.start(&[&format!("--config={}", file.display()), &webhook]).await?;
    leader.await_names(RESOURCE_EXPORT, &["east-clusterinfo"]).await?;
    until_eq("an empty diff", "", async || laptop.run(&["diff"]).await?.success()).await?;
    let other = laptop.run(&["diff", "--pod-cidrs=10.78.0.0/16"]).await?;
    assert!(other.stdout.contains("10.77.0.0/16"), "{other:?}");
    Ok(())
}

async fn a_cluster_names_the_region_and_never_a_url(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let other = ClusterSet::start(bed, Settings::default()).await?.cloud_map;
    let url = other.url();
    let values =
        format!("--set=aws.region=eu-north-1,aws.endpointUrl={url},aws.discoveryEndpointUrl={url}");
    let east = set
        .install(Cluster::start(bed, "east", ClusterOptions::default()).await?, &[&values])
        .await?;
    set.cloud_map.register("demo/web", "a", &[("A".to_owned(), "b".to_owned())].into())?;
    let mut laptop = laptop(&east.operator, &east);
    for (name, value) in set.cloud_map.environment() {
        laptop.env(name, value);
    }
    let status = laptop.run(&["status"]).await?;
    assert!(status.stdout.contains("Cloud Map: healthy"), "{status:?}");
    assert!(status.stderr.contains("without its --discovery-endpoint-url"), "{status:?}");
    assert_eq!(set.cloud_map.signers(), ["emulator/eu-north-1"]);
    assert_eq!(other.signers(), [""; 0]);
    Ok(())
}

async fn a_cluster_cannot_make_the_user_trust_a_kubeconfig(bed: &Bed) -> Result<()> {
    let cluster = Cluster::start(bed, "super", ClusterOptions::default()).await?;
    let helm_args = &[
        "--set=isolation.trustKubeconfigs=true",
        r#"--set-json=tenantIsolation={"blue/blue": {"podSecurity": "restricted"}}"#,
    ];
    let release = Release { operator: "vc-syncer", namespace: "vc-manager", helm_args };
    let status = laptop(&release.install(&cluster).await?, &cluster).run(&["status"]).await?;
    for flag in ["--trust-kubeconfigs", "--tenant-isolation"] {
        assert!(status.stderr.contains(&format!("without its {flag}")), "{status:?}");
    }
    status.success().map(drop)
}
