//! Takeover and rollback with the real adapter, and `render`.

use mc_e2e::ingress_controller::gateway_api::{ADAPTER, adapter};

use super::*;

pub(super) fn all() -> Vec<Trial> {
    let with_adapter = crate::tests![&[mc_e2e::Launcher::BINARIES, ADAPTER] =>
        the_adapter_hands_over_and_takes_back_with_no_write_and_no_lost_request,
    ];
    let others = crate::tests![crate::CLUSTERS => render_prints_what_the_operator_makes];
    with_adapter.into_iter().chain(others).collect()
}

/// The uid and generation of each child and of the Gateway, and the routes' metadata.
async fn versions(knative: &Knative) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for (kind, namespace) in [(ROUTE, APP), (GRANT, APP), (GATEWAY, "edge")] {
        for object in knative.list(kind, namespace, "").await? {
            let fields = ["name", "uid", "generation", "labels", "annotations"];
            all.push(fields.iter().map(|field| object["metadata"][field].clone()).collect());
        }
    }
    Ok(all)
}

fn samples() -> Vec<Value> {
    let mut tagged = path(&[("blue", 70), ("green", 30)]);
    tagged["headers"] = json!({"Knative-Serving-Tag": {"exact": "new"}, "A": {"exact": "b"}});
    (tagged["path"], tagged["appendHeaders"]) = ("/api".into(), json!({"Z": "1", "B": "2"}));
    tagged["splits"][0]["appendHeaders"] = json!({"Knative-Serving-Revision": "blue"});
    let hosts = ["tags.app.svc.cluster.local", "tags.app", "tags.app.svc"];
    let paths = [tagged, path(&[("blue", 100), ("green", 0)])];
    let rules = [rule("ExternalIP", &["tags.test"], &paths), rule("ClusterLocal", &hosts, &paths)];
    let mut tags = ingress("tags", &json!({"rules": rules}));
    tags["metadata"]["labels"] = json!({"serving.knative.dev/route": "tags"});
    tags["metadata"]["annotations"]["networking.internal.knative.dev/tag-to-host"] =
        r#"{"new":["tags.test"]}"#.into();
    vec![
        tags,
        with_tls("web", "a-certificate-with-a-long-name-that-needs-a-hash-in-a-name", "Enabled"),
    ]
}

async fn add_certificate(knative: &Knative) -> Result<Value> {
    let name = samples()[1]["spec"]["tls"][0]["secretName"].take();
    knative
        .apply(&certificate(&format!("app/{}", name.as_str().unwrap()), &["web.app.test"])?)
        .await
}

async fn the_adapter_hands_over_and_takes_back_with_no_write_and_no_lost_request(
    bed: &Bed,
) -> Result<()> {
    let (knative, traefik) = without_operator(bed).await?;
    // The adapter knows only the port 443, so Traefik does not serve its listener.
    let mut config = traefik.ports.config("edge", "supported-features: [HTTPRouteRequestTimeout]");
    config["external-gateways"] =
        config["external-gateways"].as_str().unwrap().replace("https-port", "unknown").into();
    knative.configure("config-gateway", config).await?;
    knative.prepare_for_adapter(traefik.ports).await?;
    add_certificate(&knative).await?;
    let theirs = bed.spawn("adapter", &mut adapter(&knative, std::env::var(ADAPTER)?.as_ref()))?;
    for sample in samples() {
        knative.serve(&sample).await?;
    }
    let before = versions(&knative).await?;
    assert_settled(&knative).await?;

    let hand_over_and_back = async {
        let ours = knative.operator.start(&[]).await?;
        ours.await_log("standing by").await?;
        theirs.signal(rustix::process::Signal::TERM)?;
        ours.await_log("at work").await?;
        knative.serve(&public("ours", &[path(BLUE)])).await?;
        let mut after = versions(&knative).await?;
        assert_eq!(after.remove(0)[0], "ours.test");
        assert_eq!(after, before);

        let before = versions(&knative).await?;
        ours.stop().await?;
        let _theirs =
            bed.spawn("adapter", &mut adapter(&knative, std::env::var(ADAPTER)?.as_ref()))?;
        knative.serve(&public("again", &[path(BLUE)])).await?;
        assert_eq!(versions(&knative).await?[1..], before);
        Ok(())
    };
    let ask = async || traefik.public("http://web.app.test/").await;
    assert_eq!(answers_during(hand_over_and_back, ask).await?, ["blue"]);
    Ok(())
}

async fn render_prints_what_the_operator_makes(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    let config = serving.get(kinds::CONFIG_MAP, "knative-serving/config-gateway").await?;
    let mut input =
        vec![config, serving.get(GATEWAY, EXTERNAL).await?, add_certificate(&serving).await?];
    for sample in samples() {
        input.push(serving.serve(&sample).await?);
    }
    let file = bed.write("input.json", json!({"kind": "List", "items": input}).to_string())?;
    let printed = serving.operator.run(&["render", "-o", "json", file.to_str().unwrap()]).await?;
    let printed: Value = serde_json::from_str(&printed.success()?)?;
    let printed = printed["items"].as_array().unwrap();
    assert_eq!(printed.len(), 6);
    for object in printed {
        let (kind, metadata) = (object["kind"].as_str().unwrap(), &object["metadata"]);
        let key = ["namespace", "name"].map(|field| metadata[field].as_str().unwrap()).join("/");
        let mut live = serving.get(mc_e2e::Kind(GATEWAY.0, kind), &key).await?["spec"].take();
        if kind == GATEWAY.1 {
            live = json!({"listeners": [live["listeners"][1]]});
        }
        assert_eq!(object["spec"], live, "{kind} {key}");
    }
    Ok(())
}
