//! Tests that need files or programs which are not ours; see CONTRIBUTING.md.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::ingress_controller::OPERATOR;
use mc_e2e::upstream::{self, DATA};
use mc_e2e::{Bed, Kind, Launcher, Process, documents, eventually, free_port, kinds, until_eq};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::fixtures::*;
use super::webhooks;

/// net-istio's two programs.
const CONTROLLER: &str = "UPSTREAM_NET_ISTIO";
const WEBHOOK: &str = "UPSTREAM_NET_ISTIO_WEBHOOK";

pub(super) fn all() -> Vec<Trial> {
    let mut all = crate::tests![&[Launcher::BINARIES, DATA] => we_make_and_adopt_the_children_that_upstream_was_seen_to_make];
    all.extend(crate::tests![&[Launcher::BINARIES, DATA, CONTROLLER] => neither_we_nor_upstream_rewrite_what_the_other_made]);
    all.extend(crate::tests![&[Launcher::BINARIES, DATA, WEBHOOK] => the_webhooks_pass_from_upstream_to_us_and_back]);
    all
}

async fn with_upstreams_config(bed: &Bed, helm_args: &[&str]) -> Result<Knative> {
    let knative = Knative::start(bed, helm_args).await?;
    for file in ["config-istio.yaml", "config-network.yaml"] {
        knative.apply(&documents(&upstream::file(OPERATOR, file)?)?[0]).await?;
    }
    for name in ["config-logging", "config-observability"] {
        knative.configure(name, json!({})).await?;
    }
    Ok(knative)
}

async fn we_make_and_adopt_the_children_that_upstream_was_seen_to_make(bed: &Bed) -> Result<()> {
    let knative = with_upstreams_config(bed, &[]).await?;
    let mut text = std::fs::read_to_string(upstream::file(OPERATOR, "observed.json")?)?;
    for (name, host) in serde_json::from_str::<Value>(&text)?["certificates"].as_object().unwrap() {
        let secret =
            knative.apply(&certificate(&format!("app/{name}"), &[host.as_str().unwrap()])?).await?;
        text =
            text.replace(&format!("<uid of {name}>"), secret["metadata"]["uid"].as_str().unwrap());
    }
    let mut observed: Value = serde_json::from_str(&text)?;
    // Ours names its Secret by labels, so that it does not go with it.
    let wildcard =
        observed["children"][format!("Gateway app/{WILDCARD_GATEWAY}")].as_object_mut().unwrap();
    assert_eq!(wildcard.remove("owners"), Some(json!(["Secret wild"])));
    let label = |part| format!("networking.internal.knative.dev/originSecret{part}");
    wildcard.insert("labels".to_owned(), json!({label("Namespace"): APP, label("Name"): "wild"}));
    let lax = knative.operator.start(&["--probing=lax"]).await?;
    for ingress in observed["ingresses"].as_array().unwrap() {
        knative.serve(ingress).await?;
    }
    let before = everything(&knative).await?;
    let brief = |(key, child): (&String, &Value)| {
        let metadata = &child["metadata"];
        let owner = |owner: &Value| {
            Value::from([&owner["kind"], &owner["name"]].map(|it| it.as_str().unwrap()).join(" "))
        };
        let owners = metadata["ownerReferences"]
            .as_array()
            .map(|owners| Value::from_iter(owners.iter().map(owner)));
        let mut brief = json!({"labels": metadata["labels"], "annotations": metadata["annotations"], "owners": owners, "spec": child["spec"]});
        brief.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        (key.clone(), brief)
    };
    assert_eq!(
        Value::from_iter(before.iter().filter(|(key, _)| !key.starts_with("Ingress")).map(brief)),
        observed["children"]
    );

    // No pod could pass a probe here, and none is asked for what is Ready already.
    lax.stop().await?;
    let strict = knative.operator.start(&[]).await?;
    await_pass(&strict, 6).await?;
    assert_eq!(everything(&knative).await?, before);
    Ok(())
}

fn start_peer(
    bed: &Bed,
    knative: &Knative,
    variable: &str,
    more: &[(&str, String)],
) -> Result<Process> {
    let mut command = bed.command(&PathBuf::from(std::env::var(variable)?));
    command
        .args(["--kube-api-qps=1000", "--kube-api-burst=1000", "--kubeconfig"])
        .arg(knative.kubeconfig());
    command.envs([
        ("SYSTEM_NAMESPACE", SYSTEM),
        ("CLUSTER_DOMAIN", "cluster.local"),
        ("KUBERNETES_MIN_VERSION", "v1.0.0"),
    ]);
    bed.spawn("net-istio", command.envs(more.iter().cloned()))
}

/// An Ingress of any shape on which upstream has no fault.
fn any_ingress(random: &mut fastrand::Rng, number: u32) -> Value {
    let name = match random.u8(..4) {
        0 => format!("n{number}.mapped.test"),
        1 => format!("n{number}-{}", "long".repeat(14)),
        _ => format!("n{number}"),
    };
    let any_path = |random: &mut fastrand::Rng| {
        let shares: [&[_]; 4] =
            [BLUE, &[("blue", 0)], &[("blue", 1), ("green", 99)], &[("blue", 0), ("green", 100)]];
        let mut path = path(shares[random.usize(..4)]);
        for (field, value) in [
            ("path", json!("/a/b")),
            ("rewriteHost", json!("other.app.svc.cluster.local")),
            ("headers", json!({"Tag": {"exact": "x"}, "a": {"exact": "y"}})),
            ("appendHeaders", json!({"b": "<é\u{2028}\"\\\t&>", "A": ""})),
        ] {
            if random.u8(..3) == 0 {
                path[field] = value;
            }
        }
        if random.bool() {
            path["splits"][0]["appendHeaders"] = json!({"Knative-Serving-Revision": "blue"});
        }
        path
    };
    let (public, local) =
        (format!("h{number}.app.test"), format!("h{number}.app.svc.cluster.local"));
    let (second, tagged) = (format!("b.{public}"), format!("tag-{local}"));
    let short = [format!("h{number}.app"), format!("h{number}.app.svc")];
    let of_public: &[&str] = if random.bool() { &[&public] } else { &[&public, &second] };
    let of_local: &[&str] = if random.bool() { &[&local] } else { &[&short[0], &short[1], &local] };
    let of_tag: &[&str] = &[&tagged];
    let mut rules = vec![
        ("ClusterLocal", of_local),
        (["ExternalIP", ""][random.usize(..2)], of_public),
        ("ClusterLocal", of_tag),
    ];
    random.shuffle(&mut rules);
    rules.truncate(random.usize(1..=3));
    let mut spec = json!({"httpOption": (["Enabled", "Redirected"][random.usize(..2)])});
    let mut entries = Vec::new();
    for (visibility, hosts) in &rules {
        if random.bool() {
            let secrets = if *visibility == "ClusterLocal" {
                &["plain"][..]
            } else {
                &["plain", "wild", LONG_SECRET]
            };
            entries.push(tls(secrets[random.usize(..secrets.len())], hosts));
        }
    }
    let any_rule = |(visibility, hosts): (_, &[_])| {
        rule(visibility, hosts, &Vec::from_iter((0..random.u8(1..3)).map(|_| any_path(random))))
    };
    (spec["rules"], spec["tls"]) = (rules.into_iter().map(any_rule).collect(), entries.into());
    let mut ingress = ingress(&name, &spec);
    ingress["metadata"]["labels"] = json!({"serving.knative.dev/route": "route", "other": "1"});
    ingress["metadata"]["annotations"]["note"] = number.to_string().into();
    ingress
}

const LONG_SECRET: &str =
    "a-secret-whose-name-is-too-long-to-stand-whole-in-the-value-of-any-label";

async fn neither_we_nor_upstream_rewrite_what_the_other_made(bed: &Bed) -> Result<()> {
    const EACH: u32 = 100;
    let knative = with_upstreams_config(bed, &["--set=probing=lax"]).await?;
    let network =
        json!({"cluster-local-domain-tls": "enabled", "enable-mesh-pod-addressability": "true"});
    knative.configure("config-network", network).await?;
    knative
        .configure("config-leader-election", json!({"buckets": "2", "retry-period": "1s"}))
        .await?;
    // With no pods, upstream dials nothing.
    knative
        .apply(&Kind("v1", "Endpoints").object("istio-system/istio-ingressgateway", json!({})))
        .await?;
    for (name, host) in
        [("plain", "plain.test"), ("wild", "*.app.test"), (LONG_SECRET, "long.test")]
    {
        knative.apply(&certificate(&format!("app/{name}"), &[host])?).await?;
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut add = async |first: u32| {
        let ingresses =
            Vec::from_iter((first..first + EACH).map(|number| any_ingress(&mut random, number)));
        for ingress in &ingresses {
            knative.apply(ingress).await?;
        }
        for ingress in &ingresses {
            knative.await_ready(ingress["metadata"]["name"].as_str().unwrap()).await?;
        }
        let name = format!("revision-{first}");
        knative.apply(&serverless_service(&name)).await?;
        knative
            .patch_status(
                kinds::SERVERLESS_SERVICE,
                &format!("app/{name}"),
                json!({"privateServiceName": name}),
            )
            .await?;
        for kind in [kinds::VIRTUAL_SERVICE, kinds::DESTINATION_RULE] {
            eventually(kind.1, async || knative.get(kind, &format!("app/{name}")).await).await?;
        }
        everything(&knative).await
    };
    let assert_kept = async |before: BTreeMap<String, Value>| {
        let now = everything(&knative).await?;
        before.iter().for_each(|(key, object)| assert_eq!(now.get(key), Some(object), "{key}"));
        anyhow::Ok(())
    };

    let peer = start_peer(bed, &knative, CONTROLLER, &[])?;
    let mut theirs = add(0).await?;
    // Only the wildcard Gateway changes: it loses its owner.
    theirs.remove(&format!("Gateway app/{WILDCARD_GATEWAY}")).unwrap();
    let diff = knative.operator.run(&["diff"]).await?.stdout;
    let changed = Vec::from_iter(diff.lines().filter(|line| line.starts_with("+++")));
    assert!(matches!(changed[..], [only] if only.contains(WILDCARD_GATEWAY)), "{diff}");
    let operator = knative.operator.start(&[]).await?;
    operator.await_log("lease").await?;
    assert_eq!(operator.metric("mc_leader").await?, 0.0);
    peer.signal(Signal::TERM)?;
    peer.exit_code().await?;
    await_pass(&operator, EACH).await?;
    // Its Ingresses may each try that patch, and all but one meet a conflict.
    assert_eq!(operator.writes(r#"kind="Gateway",result="ok""#).await?, 1.0);
    assert_eq!(operator.writes("").await?, operator.writes(r#"kind="Gateway""#).await?);
    assert_kept(theirs).await?;

    let ours = add(EACH).await?;
    let peer = start_peer(bed, &knative, CONTROLLER, &[])?;
    operator.stop().await?;
    add(2 * EACH).await?;
    let passed = |number: u32| !peer.logged(&format!("app/n{number}")).is_empty();
    until_eq("upstream's pass", true, async || Ok((EACH..2 * EACH).all(passed))).await?;
    assert_kept(ours).await
}

async fn the_webhooks_pass_from_upstream_to_us_and_back(bed: &Bed) -> Result<()> {
    let knative = with_upstreams_config(bed, &["--set=webhook.create=true"]).await?;
    knative.apply(&kinds::SECRET.object(webhooks::SECRET, json!({}))).await?;
    let their_port = free_port()?;
    let variables = [
        ("WEBHOOK_PORT", their_port.to_string()),
        ("WEBHOOK_NAME", "net-istio-webhook".to_owned()),
    ];
    webhooks::route_webhooks(&knative, their_port).await?;
    let peer = start_peer(bed, &knative, WEBHOOK, &variables)?;
    eventually("upstream's webhook", async || webhooks::call(&knative).await).await?;
    assert_settled(&knative).await?;

    let (operator, our_port) = webhooks::start_serving(&knative).await?;
    webhooks::route_webhooks(&knative, our_port).await?;
    let reviews = async || {
        webhooks::call(&knative).await.unwrap();
        Ok(operator.metric("mc_webhook_reviews_total").await? > 0.0)
    };
    until_eq("a call to reach us", true, reviews).await?;
    assert_eq!(operator.writes("").await?, 0.0);

    // We make a certificate of our own, and upstream has to get on with that.
    drop(peer);
    knative.delete(kinds::SECRET, webhooks::SECRET).await?;
    eventually("a new Secret", async || knative.get(kinds::SECRET, webhooks::SECRET).await).await?;
    let _peer = start_peer(bed, &knative, WEBHOOK, &variables)?;
    webhooks::route_webhooks(&knative, their_port).await?;
    operator.stop().await?;
    eventually("upstream's webhook", async || webhooks::call(&knative).await).await
}
