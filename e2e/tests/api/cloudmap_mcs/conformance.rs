//! One test for each requirement of the MCS API's conformance suite (v0.5) that shows without
//! nodes. Where the suite sends traffic, these check what kube-proxy and DNS would go by.

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::{ClusterSet, Member};
use mc_e2e::emulator::Settings;
use mc_e2e::{Bed, Operator, eventually, kinds, until_eq};
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        required_an_import_exists_while_any_cluster_exports,
        required_a_cluster_ip_export_is_valid_and_imported_everywhere,
        required_session_affinity_matches,
        required_internal_traffic_policy_matches,
        required_traffic_distribution_matches,
        required_each_family_has_an_ip,
        required_ports_match,
        required_ports_are_united_with_a_conflict,
        required_a_conflicting_port_goes_to_the_oldest,
        required_a_headless_export_is_imported_everywhere,
        required_a_headless_import_has_no_ip,
        required_an_external_name_service_is_not_valid,
        required_conflicting_headlessness_goes_to_the_oldest,
        required_an_unexported_service_is_not_imported,
        optional_only_exported_labels_and_annotations_propagate,
        optional_conflicting_labels_and_annotations_go_to_the_oldest,
        optional_each_family_has_a_labelled_slice,
        optional_only_the_exporting_cluster_is_reached,
        optional_each_port_reaches_only_the_cluster_that_exposes_it,
        optional_headless_endpoints_have_hostnames_and_readiness,
    ]
}

/// Dual-stack clusters with the operator running. The first has the greater id, so that only
/// its age can make it win.
struct Suite<const N: usize> {
    clusters: [Member; N],
    operators: Vec<Operator>,
    set: ClusterSet,
}

impl<const N: usize> Suite<N> {
    async fn start(bed: &Bed) -> Result<Self> {
        let set = ClusterSet::start(bed, Settings::default()).await?;
        // Otherwise every test would wait for the namespace to be listed.
        set.cloud_map.ensure_service(RECORDS)?;
        let added = ["west", "east"][..N].iter().map(|name| set.add(name, DUAL_STACK));
        let clusters = futures::future::try_join_all(added).await?;
        let started = clusters.iter().map(|member| member.operator.start(BY_RECORDS));
        let operators = futures::future::try_join_all(started).await?;
        let clusters = clusters.try_into().map_err(|_| anyhow::anyhow!("too many clusters"))?;
        Ok(Self { clusters, operators, set })
    }

    /// Creates the Service in the cluster numbered `at`, with one pod: `10.<at>.0.1`. The fields
    /// of `spec` replace the usual ones.
    async fn deploy(&self, at: usize, mut spec: Value) -> Result<()> {
        if spec["ports"].is_null() {
            spec["ports"] = json!([port("tcp", "TCP", 42), port("udp", "UDP", 42)]);
        }
        let mut pods = slice(WEB, "v4", &[format!("10.{at}.0.1")]);
        pods["ports"] = spec["ports"].clone();
        let metadata = json!({"labels": {"own": "label"}, "annotations": {"own": "annotation"}});
        let service = kinds::SERVICE.object(WEB, json!({"metadata": metadata, "spec": spec}));
        self.clusters[at].apply(&service).await?;
        self.clusters[at].apply(&pods).await.map(drop)
    }

    /// Exports it, later than any earlier cluster did. Timestamps have whole seconds.
    async fn export(&self, at: usize, spec: Value) -> Result<()> {
        if at > 0 {
            let older: i64 =
                created_millis(&self.clusters[0].get(kinds::EXPORT, WEB).await?)?.parse()?;
            until_eq("the next second", true, async || {
                Ok(Timestamp::now().as_millisecond() > older + 1000)
            })
            .await?;
        }
        let metadata = json!({"labels": {"own": "label"}, "annotations": {"own": "annotation"}});
        let export = kinds::EXPORT_V1BETA1.object(WEB, json!({"metadata": metadata, "spec": spec}));
        self.clusters[at].apply(&export).await.map(drop)
    }

    /// Deploys and exports these Services, one to a cluster.
    async fn serving(bed: &Bed, specs: &[Value]) -> Result<Self> {
        let suite = Self::start(bed).await?;
        for (at, spec) in specs.iter().enumerate() {
            suite.deploy(at, spec.clone()).await?;
            suite.export(at, json!({})).await?;
        }
        Ok(suite)
    }

    async fn everywhere(&self, pointer: &str, expected: Value) -> Result<()> {
        for member in &self.clusters {
            await_field(member, kinds::IMPORT_V1BETA1, WEB, pointer, expected.clone()).await?;
        }
        Ok(())
    }

    /// The import and its Service have `expected` for `field` of their spec.
    async fn imported_with(&self, field: &str, expected: Value) -> Result<()> {
        let pointer = format!("/spec/{field}");
        self.everywhere(&pointer, expected.clone()).await?;
        await_field(&self.clusters[0], kinds::SERVICE, WEB_SINGLE, &pointer, expected).await
    }

    async fn conflict(&self, reason: &str) -> Result<()> {
        for member in &self.clusters {
            await_condition(member, WEB, "Conflict", reason).await?;
        }
        Ok(())
    }

    /// Every cluster's IP leads from these ports to these pods, and from no other.
    async fn routes(&self, expected: &[&str]) -> Result<()> {
        for member in &self.clusters {
            until_eq("the routes", expected, async || routes(member, WEB_SINGLE).await).await?;
        }
        Ok(())
    }

    async fn unexport_and_see_it_go(&self, at: usize) -> Result<()> {
        self.clusters[at].delete(kinds::EXPORT_V1BETA1, WEB).await?;
        for (member, operator) in self.clusters.iter().zip(&self.operators) {
            await_gone(member, kinds::IMPORT_V1BETA1, WEB).await?;
            for kind in [kinds::SLICE, kinds::SERVICE] {
                until_eq("derived objects", 0, async || Ok(member.derived(kind, WEB).await?.len()))
                    .await?;
            }
            assert_eq!(complaints(operator), [""; 0]);
        }
        Ok(())
    }
}

fn port(name: &str, protocol: &str, number: u16) -> Value {
    json!({"name": name, "protocol": protocol, "port": number})
}

fn headless() -> Value {
    json!({"clusterIP": "None"})
}

async fn required_an_import_exists_while_any_cluster_exports(bed: &Bed) -> Result<()> {
    let suite = Suite::<2>::serving(bed, &[json!({}), json!({})]).await?;
    suite.everywhere("/status/clusters", json!([{"cluster": "east"}, {"cluster": "west"}])).await?;
    suite.conflict("NoConflicts").await?;
    let first = &suite.clusters[0];
    let before = first.get(kinds::IMPORT, WEB).await?;

    first.delete(kinds::EXPORT, WEB).await?;
    suite.everywhere("/status/clusters", json!([{"cluster": "east"}])).await?;
    let after = first.get(kinds::IMPORT, WEB).await?;
    assert_eq!(
        (&after["metadata"]["uid"], &after["spec"]),
        (&before["metadata"]["uid"], &before["spec"])
    );
    suite.unexport_and_see_it_go(1).await
}

async fn required_a_cluster_ip_export_is_valid_and_imported_everywhere(bed: &Bed) -> Result<()> {
    let suite = Suite::<2>::serving(bed, &[json!({})]).await?;
    await_condition(&suite.clusters[0], WEB, "Valid", "Valid").await?;
    suite.everywhere("/spec/type", json!("ClusterSetIP")).await?;
    suite.everywhere("/status/conditions/0/reason", json!("Ready")).await?;
    suite.unexport_and_see_it_go(0).await
}

async fn required_session_affinity_matches(bed: &Bed) -> Result<()> {
    let config = json!({"clientIP": {"timeoutSeconds": 10}});
    let spec = json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": config});
    let suite = Suite::<1>::serving(bed, &[spec]).await?;
    suite.imported_with("sessionAffinity", json!("ClientIP")).await?;
    suite.imported_with("sessionAffinityConfig", config).await?;

    suite.deploy(0, json!({"sessionAffinity": "None"})).await?;
    suite.imported_with("sessionAffinity", json!("None")).await?;
    suite.imported_with("sessionAffinityConfig", Value::Null).await
}

async fn required_internal_traffic_policy_matches(bed: &Bed) -> Result<()> {
    let suite = Suite::<1>::serving(bed, &[json!({})]).await?;
    suite.imported_with("internalTrafficPolicy", json!("Cluster")).await?;
    suite.deploy(0, json!({"internalTrafficPolicy": "Local"})).await?;
    suite.imported_with("internalTrafficPolicy", json!("Local")).await
}

async fn required_traffic_distribution_matches(bed: &Bed) -> Result<()> {
    let suite = Suite::<1>::serving(bed, &[json!({"trafficDistribution": "PreferClose"})]).await?;
    suite.imported_with("trafficDistribution", json!("PreferClose")).await?;
    suite.deploy(0, json!({})).await?;
    suite.imported_with("trafficDistribution", Value::Null).await
}

async fn required_each_family_has_an_ip(bed: &Bed) -> Result<()> {
    let suite = Suite::<1>::serving(bed, &[json!({"ipFamilies": ["IPv6"]})]).await?;
    suite.imported_with("ipFamilies", json!(["IPv6"])).await?;
    let first = await_ips(&suite.clusters[0], WEB).await?;
    assert!(first[1].is_null() && text(&first[0]).starts_with("fd00:96::"), "{first}");

    let both = json!({"ipFamilies": ["IPv6", "IPv4"], "ipFamilyPolicy": "RequireDualStack"});
    suite.deploy(0, both).await?;
    suite.imported_with("ipFamilies", json!(["IPv6", "IPv4"])).await?;
    let ips = await_ips(&suite.clusters[0], WEB).await?;
    assert!(ips[0] == first[0] && text(&ips[1]).starts_with("10.96."), "{ips}");
    Ok(())
}

async fn required_ports_match(bed: &Bed) -> Result<()> {
    let mut ports = json!([port("tcp", "TCP", 42), port("udp", "UDP", 42)]);
    ports[0]["appProtocol"] = "kubernetes.io/h2c".into();
    let suite = Suite::<1>::serving(bed, &[json!({"ports": ports})]).await?;
    suite.everywhere("/spec/ports", ports.clone()).await?;
    suite.imported_with("ports/0/appProtocol", ports[0]["appProtocol"].clone()).await?;
    let of_slice = async || {
        let slices = suite.clusters[0].derived(kinds::SLICE, WEB).await?;
        Ok(slices.first().map(|slice| slice["ports"].clone()).unwrap_or_default())
    };
    until_eq("the slice's ports", ports, of_slice).await
}

async fn required_ports_are_united_with_a_conflict(bed: &Bed) -> Result<()> {
    let second = json!({"ports": [port("tcp", "TCP", 42), port("stcp", "SCTP", 142)]});
    let suite = Suite::<2>::serving(bed, &[json!({}), second]).await?;
    suite.conflict("PortConflict").await?;
    let union = json!([port("stcp", "SCTP", 142), port("tcp", "TCP", 42), port("udp", "UDP", 42)]);
    suite.everywhere("/spec/ports", union).await?;

    let table = suite.clusters[0].operator.run(&["status"]).await?.success()?;
    assert!(table.contains("demo/web   yes     PortConflict"), "{table}");
    suite.deploy(1, json!({})).await?;
    suite.conflict("NoConflicts").await
}

async fn required_a_conflicting_port_goes_to_the_oldest(bed: &Bed) -> Result<()> {
    let second = json!({"ports": [port("tcp", "TCP", 43)]});
    let suite = Suite::<2>::serving(bed, &[json!({}), second]).await?;
    suite.conflict("PortConflict").await?;
    suite.everywhere("/status/clusters/1/cluster", json!("west")).await?;
    suite
        .everywhere("/spec/ports", json!([port("tcp", "TCP", 42), port("udp", "UDP", 42)]))
        .await?;
    suite.routes(&["TCP/42 10.0.0.1", "UDP/42 10.0.0.1"]).await
}

async fn required_a_headless_export_is_imported_everywhere(bed: &Bed) -> Result<()> {
    let suite = Suite::<2>::serving(bed, &[headless()]).await?;
    suite.everywhere("/spec/type", json!("Headless")).await?;
    suite.unexport_and_see_it_go(0).await
}

async fn required_a_headless_import_has_no_ip(bed: &Bed) -> Result<()> {
    let suite = Suite::<1>::serving(bed, &[headless()]).await?;
    suite.everywhere("/status/conditions/0/reason", json!("Ready")).await?;
    suite.everywhere("/spec/ips", Value::Null).await?;
    suite.everywhere("/spec/ipFamilies/0", json!("IPv4")).await
}

async fn required_an_external_name_service_is_not_valid(bed: &Bed) -> Result<()> {
    let spec = json!({"type": "ExternalName", "externalName": "example.com"});
    let suite = Suite::<1>::serving(bed, &[spec]).await?;
    await_condition(&suite.clusters[0], WEB, "Valid", "InvalidServiceType").await?;
    await_polls(&suite.operators[0]).await?;
    assert!(!suite.clusters[0].has(kinds::IMPORT, WEB).await?);
    assert_eq!(suite.set.cloud_map.export_writes(), 0);
    Ok(())
}

async fn required_conflicting_headlessness_goes_to_the_oldest(bed: &Bed) -> Result<()> {
    let suite = Suite::<2>::serving(bed, &[json!({}), headless()]).await?;
    for member in &suite.clusters {
        await_imported(member, WEB, &["10.0.0.1", "10.1.0.1"]).await?;
        // Without a selector, a headless Service has both families.
        await_condition(member, WEB, "Conflict", "TypeConflict,IPFamilyConflict").await?;
    }
    suite.everywhere("/spec/type", json!("ClusterSetIP")).await
}

async fn required_an_unexported_service_is_not_imported(bed: &Bed) -> Result<()> {
    let suite = Suite::<1>::start(bed).await?;
    let member = &suite.clusters[0];
    suite.deploy(0, json!({})).await?;
    serve(member, "demo/exported", &["10.0.0.2"]).await?;
    await_imported(member, "demo/exported", &["10.0.0.2"]).await?;
    assert_eq!(
        (member.has(kinds::IMPORT, WEB).await?, member.imported(WEB).await?.len()),
        (false, 0)
    );
    assert_eq!(suite.set.cloud_map.service(WEB), None);
    Ok(())
}

fn exporting(key: &str) -> Value {
    json!({"exportedLabels": {key: "label"}, "exportedAnnotations": {key: "an annotation, in UTF-8: ü"}})
}

async fn optional_only_exported_labels_and_annotations_propagate(bed: &Bed) -> Result<()> {
    let suite = Suite::<1>::start(bed).await?;
    suite.deploy(0, json!({})).await?;
    suite.export(0, exporting("first")).await?;
    suite.everywhere("/metadata/labels", json!({"first": "label"})).await?;
    suite.everywhere("/metadata/annotations/first", json!("an annotation, in UTF-8: ü")).await?;
    suite.everywhere("/metadata/annotations/own", Value::Null).await?;

    // What is no longer exported goes, and what somebody has added here stays.
    let added = json!({"metadata": {"labels": {"added": "here"}}});
    suite.clusters[0].patch(kinds::IMPORT, WEB, added).await?;
    suite.export(0, exporting("second")).await?;
    suite.everywhere("/metadata/labels", json!({"added": "here", "second": "label"})).await?;
    suite.everywhere("/metadata/annotations/first", Value::Null).await
}

async fn optional_conflicting_labels_and_annotations_go_to_the_oldest(bed: &Bed) -> Result<()> {
    let suite = Suite::<2>::start(bed).await?;
    for (at, key) in ["first", "second"].into_iter().enumerate() {
        suite.deploy(at, json!({})).await?;
        suite.export(at, exporting(key)).await?;
    }
    suite.conflict("LabelsConflict,AnnotationsConflict").await?;
    suite.everywhere("/status/clusters/1/cluster", json!("west")).await?;
    suite.everywhere("/metadata/labels", json!({"first": "label"})).await?;
    suite.everywhere("/metadata/annotations/second", Value::Null).await?;

    suite.clusters[0].delete(kinds::EXPORT, WEB).await?;
    suite.everywhere("/metadata/labels", json!({"second": "label"})).await
}

async fn optional_each_family_has_a_labelled_slice(bed: &Bed) -> Result<()> {
    let spec = json!({"ipFamilyPolicy": "PreferDualStack", "ports": [port("http", "TCP", 80)]});
    let suite = Suite::<2>::serving(bed, &[spec]).await?;
    suite.clusters[0].apply(&slice(WEB, "v6", &["2001:db8::1"])).await?;
    suite.everywhere("/spec/ipFamilies", json!(["IPv4", "IPv6"])).await?;
    for member in &suite.clusters {
        await_imported(member, WEB, &["10.0.0.1", "2001:db8::1"]).await?;
        let slices = member.derived(kinds::SLICE, WEB).await?;
        assert_eq!(slices.len(), 2);
        for labels in slices.iter().map(|slice| &slice["metadata"]["labels"]) {
            assert_eq!(labels["multicluster.kubernetes.io/source-cluster"], "west");
            assert_eq!(
                labels["endpointslice.kubernetes.io/managed-by"],
                "aws-cloud-map-mcs-controller-for-k8s"
            );
        }
    }
    suite.unexport_and_see_it_go(0).await
}

async fn optional_only_the_exporting_cluster_is_reached(bed: &Bed) -> Result<()> {
    let suite = Suite::<2>::start(bed).await?;
    suite.deploy(1, json!({})).await?;
    suite.deploy(0, json!({})).await?;
    suite.export(0, json!({})).await?;
    suite.routes(&["TCP/42 10.0.0.1", "UDP/42 10.0.0.1"]).await
}

async fn optional_each_port_reaches_only_the_cluster_that_exposes_it(bed: &Bed) -> Result<()> {
    let second = json!({"ports": [port("tcp2", "TCP", 4242)]});
    let suite = Suite::<2>::serving(bed, &[json!({}), second]).await?;
    suite.routes(&["TCP/42 10.0.0.1", "TCP/4242 10.1.0.1", "UDP/42 10.0.0.1"]).await
}

async fn optional_headless_endpoints_have_hostnames_and_readiness(bed: &Bed) -> Result<()> {
    let spec = json!({"clusterIP": "None", "ports": [port("http", "TCP", 80)]});
    let suite = Suite::<2>::serving(bed, &[spec]).await?;
    let mut pods = slice(WEB, "v4", &["10.0.0.1", "!10.0.0.2"]);
    for at in 0..2 {
        pods["endpoints"][at]["hostname"] = format!("web-{at}").into();
    }
    suite.clusters[0].apply(&pods).await?;
    let importer = &suite.clusters[1];
    await_imported(importer, WEB, &["10.0.0.1", "!10.0.0.2"]).await?;
    eventually("the hostnames", async || {
        let slice = importer.derived(kinds::SLICE, WEB).await?.remove(0);
        ensure!(slice["metadata"]["labels"]["multicluster.kubernetes.io/source-cluster"] == "west");
        ensure!(
            (0..2).all(|at| slice["endpoints"][at]["hostname"] == format!("web-{at}")),
            "{slice}"
        );
        Ok(())
    })
    .await
}
