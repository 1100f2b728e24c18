//! Taking net-istio's place, and giving it back.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use libtest_mimic::Trial;
use mc_e2e::ingress_controller::LEASE;
use mc_e2e::{Bed, kinds, until_eq};
use serde_json::json;
use tokio::time::Instant;

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS => we_lead_only_with_every_lease_of_every_bucket_and_give_all_back]
}

async fn we_lead_only_with_every_lease_of_every_bucket_and_give_all_back(bed: &Bed) -> Result<()> {
    let knative = Knative::start(bed, &[]).await?;
    knative.configure("config-istio", mesh_only()).await?;
    knative.configure("config-leader-election", json!({"buckets": "2"})).await?;
    let holders = async || {
        let leases = knative.list(kinds::LEASE, SYSTEM, "").await?;
        let holder = |lease: &serde_json::Value| {
            lease["spec"]["holderIdentity"].as_str().unwrap_or_default().to_owned()
        };
        let mut counts = BTreeMap::<_, usize>::new();
        leases.iter().for_each(|lease| *counts.entry(holder(lease)).or_default() += 1);
        anyhow::Ok(counts)
    };
    // One of upstream's replicas has the last of the four, for longer than we would take one.
    let last = LEASE.replace(".ingress.", ".serverlessservice.").replace("00-of-01", "01-of-02");
    let spec = json!({"holderIdentity": "upstream", "leaseDurationSeconds": 8, "renewTime": format!("{:.6}", Timestamp::now())});
    let renewed = Instant::now();
    knative.apply(&kinds::LEASE.object(&format!("{SYSTEM}/{last}"), json!({"spec": spec}))).await?;
    let operator = knative.operator.start(&["--leader-elect-lease-duration=3s"]).await?;
    knative.serve(&ingress("web", &route("web", BLUE))).await?;
    assert!(renewed.elapsed().as_secs() >= 8, "it wrote while upstream held a lease");
    // The fifth is the one by which installs find one another.
    assert_eq!(Vec::from_iter(holders().await?.into_values()), [5]);

    // Upstream would come back with the new number.
    knative.configure("config-leader-election", json!({"buckets": "1"})).await?;
    until_eq("the other lease of one bucket", [6], async || {
        Ok(Vec::from_iter(holders().await?.into_values()))
    })
    .await?;
    assert!(knative.has(kinds::LEASE, &format!("{SYSTEM}/{LEASE}")).await?);
    operator.stop().await?;
    assert_eq!(holders().await?, [(String::new(), 6)].into());
    Ok(())
}
