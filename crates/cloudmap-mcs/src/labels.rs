//! The labels and annotations of imports that other modules must know too.

/// Lists the labels and annotations that an import has from its exports.
pub(crate) const EXPORTED_KEYS: &str = "cloudmap-mcs/exported-keys";

/// Lists the clusters that an import was last made from.
pub(crate) const SOURCES: &str = "cloudmap-mcs/sources";

/// An administrator's word that these clusters, with commas between, no longer export the service.
pub(crate) const RELEASE: &str = "cloudmap-mcs/release";

/// The `managed-by` label of our slices. It is that of AWS's controller, so that either
/// can carry on with the other's.
pub(crate) const MANAGER: &str = "aws-cloud-map-mcs-controller-for-k8s";
