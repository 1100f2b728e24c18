//! What this member offers to the ClusterSet.

pub(crate) mod cluster_info;
pub(crate) mod labels;
pub(crate) mod services;
