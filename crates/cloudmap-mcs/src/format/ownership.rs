//! The attributes that give an instance's owner and the version of its format.
//!
//! AWS's controller asks Cloud Map only for instances that have [`CLUSTERSET_ID`]. An instance that
//! it must not see therefore names its clusterset under a key of our own.

use mc_core::model::{ClusterSetId, Identity, InvalidValue};

use super::attributes::{Attributes, blame, parsed, text};

pub(crate) const CLUSTER_ID: &str = "CLUSTER_ID";
pub(super) const CLUSTERSET_ID: &str = "CLUSTERSET_ID";
const OUR_CLUSTERSET: &str = "MCS_CLUSTERSET";

pub(super) const FORMAT: &str = "MCS_FORMAT";
/// Readers ignore keys that they do not know, so adding one does not change the version.
const VERSION: &str = "1";

type Pair = (&'static str, String);

/// The owner attributes of an instance in the format of AWS's controller.
pub(super) fn shared_header(owner: &Identity) -> Vec<Pair> {
    vec![(CLUSTER_ID, owner.cluster.to_string()), (CLUSTERSET_ID, owner.clusterset.to_string())]
}

/// The version and owner attributes of an instance in a format of our own.
pub(super) fn our_header(owner: &Identity) -> Vec<Pair> {
    vec![
        (FORMAT, VERSION.to_owned()),
        (CLUSTER_ID, owner.cluster.to_string()),
        (OUR_CLUSTERSET, owner.clusterset.to_string()),
    ]
}

/// Whether an instance claims a format of our own.
pub(super) fn has_our_header(attributes: &Attributes) -> bool {
    attributes.contains_key(OUR_CLUSTERSET) && !attributes.contains_key(CLUSTERSET_ID)
}

pub(super) fn check_version(attributes: &Attributes) -> Result<(), String> {
    match text(attributes, FORMAT)? {
        VERSION => Ok(()),
        other => Err(blame(FORMAT)(InvalidValue::new(other, "a format that this release reads"))),
    }
}

/// The cluster that registered an instance of any kind.
pub(crate) fn owner(attributes: &Attributes) -> Result<Identity, String> {
    Ok(Identity { cluster: parsed(attributes, CLUSTER_ID)?, clusterset: clusterset(attributes)? })
}

pub(super) fn clusterset(attributes: &Attributes) -> Result<ClusterSetId, String> {
    parsed(attributes, if has_our_header(attributes) { OUR_CLUSTERSET } else { CLUSTERSET_ID })
}
