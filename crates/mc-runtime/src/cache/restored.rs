//! Tells a restored object by its `managedFields`, which a backup keeps, and its
//! `creationTimestamp`, which it does not.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

use super::Meta;

/// One entry of `managedFields`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    manager: String,
    time: Option<Time>,
}

impl Meta {
    /// Whether none of these field managers has written the object since it was created. One that
    /// they make has then been restored or copied.
    pub fn is_restored(&self, managers: &[&str]) -> bool {
        let mut writes = self.writes().filter(|(manager, _)| managers.contains(&&**manager));
        writes.all(|(_, time)| self.precedes_creation(time))
    }

    /// When the object was created or, if it has been restored, the first sign of its original.
    pub fn first_created(&self) -> Option<Timestamp> {
        let earlier =
            self.writes().map(|(_, time)| time).filter(|time| self.precedes_creation(*time));
        earlier.min().or(self.creation_timestamp.as_ref().map(|time| time.0))
    }

    fn writes(&self) -> impl Iterator<Item = (String, Timestamp)> {
        let entries: Option<Vec<Entry>> =
            self.managed_fields.as_ref().and_then(|raw| serde_json::from_str(raw.get()).ok());
        entries.into_iter().flatten().filter_map(|entry| Some((entry.manager, entry.time?.0)))
    }

    /// A create's own entry is stamped just before the object, and both in whole seconds.
    fn precedes_creation(&self, time: Timestamp) -> bool {
        self.creation_timestamp.as_ref().is_some_and(|at| at.0.duration_since(time).as_secs() > 1)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_restored_object_is_younger_than_its_managed_fields() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (manager, written, is_restored, first_created) in [
            ("us", 100, false, 100),
            ("us", 99, false, 100),
            ("us", 200, false, 100),
            ("us", 7, true, 7),
            ("velero", 100, true, 100),
        ] {
            let entries = json!([{"manager": manager, "time": Time(at(written))}]);
            let meta = json!({"creationTimestamp": Time(at(100)), "managedFields": entries});
            let meta = Meta::deserialize(meta).unwrap();
            assert_eq!(meta.is_restored(&["us"]), is_restored, "{manager} at {written}");
            assert_eq!(meta.first_created(), Some(at(first_created)));
        }
    }
}
