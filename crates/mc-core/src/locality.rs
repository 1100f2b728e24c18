//! Local first: which of an import's endpoints this cluster's clients are sent to.
//!
//! Endpoints that are not preferred stay in their slices, marked as not ready. So a failover needs
//! no call to a registry, even in a process that has just started.

use std::collections::{BTreeMap, BTreeSet};

use crate::Warning;
use crate::model::{Backend, InvalidValue, IpFamily, Port, State};

/// On a ServiceExport: the [`ClusterAffinity`] of the clients in that cluster.
pub const CLUSTER_AFFINITY: &str = "mc-operators/cluster-affinity";

/// Which clusters' endpoints an exporting cluster's own clients use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ClusterAffinity {
    /// As the Service's `trafficDistribution` implies.
    #[default]
    Unset,
    /// All clusters' alike.
    None,
    /// Only its own, while one of them is ready.
    Local,
    /// The annotation has some other value, and counts as unset.
    Invalid(Box<InvalidValue>),
}

impl ClusterAffinity {
    /// The affinity of a ServiceExport with these `annotations`.
    pub fn of(annotations: &BTreeMap<String, String>) -> Self {
        let Some(text) = annotations.get(CLUSTER_AFFINITY) else { return Self::Unset };
        match &*text.trim().to_ascii_lowercase() {
            "" => Self::Unset,
            "none" => Self::None,
            "local" => Self::Local,
            _ => Self::Invalid(InvalidValue::new(text, "local or none").into()),
        }
    }

    /// Why the annotation has no effect on this Service, if it has none.
    pub fn warning(&self, is_headless: bool) -> Option<Warning> {
        let why = match self {
            Self::Invalid(error) => format!("{error}; correct it"),
            Self::Local if is_headless => {
                "a headless Service has names for all pods; remove it".to_owned()
            }
            _ => return None,
        };
        Some(Warning::new(
            "InvalidClusterAffinity",
            format!("{CLUSTER_AFFINITY} is ignored, since {why}"),
        ))
    }
}

/// Marks each cluster's endpoints behind one clusterset IP, and puts the clusters in the order in which
/// to write them, so that some endpoint is ready at every moment. `distribution` is the import's
/// `trafficDistribution`.
pub fn arrange<Cluster>(
    affinity: &ClusterAffinity,
    distribution: Option<&str>,
    clusters: &mut [(Cluster, Vec<(Backend, Port)>)],
    is_own: impl Fn(&Cluster) -> bool,
) {
    let own = clusters.iter().find(|(cluster, _)| is_own(cluster)).map_or(&[][..], |(_, own)| own);
    let all = clusters.iter().flat_map(|(_, its)| its).map(|(backend, _)| backend);
    let locality = Locality::new(affinity, distribution, own, all);
    clusters.iter_mut().for_each(|(cluster, its)| locality.mark(its, is_own(cluster)));
    let has_standbys = !locality.kept_local.is_empty();
    clusters.sort_by_key(|(cluster, _)| is_own(cluster) != has_standbys);
}

struct Locality {
    /// The families and port names for which only this cluster's endpoints are used.
    kept_local: BTreeSet<(IpFamily, String)>,
    has_hints: bool,
}

impl Locality {
    fn new<'a>(
        affinity: &ClusterAffinity,
        distribution: Option<&str>,
        own: &[(Backend, Port)],
        mut all: impl Iterator<Item = &'a Backend>,
    ) -> Self {
        let is_close =
            matches!(distribution, Some("PreferClose" | "PreferSameZone" | "PreferSameNode"));
        let is_local = match affinity {
            ClusterAffinity::Local => true,
            ClusterAffinity::None => false,
            // Without zones, the cluster is all that is known of what is close.
            _ => is_close && own.iter().all(|(backend, _)| backend.zone.is_none()),
        };
        let ready = own.iter().filter(|(backend, _)| is_local && backend.ready);
        Self {
            kept_local: ready
                .map(|(backend, port)| (backend.address.family(), port.name.clone()))
                .collect(),
            has_hints: is_close && all.any(|backend| backend.zone.is_some()),
        }
    }

    /// Marks the `endpoints` of one cluster.
    fn mark(&self, endpoints: &mut [(Backend, Port)], is_own: bool) {
        for (backend, port) in endpoints {
            backend.is_hinted = self.has_hints;
            let is_kept = |(family, name): &(IpFamily, String)| {
                (*family, name) == (backend.address.family(), &port.name)
            };
            if !is_own && backend.ready && self.kept_local.iter().any(is_kept) {
                (backend.ready, backend.state) = (false, State::Standby);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Protocol;

    /// `address port zone`, with `!` before it if it is not ready.
    fn endpoint(text: &str) -> (Backend, Port) {
        let words = Vec::from_iter(text.trim_start_matches('!').split(' '));
        let backend = Backend {
            ready: !text.starts_with('!'),
            zone: words.get(2).map(|&zone| zone.into()),
            ..Backend::ready(words[0].parse().unwrap())
        };
        (backend, Port::new(words[1], Protocol::Tcp, 80).unwrap())
    }

    /// Whether `other` is on standby, and whether it has a hint.
    fn marked(
        affinity: &str,
        distribution: Option<&str>,
        own: &[&str],
        other: &str,
    ) -> (bool, bool) {
        let affinity = ClusterAffinity::of(&[(CLUSTER_AFFINITY.into(), affinity.into())].into());
        let own = Vec::from_iter(own.iter().copied().map(endpoint));
        let mut clusters = [("own", own), ("other", vec![endpoint(other)])];
        arrange(&affinity, distribution, &mut clusters, |cluster| *cluster == "own");
        let (first, clusters) = (clusters[0].0, BTreeMap::from(clusters));
        let (own, marked) = (&clusters["own"], &clusters["other"][0].0);
        assert!(first == "own" || marked.state != State::Standby);
        assert!(first == "other" || own.iter().any(|(own, _)| own.ready));
        assert!(
            own.iter()
                .all(|(own, _)| own.state == State::Running && own.is_hinted == marked.is_hinted)
        );
        assert_eq!(marked.as_exported(), endpoint(other).0);
        (marked.state == State::Standby && !marked.ready, marked.is_hinted)
    }

    #[test]
    fn other_clusters_stand_by_only_where_a_local_endpoint_is_ready() {
        let (own, other) = (&["10.0.0.1 http"], "10.1.0.1 http");
        assert_eq!(marked("", None, own, other), (false, false));
        assert_eq!(marked("local", None, own, other), (true, false));
        assert_eq!(marked(" Local\n", None, own, other), (true, false));
        assert_eq!(marked("local", None, &[], other), (false, false));
        assert_eq!(marked("local", None, &["!10.0.0.1 http"], other), (false, false));
        for unmatched in ["10.1.0.1 admin", "fd00::1 http", "!10.1.0.1 http"] {
            assert_eq!(marked("local", None, own, unmatched), (false, false), "{unmatched}");
        }
    }

    #[test]
    fn close_means_the_zone_or_else_the_cluster() {
        let (close, zoned, bare) = (Some("PreferClose"), &["10.0.0.1 http a"], &["10.0.0.1 http"]);
        assert_eq!(marked("", close, zoned, "10.1.0.1 http b"), (false, true));
        assert_eq!(marked("", close, zoned, "10.1.0.1 http"), (false, true));
        assert_eq!(marked("", close, bare, "10.1.0.1 http"), (true, false));
        assert_eq!(marked("none", close, bare, "10.1.0.1 http"), (false, false));
        assert_eq!(marked("local", Some("PreferSameZone"), zoned, "10.1.0.1 http a"), (true, true));
        assert_eq!(marked("", None, zoned, "10.1.0.1 http b"), (false, false));
    }

    #[test]
    fn an_affinity_without_effect_is_named() {
        let of =
            |value: &str| ClusterAffinity::of(&[(CLUSTER_AFFINITY.into(), value.into())].into());
        assert!(
            of("remote")
                .warning(false)
                .unwrap()
                .message
                .contains("\"remote\" is not local or none")
        );
        assert!(of("local").warning(true).is_some() && of("local").warning(false).is_none());
    }
}
