//! What this member offers to the ClusterSet.

pub(crate) mod cluster_info;
pub(crate) mod labels;
mod offer;
pub(crate) mod services;

pub(crate) use self::offer::{Offers, ServiceExport};
