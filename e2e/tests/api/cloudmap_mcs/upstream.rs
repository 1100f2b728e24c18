//! Tests that need files or programs which are not ours; see CONTRIBUTING.md.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::{ClusterSet, Member, SYSTEM_NAMESPACE};
use mc_e2e::emulator::Settings;
use mc_e2e::upstream::{self, DATA};
use mc_e2e::{Bed, Launcher, Operator, documents, kinds, until_eq};
use serde_json::{Value, json};

use super::crds;
use super::fixtures::*;

/// Upstream's controller, built so that it honours `AWS_ENDPOINT_URL`.
const PEER: &str = "UPSTREAM_CLOUDMAP_MCS";

const UPSTREAM_CRDS: [&str; 3] = [
    "aws/crds/multicluster.x-k8s.io_serviceexports.yaml",
    "aws/crds/multicluster.x-k8s.io_serviceimports.yaml",
    "aws/crds/about.k8s.io_clusterproperties.yaml",
];

const TODAYS_CRDS: [&str; 3] = [
    "mcs-api/multicluster.x-k8s.io_serviceexports.yaml",
    "mcs-api/multicluster.x-k8s.io_serviceimports.yaml",
    "about-api/about.k8s.io_clusterproperties.yaml",
];

pub(super) fn all() -> Vec<Trial> {
    let mut all = crate::tests![&[DATA] => our_crds_are_todays_and_those_of_our_tests_upstreams];
    all.extend(crate::tests![&[Launcher::BINARIES, DATA] =>
        upstreams_samples_work_on_upstreams_crds,
        todays_crds_work_even_when_they_arrive_under_a_running_operator,
    ]);
    all.extend(crate::tests![&[Launcher::BINARIES, DATA, PEER] =>
        upstream_and_we_share_a_clusterset,
        we_take_over_from_upstream_and_hand_back,
    ]);
    all
}

fn data(file: &str) -> Result<Vec<Value>> {
    documents(&upstream::file("cloudmap-mcs", file)?)
}

fn read_crds(files: [&str; 3]) -> Result<Vec<Value>> {
    let approval = data("aws/crds/annotation_for_clusterproperties.yaml")?.remove(0);
    let read = |file| {
        let mut crd = data(file)?.remove(0);
        if crd["metadata"]["name"] == approval["metadata"]["name"] {
            crd["metadata"]["annotations"] = approval["metadata"]["annotations"].clone();
        }
        Ok(crd)
    };
    files.into_iter().map(read).collect()
}

async fn with_upstreams_crds(
    bed: &Bed,
    set: &ClusterSet,
    name: &str,
    helm_args: &[&str],
) -> Result<Member> {
    crds::add_with(bed, set, name, &read_crds(UPSTREAM_CRDS)?, helm_args).await
}

async fn our_crds_are_todays_and_those_of_our_tests_upstreams(_: &Bed) -> Result<()> {
    /// Every field's path, type and bound, and what is required.
    fn shape(schema: &Value, path: &str) -> Vec<String> {
        let fields = schema["properties"].as_object().into_iter().flatten();
        let mut lines: Vec<_> =
            fields.flat_map(|(name, field)| shape(field, &format!("{path}.{name}"))).collect();
        lines.extend(
            schema.get("items").map(|items| shape(items, &format!("{path}[]"))).unwrap_or_default(),
        );
        let mut required: Vec<_> =
            schema["required"].as_array().into_iter().flatten().map(text).collect();
        required.sort();
        // k8s-openapi's schema of a condition does not list the three statuses.
        let choices =
            if path.ends_with("conditions[].status") { &Value::Null } else { &schema["enum"] };
        lines.push(format!(
            "{path} {} {required:?} {choices} {}",
            schema["type"], schema["maxItems"]
        ));
        lines
    }
    let outline = |crd: &Value| {
        // ClusterProperty's status has no fields, and nothing writes it.
        let has_status = crd["spec"]["names"]["kind"] != "ClusterProperty";
        let of_version = |version: &Value| {
            let root = &version["schema"]["openAPIV3Schema"];
            let mut lines = shape(&root["properties"]["spec"], "spec");
            if has_status {
                lines.extend(shape(&root["properties"]["status"], "status"));
                lines.push(version["subresources"].to_string());
            }
            (version["name"].clone(), version["storage"].clone(), lines)
        };
        Vec::from_iter(crd["spec"]["versions"].as_array().into_iter().flatten().map(of_version))
    };
    for (ours, files) in [(crds::todays()?, TODAYS_CRDS), (crds::of_2022()?, UPSTREAM_CRDS)] {
        for theirs in read_crds(files)? {
            let ours =
                ours.iter().find(|crd| crd["metadata"]["name"] == theirs["metadata"]["name"]);
            let mut ours = outline(ours.context("we lack a CRD")?);
            // The API has gained this field since v0.5.0.
            for (.., lines) in ours.iter_mut().filter(|_| files == TODAYS_CRDS) {
                lines.retain(|line| !line.starts_with("status.endpointSliceObjects"));
            }
            assert_eq!(ours, outline(&theirs));
        }
    }
    Ok(())
}

async fn upstreams_samples_work_on_upstreams_crds(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let east = with_upstreams_crds(bed, &set, "east", &["--set=clusterId=,clusterSetId="]).await?;
    east.add_namespace("example").await?;
    let key = "example/my-service";
    let mut pods = slice(key, "a", &["10.1.0.1"]);
    pods["ports"] = json!([{"port": 80}]);
    east.apply(&pods).await?;
    for file in ["clusterproperty", "service", "serviceexport"] {
        for object in data(&format!("aws/samples/example-{file}.yaml"))? {
            east.apply(&object).await?;
        }
    }
    let operator = east.operator.start(FAST).await?;
    await_ips(&east, key).await?;
    await_condition(&east, key, "Ready", "Exported").await?;
    await_field(
        &east,
        kinds::IMPORT,
        key,
        "/status/clusters/0/cluster",
        json!("sample-mcs-clusterid"),
    )
    .await?;

    east.delete(kinds::SERVICE, key).await?;
    east.apply(&data("aws/samples/example-headless.yaml")?[0]).await?;
    await_field(&east, kinds::IMPORT, key, "/spec/type", json!("Headless")).await?;
    await_imported(&east, key, &["10.1.0.1"]).await?;
    await_condition(&east, key, "Ready", "Exported").await?;
    assert_comes_to_rest(&operator).await
}

async fn todays_crds_work_even_when_they_arrive_under_a_running_operator(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let east = with_upstreams_crds(bed, &set, "east", &[]).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_ips(&east, WEB).await?;
    let uids = imported_metadata(&east, WEB, "uid").await?;

    // These store v1beta1, and take status only through a subresource.
    crds::apply(&east, &read_crds(TODAYS_CRDS)?).await?;
    serve(&east, "demo/api", &["10.1.0.2"]).await?;
    await_condition(&east, "demo/api", "Ready", "Exported").await?;
    await_field(&east, kinds::IMPORT, "demo/api", "/status/clusters", json!([{"cluster": "east"}]))
        .await?;
    await_ips(&east, "demo/api").await?;
    // The older import may have to wait until the API server has stopped pruning by the old CRD.
    until_eq("an empty diff", "", async || east.operator.run(&["diff"]).await?.success()).await?;
    assert_eq!(imported_metadata(&east, WEB, "uid").await?, uids);
    assert_comes_to_rest(&operator).await?;
    assert_eq!(operator.logged("ERROR"), [""; 0]);
    Ok(())
}

fn spawn_upstream(member: &Member) -> Result<Operator> {
    let mut upstream = member.operator.clone();
    upstream.program = std::env::var(PEER)?.into();
    upstream.args.clear();
    // Should it ignore AWS_ENDPOINT_URL, its calls end at a closed port on loopback.
    upstream.env("HTTPS_PROXY", "http://127.0.0.1:1").env("KUBECONFIG", member.kubeconfig());
    upstream.spawn(&[])
}

async fn upstream_and_we_share_a_clusterset(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let (ours, theirs) = tokio::try_join!(
        set.add("ours", DUAL_STACK),
        with_upstreams_crds(bed, &set, "theirs", &[]),
    )?;
    let (operator, upstream) = (ours.operator.start(FAST).await?, spawn_upstream(&theirs)?);
    serve(&ours, WEB, &["10.1.0.1"]).await?;
    await_imported(&theirs, WEB, &["10.1.0.1"]).await?;
    serve(&theirs, WEB, &["10.2.0.1"]).await?;
    set_pods(&ours, WEB, &["10.1.0.2"]).await?;
    for member in [&ours, &theirs] {
        await_imported(member, WEB, &["10.1.0.2", "10.2.0.1"]).await?;
    }

    // It imports a dual-stack Service as one family, and a pod only when that is ready.
    ours.patch(kinds::SERVICE, WEB, json!({"spec": {"ipFamilyPolicy": "PreferDualStack"}})).await?;
    ours.apply(&slice(WEB, "v6", &["2001:db8::1"])).await?;
    set_pods(&ours, WEB, &["10.1.0.2", "!10.1.0.3", "10.1.0.4"]).await?;
    await_imported(&theirs, WEB, &["10.1.0.2", "10.1.0.4", "10.2.0.1"]).await?;
    set_pods(&ours, WEB, &["10.1.0.2", "10.1.0.3"]).await?;
    await_imported(&theirs, WEB, &["10.1.0.2", "10.1.0.3", "10.2.0.1"]).await?;
    await_imported(&ours, WEB, &["10.1.0.2", "10.1.0.3", "10.2.0.1", "2001:db8::1"]).await?;
    await_condition(&ours, WEB, "Conflict", "NoConflicts").await?;
    assert_eq!(theirs.list(kinds::IMPORT, "demo", "").await?.len(), 1);

    theirs.delete(kinds::EXPORT, WEB).await?;
    await_imported(&ours, WEB, &["10.1.0.2", "10.1.0.3", "2001:db8::1"]).await?;
    ours.delete(kinds::EXPORT, WEB).await?;
    await_gone(&theirs, kinds::IMPORT, WEB).await?;
    assert_eq!((complaints(&operator), upstream.logged("error converting")), (vec![], vec![]));
    Ok(())
}

async fn we_take_over_from_upstream_and_hand_back(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let east = with_upstreams_crds(bed, &set, "east", &[]).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let upstream = spawn_upstream(&east)?;
    await_imported(&east, WEB, &["10.1.0.1", "10.3.0.1"]).await?;
    let count_ips = async || Ok(await_ips(&east, WEB).await?.as_array().map(Vec::len));
    until_eq("both IPs", Some(2), count_ips).await?;
    let (uids, instances) =
        (imported_metadata(&east, WEB, "uid").await?, set.cloud_map.instances(WEB));

    let diff = east.operator.run(&["diff", "--namespace", SYSTEM_NAMESPACE]).await?;
    assert_eq!(diff.code, Some(1), "{diff:?}");
    for untouched in ["planned Service ", "planned EndpointSlice ", "demo/web/"] {
        assert!(!diff.stdout.contains(untouched), "{}", diff.stdout);
    }
    upstream.stop().await?;
    let operator = east.operator.start(&[FAST[0], FAST[1], "--import-layout=single-ip"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_polls(&operator).await?;
    assert_eq!(set.cloud_map.instances(WEB), instances);
    set_pods(&east, WEB, &["10.1.0.1", "10.1.0.2"]).await?;
    await_imported(&east, WEB, &["10.1.0.1", "10.1.0.2", "10.3.0.1"]).await?;

    operator.stop().await?;
    east.operator.run(&["handback"]).await?.success()?;
    let _upstream = spawn_upstream(&east)?;
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    await_imported(&east, WEB, &["10.1.0.2", "10.3.0.1"]).await?;
    assert_eq!(imported_metadata(&east, WEB, "uid").await?, uids);
    east.delete(kinds::EXPORT, WEB).await?;
    await_imported(&east, WEB, &["10.3.0.1"]).await
}
