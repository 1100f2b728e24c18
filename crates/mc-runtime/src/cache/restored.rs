//! Detects a restored object: a backup keeps its `managedFields`, but not its `creationTimestamp`.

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
    /// Whether none of these field managers has written the object since it was created. For an
    /// object that they normally create, this means that it was restored or copied.
    pub fn is_restored(&self, managers: &[&str]) -> bool {
        let mut writes = self.writes().filter(|(manager, _)| managers.contains(&&**manager));
        writes.all(|(_, time)| self.precedes_creation(time))
    }

    /// When the object was created or, if it was restored, the earliest time in its
    /// `managedFields`.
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

    /// Whether `time` is over a second before the creation. A create stamps its `managedFields`
    /// entry just before the object, and both in whole seconds, so they can differ by one.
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
