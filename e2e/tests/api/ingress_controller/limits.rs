//! Large Ingresses, and the chart's memory.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::{Bed, Operator, kinds};
use serde_json::{Value, json};

use super::fixtures::*;

/// The chart's limit, in MiB.
const MEMORY: f64 = 128.0;

/// More than the operator has workers.
const MANY: usize = 18;

/// So many of the largest would not fit side by side. Each costs the API server seconds.
const FEW: usize = 4;

const REFUSAL: &str = "spec.rules: would need more than 512 KiB";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        an_ingress_past_a_limit_is_refused_and_keeps_its_routes,
        ingresses_just_under_the_limit_fit_with_all_workers_busy,
    ]
}

fn wide(name: &str, hosts: usize, paths: usize) -> Value {
    let hosts = Vec::from_iter((0..hosts).map(|at| format!("h{at:03}.{name}.test")));
    let hosts = Vec::from_iter(hosts.iter().map(String::as_str));
    let path = |at| json!({"path": format!("/p{at}"), "splits": path(BLUE)["splits"]});
    ingress(
        name,
        &json!({"rules": [rule("ExternalIP", &hosts, &Vec::from_iter((0..paths).map(path)))]}),
    )
}

/// The Route `web`, with one more rule.
fn widened(hosts: usize, paths: usize) -> Value {
    let mut spec = route("web", GREEN);
    spec["rules"]
        .as_array_mut()
        .unwrap()
        .push(wide("web", hosts, paths)["spec"]["rules"][0].take());
    ingress("web", &spec)
}

/// Header matches take the most memory for their size.
fn dense(name: &str, hosts: usize, value: &str) -> Value {
    let mut dense = wide(name, hosts, 1);
    let headers = ('a'..='z').flat_map(|a| ('a'..='z').map(move |b| format!("{a}{b}")));
    dense["spec"]["rules"][0]["http"]["paths"][0]["headers"] =
        headers.take(400).map(|name| (name, json!({"exact": value}))).collect();
    dense
}

/// An API server takes minutes to check routes of this size against Istio's own schema.
async fn drop_istios_schema(knative: &Knative) -> Result<()> {
    let name = "virtualservices.networking.istio.io";
    let mut versions = knative.get(kinds::CRD, name).await?["spec"]["versions"].take();
    for version in versions.as_array_mut().unwrap() {
        version["schema"] =
            schemaless(kinds::VIRTUAL_SERVICE)["spec"]["versions"][0]["schema"].take();
    }
    knative.patch(kinds::CRD, name, json!({"spec": {"versions": versions}})).await.map(drop)
}

#[track_caller]
fn assert_fits(operator: &Operator) {
    let peak = operator.peak_memory().unwrap();
    assert!(peak < MEMORY, "it took {peak} MiB");
}

async fn an_ingress_past_a_limit_is_refused_and_keeps_its_routes(bed: &Bed) -> Result<()> {
    let mut serving = Serving::start(bed).await?;
    drop_istios_schema(&serving).await?;
    serving.serve(&ingress("web", &route("web", BLUE))).await?;
    let before = children(&serving).await?;

    let mut long = ingress("web", &route("web", GREEN));
    long["spec"]["rules"][0]["http"]["paths"][0]["appendHeaders"] =
        json!({"a": "b".repeat(300 << 10)});
    let mut annotated = ingress("web", &route("web", GREEN));
    (0..1000).for_each(|at| annotated["metadata"]["annotations"][format!("a{at}")] = "".into());
    for (large, words) in [
        (widened(500, 30), REFUSAL),
        (widened(1001, 1), "spec.rules: has more than 1000 hosts"),
        (long, "spec: is larger than 256 KiB"),
        (annotated, "metadata: has more than 1000 labels and annotations"),
    ] {
        serving.apply(&large).await?;
        let refused = serving.await_unready("web", "Unknown", words).await;
        assert_fits(&serving.running);
        refused?;
        let file = bed.write("large.json", large.to_string())?;
        let rendered = serving.operator.run(&["render", file.to_str().unwrap()]).await?;
        assert!(rendered.code == Some(1) && rendered.stderr.contains(words), "{rendered:?}");
    }

    // Somebody's own VirtualService may be as large as etcd allows.
    let matches = vec![json!({"uri": {"exact": "/"}}); 1000];
    let http = vec![json!({"match": matches, "route": [{"destination": {"host": "a"}}]}); 55];
    serving
        .apply(
            &kinds::VIRTUAL_SERVICE
                .object("default/theirs", json!({"spec": {"hosts": ["a"], "http": http}})),
        )
        .await?;
    serving.apply(&widened(500, 30)).await?;
    serving.restart().await?;
    serving.await_unready("web", "Unknown", REFUSAL).await?;
    await_pass(&serving.running, 1).await?;
    assert_fits(&serving.running);
    assert_eq!(children(&serving).await?, before);
    assert_eq!(serving.gateway.public("http://web.app.test/").await?, "blue");
    Ok(())
}

async fn ingresses_just_under_the_limit_fit_with_all_workers_busy(bed: &Bed) -> Result<()> {
    // The largest that are served, and the largest that are served side by side.
    const LARGEST: usize = 33;
    let knative = Knative::start(bed, &["--set=probing=lax"]).await?;
    drop_istios_schema(&knative).await?;
    let all = |value| {
        let large = (0..FEW).map(move |at| dense(&format!("n{at:02}-large"), LARGEST, value));
        large.chain((0..MANY).map(move |at| dense(&format!("n{at:02}-small"), 1, value)))
    };
    knative.apply(&dense("n99-large", LARGEST + 1, "a")).await?;
    // First their routes are created, and then patched.
    for value in ["a", "b"] {
        for ingress in all(value) {
            knative.apply(&ingress).await?;
        }
        // An unoptimised build on a busy machine could miss a renewal.
        let operator = knative.operator.start(&["--leader-elect=false"]).await?;
        for ingress in all(value) {
            let name = ingress["metadata"]["name"].as_str().unwrap();
            mc_e2e::after_heavy_work(name, async || knative.await_ready(name).await).await?;
        }
        assert_fits(&operator);
        knative.await_unready("n99-large", "Unknown", REFUSAL).await?;
        operator.stop().await?;
    }
    Ok(())
}
