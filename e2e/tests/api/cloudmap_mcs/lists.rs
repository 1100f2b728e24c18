//! How often Cloud Map's namespaces and services are listed, and what need not wait for that.

use anyhow::{Result, bail};
use libtest_mimic::Trial;
use mc_e2e::emulator::{Effect, Fault};
use mc_e2e::{Bed, Operator, kinds, until_eq};
use serde_json::json;

use super::fixtures::*;

const LISTS: &str = r#"cloudmap_mcs_calls_total{operation="List"#;

/// At these rates a list at rest comes once in hours.
const SELDOM: &str = "--rate-limit=ListNamespaces=0.001/1000,ListServices=0.001/1000";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        one_list_finds_upstreams_new_exports_in_any_number_of_namespaces,
        the_lists_rest_until_a_record_names_a_new_service,
        a_restart_in_a_large_account_exports_a_change_before_any_list_ends,
        upstreams_first_export_ends_the_rest,
        a_withdrawal_after_a_restart_waits_for_no_other_namespaces_list,
    ]
}

/// Waits until many polls pass without a list, and returns the number of lists so far.
async fn await_rest(operator: &Operator) -> Result<f64> {
    let mut before = 0.0;
    for _ in 0..10 {
        operator.await_more(r#"mc_reconciles_total{queue="cloudmap-read"}"#, 120.0).await?;
        if std::mem::replace(&mut before, operator.metric(LISTS).await?) == before {
            return Ok(before);
        }
    }
    bail!("the lists do not rest")
}

async fn one_list_finds_upstreams_new_exports_in_any_number_of_namespaces(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let namespaces = Vec::from_iter((0..16).map(|n| format!("team-{n}")));
    for name in &namespaces {
        east.apply(&kinds::NAMESPACE.object(name, json!({}))).await?;
        from_upstream(&set, &format!("{name}/web"), "north", "10.3.0.1", &[])?;
    }
    let operator = east.operator.start(BY_RECORDS).await?;
    for name in &namespaces {
        await_imported(&east, &format!("{name}/web"), &["10.3.0.1"]).await?;
    }
    let rounds = r#"cloudmap_mcs_calls_total{operation="ListNamespaces",result="ok"}"#;
    operator.await_more(rounds, 2.0).await?;

    let lists = || ["ListServices", "ListNamespaces"].map(|list| set.cloud_map.calls(list));
    let before = lists();
    // Discovery has two ways to say that it does not know a service.
    let unknown = Fault::on("DiscoverInstancesRevision", Effect::UnknownService);
    set.cloud_map.set_faults([unknown.for_service("other-0")]);
    for n in 0..12 {
        from_upstream(&set, &format!("elsewhere/other-{n}"), "north", "10.3.0.9", &[])?;
    }
    from_upstream(&set, "team-7/new", "north", "10.3.0.2", &[])?;
    await_imported(&east, "team-7/new", &["10.3.0.2"]).await?;
    from_upstream(&set, "team-9/web", "south", "10.4.0.1", &[])?;
    await_imported(&east, "team-9/web", &["10.3.0.1", "10.4.0.1"]).await?;
    let [services, rounds] = [0, 1].map(|list| lists()[list] - before[list]);
    assert!(services <= rounds + 3, "{services} lists of services in {rounds} rounds");
    Ok(())
}

async fn the_lists_rest_until_a_record_names_a_new_service(bed: &Bed) -> Result<()> {
    let (_set, east, west) = pair(bed).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let _exporter = east.operator.start(BY_RECORDS).await?;
    let importer = west.operator.start(&[BY_RECORDS, &[SELDOM]].concat()).await?;
    await_imported(&west, WEB, &["10.1.0.1"]).await?;
    let before = await_rest(&importer).await?;

    serve(&east, "demo/api", &["10.1.0.2"]).await?;
    await_imported(&west, "demo/api", &["10.1.0.2"]).await?;
    until_eq("another list", true, async || Ok(importer.metric(LISTS).await? > before)).await
}

async fn a_restart_in_a_large_account_exports_a_change_before_any_list_ends(
    bed: &Bed,
) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let operator = east.operator.start(BY_RECORDS).await?;
    for key in [WEB, "demo/idle"] {
        serve(&east, key, &["10.1.0.1"]).await?;
        await_imported(&east, key, &["10.1.0.1"]).await?;
    }
    operator.stop().await?;
    for number in 0..450 {
        set.cloud_map.ensure_service(&format!("elsewhere/other-{number}"))?;
    }
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    let creates = || {
        let writes = set.cloud_map.writes_by_service();
        ["web", "idle"].map(|name| writes[&("CreateService".to_owned(), name.to_owned())])
    };
    let [web, idle] = creates();

    // A list has five pages.
    let rate = "--rate-limit=ListServices=0.001/4";
    let _operator = east.operator.start(&[BY_RECORDS, &[rate]].concat()).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await?;
    assert_eq!(creates(), [web + 1, idle], "only a service that has changed needs its id");
    Ok(())
}

async fn upstreams_first_export_ends_the_rest(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(&[FAST, &[SELDOM]].concat()).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    await_rest(&operator).await?;

    // A resync finds the first, and only a list can find the second.
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    await_imported(&east, WEB, &["10.1.0.1", "10.3.0.1"]).await?;
    from_upstream(&set, "demo/api", "north", "10.3.0.2", &[])?;
    await_imported(&east, "demo/api", &["10.3.0.2"]).await
}

async fn a_withdrawal_after_a_restart_waits_for_no_other_namespaces_list(bed: &Bed) -> Result<()> {
    const OTHERS: u64 = 12;
    const PAGES: u64 = 10;
    let (set, east) = east_alone(bed).await?;
    let operator = east.operator.start(BY_RECORDS).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    operator.stop().await?;
    for number in 0..OTHERS {
        east.apply(&kinds::NAMESPACE.object(&format!("a{number}"), json!({}))).await?;
    }
    for number in 0..PAGES * 100 - 50 {
        set.cloud_map.ensure_service(&format!("a{}/other-{number}", number % OTHERS))?;
    }
    east.delete(kinds::EXPORT, WEB).await?;

    let before = set.cloud_map.calls("ListServices");
    let _operator = east.operator.start(BY_RECORDS).await?;
    await_instances(&set, WEB, &[]).await?;
    let pages = set.cloud_map.calls("ListServices") - before;
    assert!(pages < 3 * PAGES, "it waited for {pages} pages");
    Ok(())
}
