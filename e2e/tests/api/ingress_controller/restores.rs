//! Restores, and the absences that come with them.

use std::collections::BTreeMap;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::programs::Program;
use mc_e2e::{Bed, Kind, Operator, eventually, kinds, run, until_eq};
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        restored_children_are_adopted_in_any_order,
        after_a_snapshot_is_restored_it_goes_on,
        a_missing_config_map_secret_or_crd_deletes_no_routes,
    ]
}

/// What there is of a kind in a namespace, as Velero restores it from a backup of long ago.
struct Backup(Kind<'static>, &'static str, Vec<Value>);

impl Backup {
    /// Takes it, and removes the objects.
    async fn take(knative: &Knative, kind: Kind<'static>, namespace: &'static str) -> Result<Self> {
        let mut objects = knative.list(kind, namespace, "").await?;
        for object in &mut objects {
            let key = format!("{namespace}/{}", object["metadata"]["name"].as_str().unwrap());
            knative.patch(kind, &key, json!({"metadata": {"finalizers": null}})).await?;
            knative.delete(kind, &key).await?;
            let kept = ["labels", "annotations", "finalizers", "managedFields"];
            object["metadata"].as_object_mut().unwrap().retain(|field, _| kept.contains(&&**field));
            for entry in object["metadata"]["managedFields"].as_array_mut().unwrap() {
                entry["time"] = "2020-01-01T00:00:00Z".into();
            }
            object.as_object_mut().unwrap().remove("status");
            *object = kind.object(&key, object.take());
        }
        Ok(Self(kind, namespace, objects))
    }

    /// Passes over what exists already. Returns the uids of the rest, by the keys of [`everything`].
    async fn restore(&self, knative: &Knative) -> Result<BTreeMap<String, Value>> {
        let Self(kind, namespace, objects) = self;
        let mut uids = BTreeMap::new();
        for object in objects {
            let key = format!("{namespace}/{}", object["metadata"]["name"].as_str().unwrap());
            if let Some(mut made) = knative.restore_object(*kind, object).await? {
                uids.insert(format!("{} {key}", kind.1), made["metadata"]["uid"].take());
            }
        }
        Ok(uids)
    }
}

/// Waits for a sweep that began after now. An edit to any Gateway asks for one.
async fn await_sweep(knative: &Knative, operator: &Operator) -> Result<()> {
    let sweeps = async || operator.metric(r#"mc_reconciles_total{queue="sweep"}"#).await;
    let (before, mut edits) = (sweeps().await?, 0);
    until_eq("a sweep", true, async || {
        edits += 1;
        let spec = json!({"selector": {"edit": edits.to_string()}});
        knative.apply(&kinds::GATEWAY.object("default/unrelated", json!({"spec": spec}))).await?;
        Ok(sweeps().await? >= before + 2.0)
    })
    .await
}

async fn restored_children_are_adopted_in_any_order(bed: &Bed) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    let [own, wild] = serve_every_kind(&serving).await?;
    let names_before = Vec::from_iter(children(&serving).await?.into_keys());
    let all = [
        (kinds::SECRET, COPIES),
        (kinds::SECRET, APP),
        (kinds::DESTINATION_RULE, APP),
        (kinds::GATEWAY, APP),
        (kinds::INGRESS, APP),
        (kinds::SERVERLESS_SERVICE, APP),
        (kinds::VIRTUAL_SERVICE, APP),
    ];
    // Children first, origins last, and Velero's own order. In that one the VirtualServices come
    // after their Ingresses, and so are made before they can be restored.
    for (order, may_create) in [
        ([0, 3, 6, 2, 1, 5, 4], false),
        ([6, 4, 3, 2, 5, 0, 1], false),
        ([0, 1, 2, 3, 4, 5, 6], true),
    ] {
        serving.running.stop().await?;
        let mut backups = Vec::new();
        for (kind, namespace) in all {
            backups.push(Backup::take(&serving, kind, namespace).await?);
        }
        serving.running = serving.operator.start(&[]).await?;
        let mut restored = BTreeMap::new();
        for at in order {
            restored.extend(backups[at].restore(&serving).await?);
            // These two can look unused.
            if at == 0 || at == 3 {
                await_sweep(&serving, &serving.running).await?;
            }
            if at == 0 && order[0] == 0 {
                assert_eq!(names(&serving, kinds::SECRET, COPIES).await?.len(), 2);
                assert_eq!(serving.running.metric("mc_held_objects").await?, 2.0);
            }
        }
        name_private_service(&serving).await?;
        for name in ["web", "starred"] {
            serving.await_ready(name).await?;
        }
        eventually("the adoptions", async || serving.operator.run(&["diff"]).await?.success())
            .await?;
        await_sweep(&serving, &serving.running).await?;

        let children = children(&serving).await?;
        assert_eq!(Vec::from_iter(children.keys().cloned()), names_before);
        for (key, child) in children {
            let metadata = &child["metadata"];
            if !(may_create && key.starts_with("VirtualService")) {
                assert_eq!(metadata["uid"], restored[&key], "{key} was made anew");
            }
            let owner = &metadata["ownerReferences"][0];
            if !key.starts_with("Secret") && !key.ends_with(WILDCARD_GATEWAY) {
                let name = format!(
                    "{} app/{}",
                    owner["kind"].as_str().unwrap(),
                    owner["name"].as_str().unwrap()
                );
                assert_eq!(owner["uid"], restored[&name], "the owner of {key}");
            }
        }
        let metrics = serving.running.metrics().await?;
        assert!(!metrics.contains(r#"verb="delete""#), "{metrics}");
        assert_eq!(serving.running.metric("mc_held_objects").await?, 0.0);
        for (secret, url) in [(&own, "https://web.app.test/"), (&wild, "https://starred.app.test/")]
        {
            assert_eq!(serving.gateway.secure(PUBLIC[1], secret, url).await?, "blue");
        }
    }
    serving
        .await_warning(COPIES, &format!("kubectl -n {COPIES} delete secret {WILDCARD_COPY}"))
        .await?;

    // A restored key goes with its last user like any other, also if that goes during a restart.
    serving.knative.cluster.start_controllers().await?;
    serving.running.stop().await?;
    serving.apply(&ingress("starred", &route("starred", BLUE))).await?;
    serving.running = serving.operator.start(&[]).await?;
    serving.await_absence(kinds::GATEWAY, &format!("app/{WILDCARD_GATEWAY}")).await?;
    await_names(&serving, kinds::SECRET, COPIES, &[&copy_name("web", &own)]).await?;
    serving.running.stop().await?;
    serving.delete(kinds::INGRESS, "app/web").await?;
    let _operator = serving.operator.start(&[]).await?;
    await_names(&serving, kinds::SECRET, COPIES, &[]).await
}

async fn after_a_snapshot_is_restored_it_goes_on(bed: &Bed) -> Result<()> {
    let mut knative = Knative::start(bed, &["--set=probing=lax"]).await?;
    let operator = knative.operator.start(&["--leader-elect=false"]).await?;
    serve_every_kind(&knative).await?;
    let (before, snapshot) = (children(&knative).await?, knative.snapshot().await?);
    knative.serve(&ingress("web", &route("web", GREEN))).await?;
    knative.serve(&ingress("lost", &route("lost", GREEN))).await?;
    await_names(&knative, kinds::SECRET, COPIES, &[WILDCARD_COPY]).await?;

    knative.cluster.restore(&snapshot).await?;
    knative.serve(&ingress("new", &route("new", GREEN))).await?;
    await_sweep(&knative, &operator).await?;
    eventually("the end of it", async || knative.operator.run(&["diff"]).await?.success()).await?;
    let mut after = children(&knative).await?;
    after.retain(|key, _| !key.contains("app/new-"));
    assert_eq!(after, before);

    // The Secrets that it tracks are followed again too.
    let renewed = knative.apply(&certificate("app/wild", &["*.app.test"])?).await?;
    let copy = format!("{COPIES}/{WILDCARD_COPY}");
    knative.await_field(kinds::SECRET, &copy, "/data", renewed["data"].clone()).await
}

async fn a_missing_config_map_secret_or_crd_deletes_no_routes(bed: &Bed) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    serving.knative.cluster.start_controllers().await?;
    serving.configure("config-istio", json!({"local-gateways": "[]"})).await?;
    let [_, wild] = serve_every_kind(&serving).await?;

    // As net-istio leaves it, the garbage collector would take a wildcard Gateway with its Secret.
    let gateway = format!("app/{WILDCARD_GATEWAY}");
    let owner = json!({"apiVersion": "v1", "kind": "Secret", "name": "wild", "uid": wild["metadata"]["uid"], "controller": true});
    serving
        .patch(
            kinds::GATEWAY,
            &gateway,
            json!({"metadata": {"labels": null, "ownerReferences": [owner]}}),
        )
        .await?;
    serving.await_field(kinds::GATEWAY, &gateway, "/metadata/ownerReferences", Value::Null).await?;
    let before = serving.get(kinds::GATEWAY, &gateway).await?;
    serving.delete(kinds::SECRET, "app/wild").await?;
    serving.await_unready("starred", "Unknown", "the Secret app/wild does not exist").await?;
    await_sweep(&serving, &serving.running).await?;
    assert_eq!(serving.get(kinds::GATEWAY, &gateway).await?, before);
    assert_eq!(
        serving.gateway.secure(PUBLIC[1], &wild, "https://starred.app.test/").await?,
        "blue"
    );
    serving.apply(&certificate("app/wild", &["*.app.test"])?).await?;
    serving.await_ready("starred").await?;

    // A process that has never seen the ConfigMaps serves only new Ingresses by the defaults.
    let before = children(&serving).await?;
    serving.running.stop().await?;
    for name in ["config-istio", "config-network"] {
        serving.delete(kinds::CONFIG_MAP, &format!("{SYSTEM}/{name}")).await?;
    }
    serving.running = serving.operator.start(&[]).await?;
    serving.serve(&ingress("new", &route("new", GREEN))).await?;
    await_sweep(&serving, &serving.running).await?;
    let mut after = children(&serving).await?;
    after.retain(|key, _| !key.contains("app/new-"));
    assert_eq!(after, before);
    let command = format!("-n {SYSTEM} create configmap config-istio");
    serving.await_unready("web", "Unknown", &format!("kubectl {command}")).await?;
    run(serving.tool(Program::Kubectl)?.args(command.split(' '))).await?.success()?;
    for name in ["web", "starred"] {
        serving.await_ready(name).await?;
    }

    // Knative's kinds are no longer served, though their objects are still stored.
    let before = children(&serving).await?;
    for plural in ["ingresses", "serverlessservices"] {
        let name = format!("{plural}.networking.internal.knative.dev");
        let mut versions = serving.get(kinds::CRD, &name).await?["spec"]["versions"].take();
        versions[0]["served"] = false.into();
        serving.patch(kinds::CRD, &name, json!({"spec": {"versions": versions}})).await?;
    }
    let cached = r#"mc_cache_objects{cache="ingresses"}"#;
    until_eq("the Ingresses to vanish", 0.0, async || serving.running.metric(cached).await).await?;
    await_sweep(&serving, &serving.running).await?;
    for (key, child) in before {
        let (kind, key) = key.split_once(' ').unwrap();
        let kind = Kind(if kind == "Secret" { "v1" } else { kinds::GATEWAY.0 }, kind);
        assert_eq!(serving.get(kind, key).await?["metadata"], child["metadata"], "{key}");
    }
    Ok(())
}
