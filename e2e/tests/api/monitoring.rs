//! The alerts and the dashboard that every chart can install, on cloudmap-mcs's.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use mc_e2e::{Bed, run};
use serde_json::{Value, json};

use crate::cloudmap_mcs::chart::template;
use crate::cloudmap_mcs::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    let mut all = crate::tests![crate::CLUSTERS => every_metric_and_label_that_they_name_is_served];
    all.extend(crate::tests![&[mc_e2e::Launcher::BINARIES, "promtool"] =>
        promtool_takes_every_query_and_each_alert_fires_only_for_its_fault,
    ]);
    all
}

/// The PrometheusRule's spec, and the queries of the alerts and the dashboard.
async fn rendered(bed: &Bed) -> Result<(Value, Vec<String>)> {
    let values = json!({"alerts": {"enabled": true}, "dashboard": {"enabled": true}});
    let objects: Vec<Value> =
        serde_saphyr::from_multiple(&template(bed, values).await?.success()?)?;
    let of_kind =
        |kind: &str| objects.iter().find(|object| object["kind"] == kind).context(kind.to_owned());
    let rules = of_kind("PrometheusRule")?["spec"].clone();
    let dashboard: Value = serde_json::from_str(&text(
        &of_kind("ConfigMap")?["data"]["default-mcs-cloudmap-mcs.json"],
    ))?;
    let alerts = rules["groups"][0]["rules"].as_array().context("no alerts")?.iter();
    let panels = dashboard["panels"].as_array().context("no panels")?.iter();
    let queries = alerts.chain(panels.map(|panel| &panel["targets"][0]));
    let queries = queries.map(|query| text(&query["expr"])).collect();
    Ok((rules, queries))
}

async fn every_metric_and_label_that_they_name_is_served(bed: &Bed) -> Result<()> {
    let (_set, east) = east_alone(bed).await?;
    let operator = east.operator.start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_ips(&east, WEB).await?;
    let served = operator.metrics().await?;

    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    for query in rendered(bed).await?.1 {
        let mut selections: Vec<_> = query.split('{').collect();
        selections.pop();
        let metrics: Vec<_> =
            selections.iter().filter_map(|before| before.rsplit(|c| !is_word(c)).next()).collect();
        assert!(!metrics.is_empty(), "{query}");

        let grouped = query.split("by (").skip(1).filter_map(|rest| rest.split(')').next());
        let matched = query.split("=\"").filter_map(|before| before.rsplit([',', '{']).next());
        let matched = matched.filter(|label| label.chars().all(is_word));
        let mut labels: BTreeSet<_> =
            grouped.flat_map(|list| list.split(", ")).chain(matched).collect();
        // Prometheus adds these.
        labels.retain(|label| !["namespace", "job", "pod"].contains(label));
        for metric in metrics {
            let sample = served.lines().find(|line| line.split(['{', ' ']).next() == Some(metric));
            let sample = sample.with_context(|| format!("{metric} is not served, for {query}"))?;
            // `mc_leader` only filters.
            assert!(
                labels.iter().all(|label| sample.contains(&format!("{label}=\"")))
                    || (metric == "mc_leader" && query.contains("ignoring (queue)")),
                "{sample} for {query}"
            );
        }
    }
    Ok(())
}

async fn promtool_takes_every_query_and_each_alert_fires_only_for_its_fault(
    bed: &Bed,
) -> Result<()> {
    let promtool = async |args: [&str; 2], name: &str, contents: &Value| {
        let file = bed.write(name, contents.to_string())?;
        run(bed.command(Path::new("promtool")).args(args).arg(file)).await?.success()
    };
    let (rules, queries) = rendered(bed).await?;
    promtool(["check", "rules"], "rules.json", &rules).await?;
    let recorded =
        queries.iter().zip(0..).map(|(query, n)| json!({"record": format!("q{n}"), "expr": query}));
    let recorded = json!({"groups": [{"name": "queries", "rules": Vec::from_iter(recorded)}]});
    promtool(["check", "rules"], "queries.json", &recorded).await?;

    // Each series by the minute: while all is well, and with the fault that an alert is for.
    let series = [
        ("mc_leader{", "1+0x30", "0+0x30", "McOperatorNoLeader"),
        ("mc_reconcile_errors_total{queue=\"q\",", "0 1+0x29", "0+1x30", "McOperatorErrors"),
        ("mc_queue_wait_seconds_sum{queue=\"q\",", "0+0x30", "0+60x30", "McOperatorSlowQueue"),
        ("mc_queue_wait_seconds_count{queue=\"q\",", "0+1x30", "0+0x30", "McOperatorStuckQueue"),
        ("mc_queue_depth{queue=\"q\",", "1+0x30", "", ""),
        ("mc_queue_depth{pod=\"standby\",queue=\"idle\",", "1+0x30", "", ""),
        ("mc_cache_synced{cache=\"c\",", "0 1+0x29", "1 0+0x29", "McOperatorStaleCache"),
        ("mc_held_objects{kind=\"k\",", "1 0+0x29", "0 1+0x29", "McOperatorHeldObjects"),
        ("mc_unready_exports{", "1 0+0x29", "0 1+0x29", "McUnreadyExports"),
        ("mc_empty_imports{", "1 0+0x29", "0 1+0x29", "McEmptyImports"),
        ("mc_silent_peers{", "1 0+0x29", "0 1+0x29", "McSilentPeers"),
    ];
    let case = |firing: &str| {
        let input = series.map(|(start, well, faulty, alert)| {
            let name = format!("{start}namespace=\"default\",job=\"mcs-cloudmap-mcs\"}}");
            json!({"series": name, "values": if alert == firing { faulty } else { well }})
        });
        let expected = json!({"labels": format!("{{alertname=\"{firing}\",namespace=\"default\",job=\"mcs-cloudmap-mcs\"}}"), "value": 1});
        let expected = Vec::from_iter((firing != "none").then_some(expected));
        let check = json!({"expr": "count by (alertname, namespace, job) (ALERTS{alertstate=\"firing\"})", "eval_time": "25m", "exp_samples": expected});
        json!({"interval": "1m", "input_series": input, "promql_expr_test": [check]})
    };
    let alerts = rules["groups"][0]["rules"].as_array().into_iter().flatten();
    let cases: Vec<_> =
        alerts.map(|rule| case(&text(&rule["alert"]))).chain([case("none")]).collect();
    promtool(
        ["test", "rules"],
        "cases.json",
        &json!({"rule_files": ["rules.json"], "tests": cases}),
    )
    .await
    .map(drop)
}
