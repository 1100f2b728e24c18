//! The labels and annotations that several modules know.

/// Lists the labels and annotations that an import has from its exports.
pub(crate) const EXPORTED_KEYS: &str = "cloudmap-mcs/exported-keys";

/// Lists the clusters that an import was last made from.
pub(crate) const SOURCES: &str = "cloudmap-mcs/sources";

/// Set by an administrator: a comma-separated list of clusters that no longer export the service.
pub(crate) const RELEASE: &str = "cloudmap-mcs/release";

/// The `managed-by` label of our slices. AWS's controller uses the same value, so that either can
/// take over the other's slices.
pub(crate) const MANAGER: &str = "aws-cloud-map-mcs-controller-for-k8s";

/// On an exported headless Service: its two labels of the MCS API are ours to remove.
pub(crate) const DNS_LABELS: &str = "cloudmap-mcs/v1.dns-labels";
