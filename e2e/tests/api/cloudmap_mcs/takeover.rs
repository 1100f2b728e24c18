//! Taking over from upstream and handing back, on objects shaped as it leaves them.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::{ClusterSet, Member};
use mc_e2e::{Bed, kinds};
use serde_json::{Value, json};

use super::crds::east_on_old_crds;
use super::fixtures::*;

const HELLO: &str = "demo/nginx-hello";
const SOURCES: &str = "cloudmap-mcs/sources";
const DERIVED: &str = "imported-9cfu7k5mkr";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_takeover_recreates_nothing_and_can_be_undone,
        handback_leaves_a_layout_that_upstream_copes_with,
    ]
}

/// What upstream leaves in `east` when that exports `web`, and `cls1` exports `nginx-hello`.
async fn leave_upstreams_objects(set: &ClusterSet, east: &Member) -> Result<()> {
    let owner = |object: &Value| {
        json!([{
            "apiVersion": object["apiVersion"], "kind": object["kind"], "controller": true,
            "name": object["metadata"]["name"], "uid": object["metadata"]["uid"],
        }])
    };
    let export = serve(east, WEB, &["10.1.0.1"]).await?;
    let metadata = json!({"finalizers": [FINALIZER], "ownerReferences": owner(&east.get(kinds::SERVICE, WEB).await?)});
    east.patch(kinds::EXPORT, WEB, json!({"metadata": metadata})).await?;
    from_upstream(
        set,
        WEB,
        "east",
        "10.1.0.1",
        &[("SERVICE_EXPORT_CREATION_TIMESTAMP", &created_millis(&export)?)],
    )?;

    from_upstream(set, HELLO, "cls1", "10.3.0.1", &[])?;
    let annotation = format!(r#"[{{"cluster":"cls1","derived-service":"{DERIVED}"}}]"#);
    let import = json!({
        "metadata": {"annotations": {"multicluster.k8s.aws/derived-service": annotation}},
        "spec": {"type": "ClusterSetIP", "ips": ["10.96.0.77"], "ports": [{"name": "http", "port": 80}]},
        "status": {"clusters": [{"cluster": "cls1"}]},
    });
    let import = east.apply(&kinds::IMPORT.object(HELLO, import)).await?;
    let mut labels = json!({
        "multicluster.kubernetes.io/service-name": "nginx-hello",
        "multicluster.kubernetes.io/source-cluster": "cls1",
    });
    let mut service = http_service(&format!("demo/{DERIVED}"));
    service["spec"]["clusterIP"] = "10.96.0.77".into();
    service["metadata"]["labels"] = labels.clone();
    service["metadata"]["ownerReferences"] = owner(&import);
    let service = east.apply(&service).await?;

    labels["kubernetes.io/service-name"] = DERIVED.into();
    labels["endpointslice.kubernetes.io/managed-by"] =
        "aws-cloud-map-mcs-controller-for-k8s".into();
    let mut slice = slice(&format!("demo/{DERIVED}"), "abcde", &["10.3.0.1"]);
    slice["metadata"]["labels"] = labels;
    slice["metadata"]["ownerReferences"] = owner(&service);
    slice["endpoints"][0]["targetRef"] =
        json!({"kind": "Service", "name": DERIVED, "resourceVersion": "1"});
    east.apply(&slice).await.map(drop)
}

async fn a_takeover_recreates_nothing_and_can_be_undone(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    leave_upstreams_objects(&set, &east).await?;
    let state = async || -> Result<_> {
        let export = east.get(kinds::EXPORT, WEB).await?["metadata"].take();
        let mut imported = imported_metadata(&east, HELLO, "resourceVersion").await?;
        // The import itself gains two annotations, and nothing else.
        let mut import = east.get(kinds::IMPORT, HELLO).await?;
        let annotations = import["metadata"]["annotations"].as_object_mut();
        let ours = [SOURCES, "multicluster.kubernetes.io/derived-service"];
        annotations.into_iter().for_each(|all| all.retain(|key, _| !ours.contains(&&**key)));
        let metadata = &import["metadata"];
        let kept = [&metadata["uid"], &metadata["annotations"], &import["spec"], &import["status"]];
        imported[0] = json!(kept).to_string();
        Ok((
            imported,
            set.cloud_map.instances(WEB),
            export["finalizers"].clone(),
            export["ownerReferences"].clone(),
        ))
    };
    let before = state().await?;

    let diff = east.operator.run(&["diff"]).await?;
    assert_eq!((diff.code, diff.stderr.as_str()), (Some(1), ""));
    assert!(
        diff.stdout.contains("+++ planned CloudMapInstance demo/_mcs-exports/"),
        "{}",
        diff.stdout
    );
    for untouched in [&format!("demo/{DERIVED}"), "demo/web/"] {
        assert!(!diff.stdout.contains(untouched), "{}", diff.stdout);
    }

    let operator = east.operator.start(FAST).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_ips(&east, WEB).await?;
    await_field(&east, kinds::IMPORT, WEB, "/spec/sessionAffinity", json!("None")).await?;
    await_polls(&operator).await?;
    assert_eq!(state().await?, before);
    assert_eq!([registrations(&set, "web"), registrations(&set, "_mcs-exports")], [0, 1]);
    let diff = east.operator.run(&["diff"]).await?;
    assert_eq!((diff.code, diff.stdout.as_str()), (Some(0), ""));

    let refused = east.operator.run(&["handback"]).await?;
    assert!(refused.code == Some(1) && refused.stderr.contains("stop it first"), "{refused:?}");
    operator.stop().await?;
    let rehearsal = east.operator.run(&["handback", "--dry-run"]).await?.success()?;
    assert!(rehearsal.contains("-MCS_SERVICE: web"), "{rehearsal}");
    assert_eq!(set.cloud_map.instances(RECORDS).len(), 1);

    east.operator.run(&["handback"]).await?.success()?;
    assert_eq!([RECORDS, CLAIMS].map(|key| set.cloud_map.instances(key).len()), [0, 0]);
    assert!(east.get(kinds::IMPORT, HELLO).await?["metadata"]["annotations"][SOURCES].is_null());
    assert_eq!(east.get(kinds::EXPORT, WEB).await?["status"], json!({}));
    assert_eq!(state().await?, before);
    Ok(())
}

async fn handback_leaves_a_layout_that_upstream_copes_with(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    let mut ids = Vec::new();
    for host in 100..=200 {
        ids.push(from_upstream(&set, WEB, "north", &format!("10.3.0.{host}"), &[])?);
    }
    east.apply(&http_service(&format!("demo/{DERIVED}"))).await?;
    from_upstream(&set, HELLO, "cls1", "10.3.1.1", &[])?;
    let operator = east.operator.start(FAST).await?;
    await_ips(&east, HELLO).await?;
    await_ips(&east, WEB).await?;
    for id in &ids[1..100] {
        set.cloud_map.deregister(WEB, id)?;
    }
    await_imported(&east, WEB, &["10.3.0.100", "10.3.0.200"]).await?;
    assert_eq!(east.derived(kinds::SLICE, WEB).await?.len(), 2);
    operator.stop().await?;

    let handback = east.operator.run(&["handback"]).await?;
    assert!(
        handback.code == Some(0) && handback.stderr.contains("its Service's name is taken"),
        "{handback:?}"
    );
    assert_eq!(east.derived(kinds::SLICE, WEB).await?.len(), 1);
    assert_eq!(east.imported(WEB).await?, ["10.3.0.100", "10.3.0.200"]);
    assert_eq!(
        (east.derived(kinds::SERVICE, HELLO).await?.len(), east.imported(HELLO).await?.len()),
        (0, 0)
    );
    assert!(east.has(kinds::SERVICE, &format!("demo/{DERIVED}")).await?);
    Ok(())
}
