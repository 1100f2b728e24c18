//! The two generations of the CRDs.

use anyhow::Result;
use mc_e2e::cloudmap_mcs::{ClusterSet, Member};
use mc_e2e::emulator::Settings;
use mc_e2e::{Bed, Cluster, ClusterOptions, crds_of, eventually, kinds};
use serde_json::{Value, json};

/// The chart's, which are those of today's MCS API.
pub(super) fn todays() -> Result<Vec<Value>> {
    crds_of("cloudmap-mcs")
}

/// Today's, cut back to what upstream installs.
pub(super) fn of_2022() -> Result<Vec<Value>> {
    let mut crds = todays()?;
    for crd in &mut crds {
        let mut version = crd["spec"]["versions"][0].take();
        version["storage"] = true.into();
        let lacking: &[&str] = match crd["spec"]["names"]["kind"].as_str() {
            Some("ServiceExport") => &["/spec"],
            Some("ServiceImport") => &[
                "/spec/properties/ips/maxItems",
                "/spec/properties/ipFamilies",
                "/spec/properties/internalTrafficPolicy",
                "/spec/properties/trafficDistribution",
                "/status/properties/conditions",
                "/status/properties/endpointSliceObjects",
            ],
            _ => &[],
        };
        let fields = lacking.iter().map(|path| format!("/schema/openAPIV3Schema/properties{path}"));
        for pointer in fields.chain(["/subresources".to_owned()]) {
            let (parent, name) = pointer.rsplit_once('/').unwrap_or_default();
            version.pointer_mut(parent).and_then(Value::as_object_mut).map(|map| map.remove(name));
        }
        crd["spec"]["versions"] = json!([version]);
    }
    Ok(crds)
}

pub(super) async fn apply(cluster: &Cluster, crds: &[Value]) -> Result<()> {
    for crd in crds {
        cluster.apply(crd).await?;
    }
    for kind in [kinds::EXPORT, kinds::IMPORT] {
        eventually("the CRDs", async || cluster.list(kind, "default", "").await).await?;
    }
    Ok(())
}

/// Adds a cluster that had `crds` before the chart came.
pub(super) async fn add_with(
    bed: &Bed,
    set: &ClusterSet,
    name: &str,
    crds: &[Value],
    helm_args: &[&str],
) -> Result<Member> {
    let cluster = Cluster::start(bed, name, ClusterOptions::default()).await?;
    apply(&cluster, crds).await?;
    set.install(cluster, helm_args).await
}

/// As [`east_alone`](super::fixtures::east_alone), where imports get upstream's layout.
pub(super) async fn east_on_old_crds(bed: &Bed) -> Result<(ClusterSet, Member)> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let east = add_with(bed, &set, "east", &of_2022()?, &[]).await?;
    Ok((set, east))
}
