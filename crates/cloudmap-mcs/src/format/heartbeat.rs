//! A cluster's heartbeat, stored as an instance in a format of our own.

use std::time::Duration;

use mc_core::model::Identity;
use mc_core::{ObjectKey, names};

use super::attributes::{Attributes, ToAttributes, from_pairs, number};
use super::ownership::{check_version, our_header, owner};

const AT: &str = "MCS_BEAT_AT";
const TIMEOUT: &str = "MCS_BEAT_TIMEOUT";

/// A heartbeat is rewritten in place, so it lives in a service that no revision poll covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Heartbeat {
    pub owner: Identity,
    /// In Unix milliseconds, by the owner's clock.
    pub at: i64,
    /// How long other clusters should wait for the owner's next beat.
    pub timeout: Duration,
}

impl Heartbeat {
    /// The Cloud Map service of all heartbeats. No Kubernetes namespace can have its
    /// namespace's name.
    pub(crate) fn service() -> ObjectKey {
        ObjectKey::new("_mcs-clusters", "heartbeats")
    }

    /// The instance id. It is a hash, since the two ids together can exceed an instance id's
    /// length.
    pub(crate) fn id(owner: &Identity) -> String {
        names::digest(&format!("{}\n{}", owner.clusterset, owner.cluster))
    }

    pub(crate) fn read(attributes: &Attributes) -> Result<Self, String> {
        check_version(attributes)?;
        let timeout = Duration::from_millis(number(attributes, TIMEOUT)?);
        Ok(Self { owner: owner(attributes)?, at: number(attributes, AT)?, timeout })
    }
}

impl ToAttributes for Heartbeat {
    fn to_attributes(&self) -> Attributes {
        let beat = [(AT, self.at.to_string()), (TIMEOUT, self.timeout.as_millis().to_string())];
        from_pairs(our_header(&self.owner).into_iter().chain(beat))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{attributes, identity};

    #[test]
    fn version_1_is_written_and_read() {
        let beat = Heartbeat { owner: identity("east"), at: 7, timeout: Duration::from_secs(2) };
        let wire = attributes(&[
            ("MCS_FORMAT", "1"),
            ("CLUSTER_ID", "east"),
            ("MCS_CLUSTERSET", "set"),
            ("MCS_BEAT_AT", "7"),
            ("MCS_BEAT_TIMEOUT", "2000"),
        ]);
        assert_eq!(beat.to_attributes(), wire);
        assert_eq!(
            Heartbeat::id(&beat.owner),
            "fautk0hjkl76r0karrpiqh3at6tmp9539o9tebogu3fg899gs9qg"
        );
        assert_eq!(Heartbeat::read(&wire), Ok(beat));
    }
}
