//! Replicated policies, and label identities.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::COMMON;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::kubean_infomanifest::objects::crd;
use mc_e2e::{Bed, documents, kinds, upstream};
use serde_json::json;

use super::{await_settled, pair};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_policy_waits_for_its_tier_and_goes_even_across_a_restart,
        each_label_gets_a_number_that_no_other_has_or_has_had,
        only_the_labels_wait_for_the_list_of_pods,
    ]
}

async fn a_policy_waits_for_its_tier_and_goes_even_across_a_restart(bed: &Bed) -> Result<()> {
    let (leader, east) = pair(bed, "").await?;
    for (kind, file) in [(POLICY, "crds/clusternetworkpolicy.yaml"), (TIER, "crds/tier.yaml")] {
        let theirs =
            upstream::file("antrea-mc", file).ok().map(|file| documents(&file)).transpose()?;
        east.add_crd(&theirs.map_or_else(|| crd(kind, &json!({})), |mut all| all.remove(0)))
            .await?;
    }
    let (_leading, member) =
        (leader.start_with_webhooks(&[]).await?, east.operator.start(&[]).await?);
    let spec = |priority| json!({"priority": priority, "appliedTo": [{"namespaceSelector": {}}], "ingress": [{"action": "Drop"}]});
    let export = async |name, priority: u8| {
        let spec = json!({"kind": "AntreaClusterNetworkPolicy", "name": "iso", "clusterNetworkPolicy": spec(priority)});
        leader
            .apply(&RESOURCE_EXPORT.object(&format!("{COMMON}/{name}"), json!({"spec": spec})))
            .await
    };
    export("a", 1).await?;
    let second = export("b", 2).await?;
    assert_eq!(second["metadata"]["finalizers"], json!(["resourceexport.antrea.io/finalizer"]));
    assert_eq!(
        second["metadata"]["labels"],
        json!({"sourceKind": "AntreaClusterNetworkPolicy", "sourceName": "iso", "sourceNamespace": ""})
    );
    leader
        .await_field(
            RESOURCE_EXPORT,
            "antrea-multicluster/b",
            "/status/conditions/0/type",
            "Failure",
        )
        .await?;
    leader
        .await_warning(COMMON, "the member east does not import it: it has no Tier application")
        .await?;
    east.apply(&TIER.object("application", json!({"spec": {"priority": 250}}))).await?;
    east.await_field(POLICY, "antrea-mc-iso", "/spec", spec(1)).await?;

    east.patch(POLICY, "antrea-mc-iso", json!({"spec": {"tier": "application", "ingress": [{"action": "Drop", "name": "filled-in"}]}})).await?;
    await_settled(&east, &[]).await?;
    east.await_field(POLICY, "antrea-mc-iso", "/spec/ingress/0/name", "filled-in").await?;
    leader.delete(RESOURCE_EXPORT, "antrea-multicluster/a").await?;
    east.await_field(POLICY, "antrea-mc-iso", "/spec/priority", 2).await?;

    member.stop().await?;
    east.apply(&POLICY.object("antrea-mc-theirs", json!({"spec": spec(3)}))).await?;
    leader.delete(RESOURCE_EXPORT, "antrea-multicluster/b").await?;
    leader.await_names(RESOURCE_EXPORT, &[]).await?;
    let _member = east.operator.start(&[]).await?;
    east.await_names(POLICY, &["antrea-mc-theirs"]).await
}

async fn each_label_gets_a_number_that_no_other_has_or_has_had(bed: &Bed) -> Result<()> {
    let (leader, east) = pair(bed, "enableStretchedNetworkPolicy=true").await?;
    let (leading, _member) = (leader.operator.start(&[]).await?, east.operator.start(&[]).await?);
    east.add_namespace("test-ns").await?;
    east.apply(&kinds::SERVICE_ACCOUNT.object("test-ns/default", json!({}))).await?;
    let (tested, regional) = ("84f96bdf70fe8425", "9af47539d5afcd2e");
    for name in ["a", "b"] {
        east.apply(&pod(&format!("test-ns/{name}"), &json!({"purpose": "test"}))).await?;
    }
    east.await_field(
        LABEL_IDENTITY,
        tested,
        "/spec",
        json!({"id": 1, "label": "ns:kubernetes.io/metadata.name=test-ns&pod:purpose=test"}),
    )
    .await?;
    let export = leader.get(RESOURCE_EXPORT, &format!("{COMMON}/east-{tested}")).await?;
    assert_eq!((export["metadata"].get("finalizers"), export["spec"].get("name")), (None, None));
    east.delete(kinds::POD, "test-ns/a").await?;
    await_settled(&east, &["--enable-stretched-network-policy"]).await?;
    east.await_names(LABEL_IDENTITY, &[tested]).await?;

    // While the leader is down, the one label gives way to another.
    leading.stop().await?;
    east.patch(kinds::POD, "test-ns/b", json!({"metadata": {"labels": null}})).await?;
    east.patch(kinds::NAMESPACE, "test-ns", json!({"metadata": {"labels": {"region": "west"}}}))
        .await?;
    leader.await_names(RESOURCE_EXPORT, &[&format!("east-{regional}")]).await?;
    let leading = leader.operator.start(&[]).await?;
    east.await_names(LABEL_IDENTITY, &[regional]).await?;
    east.await_field(LABEL_IDENTITY, regional, "/spec/id", 257).await?;

    // As upstream's leader can leave them.
    leading.stop().await?;
    let import = async |name: &str, label: &str, id: u32| {
        let spec = json!({"kind": "LabelIdentity", "labelIdentity": {"label": label, "id": id}});
        leader
            .apply(&RESOURCE_IMPORT.object(&format!("{COMMON}/{name}"), json!({"spec": spec})))
            .await
    };
    let old = "ns:kubernetes.io/metadata.name=test-ns&pod:purpose=test";
    import("malformed", "pod:a", 5).await?;
    import(tested, old, 257).await?;
    leader.await_warning(COMMON, "the label is missing or malformed").await?;
    leader.await_warning(COMMON, "has the ID 257 too").await?;
    east.await_names(LABEL_IDENTITY, &[regional]).await?;
    leader.apply(&RESOURCE_EXPORT.object(&format!("{COMMON}/west-{tested}"), json!({"spec": {"kind": "LabelIdentity", "clusterID": "west", "labelIdentity": {"normalizedLabel": old}}}))).await?;
    let before = east.get(LABEL_IDENTITY, regional).await?;
    let _leading = leader.start_with_webhooks(&[]).await?;
    east.await_field(LABEL_IDENTITY, regional, "/spec/id", 513).await?;
    east.await_field(LABEL_IDENTITY, tested, "/spec/id", 257).await?;
    assert_ne!(
        east.get(LABEL_IDENTITY, regional).await?["metadata"]["uid"],
        before["metadata"]["uid"]
    );

    let many = (0..300).map(|number| (format!("key-{number}"), "v".repeat(60)));
    east.apply(&pod("test-ns/bloated", &serde_json::Value::from_iter(many))).await?;
    east.await_warning("default", "get no label identity").await?;
    east.apply(&pod("test-ns/c", &json!({"through": "the-webhook"}))).await?;
    mc_e2e::until_eq("a third", 3, async || Ok(east.list(LABEL_IDENTITY, "", "").await?.len()))
        .await
}

async fn only_the_labels_wait_for_the_list_of_pods(bed: &Bed) -> Result<()> {
    let (leader, east) = pair(bed, "enableStretchedNetworkPolicy=true").await?;
    let (_leading, member) = (leader.operator.start(&[]).await?, east.operator.start(&[]).await?);
    east.apply(&kinds::SERVICE_ACCOUNT.object("app/default", json!({}))).await?;
    east.apply(&pod("app/old", &json!({"age": "old"}))).await?;
    let exports = async || leader.list(RESOURCE_EXPORT, "", "sourceKind=LabelIdentity").await;
    let export = mc_e2e::eventually("an export", async || exports().await?.pop().context("none"));
    let export = export.await?;
    member.stop().await?;

    let grant = async |rules| {
        east.patch(kinds::CLUSTER_ROLE, "antrea-mc-member", json!({"rules": rules})).await
    };
    let rules = east.get(kinds::CLUSTER_ROLE, "antrea-mc-member").await?["rules"].take();
    grant(serde_json::from_str(&rules.to_string().replace(r#","pods""#, ""))?).await?;
    east.apply(&pod("app/new", &json!({"age": "new"}))).await?;
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    let member = east.operator.spawn(&[])?;
    east.await_object(kinds::IMPORT, "app/web").await?;
    let (status, reason) = member.probe("/readyz").await?;
    assert!(status == 503 && reason.contains("pods cache"), "{reason}");
    assert_eq!(exports().await?, [export]);

    grant(rules).await?;
    mc_e2e::until_eq("both labels", 2, async || Ok(exports().await?.len())).await
}
