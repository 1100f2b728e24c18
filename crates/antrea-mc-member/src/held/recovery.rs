//! After the leader has lost data, the members export to it again one by one. Until all have had
//! time to, a Service keeps its old endpoints, or the first member to return would get all traffic.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use antrea_mc_api::subsets::Subsets;
use parking_lot::Mutex;

use crate::watched::ImportKey;

/// How long the members get to export again.
pub(super) const CATCHING_UP: Duration = Duration::from_secs(30);

/// Endpoints that stay away for longer are taken for pods that ended while the leader was down.
const LONGEST_ABSENCE: Duration = Duration::from_secs(3600);

/// The endpoints that each Service still awaits, and until when. The wait begins with the first
/// import that the Service gets after the loss.
#[derive(Default)]
pub(crate) struct Recovery(Mutex<HashMap<ImportKey, Option<(Subsets, Instant)>>>);

impl Recovery {
    pub(crate) fn begin(&self, key: ImportKey) {
        self.0.lock().insert(key, None);
    }

    pub(crate) fn end(&self, key: &ImportKey) {
        self.0.lock().remove(key);
    }

    /// The endpoints to keep besides `imported`, and until when. They are those of `before` that no
    /// import has listed since, so one that was listed and then dropped goes at once.
    pub(crate) fn awaited(
        &self,
        key: &ImportKey,
        imported: &Subsets,
        now: Instant,
        before: impl FnOnce() -> Subsets,
    ) -> Option<(Subsets, Instant)> {
        let entry = self.0.lock().remove(key)?;
        let (awaited, until) = entry.unwrap_or_else(|| (before(), now + CATCHING_UP));
        let listed = BTreeSet::from_iter(imported.addresses());
        let awaited = awaited.only(|_, ip| !listed.contains(&ip));
        let left = (!awaited.is_empty()).then_some((awaited, until))?;
        self.0.lock().insert(key.clone(), Some(left.clone()));
        (now < until).then_some(left)
    }

    /// Whether the Service had endpoints that the leader has not listed since its loss. Their
    /// member may be down, and would export them again.
    pub(crate) fn is_incomplete(&self, key: &ImportKey, now: Instant) -> bool {
        let entries = self.0.lock();
        let is_recent = |(_, until): &(_, Instant)| now < *until + LONGEST_ABSENCE;
        entries.get(key).is_some_and(|entry| entry.as_ref().is_none_or(is_recent))
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use mc_core::model::Backend;

    use super::*;

    #[test]
    fn an_endpoint_is_awaited_until_it_is_listed_or_the_time_is_up() {
        let subsets = |last_bytes: &[u8]| {
            let ips = last_bytes.iter().map(|&last| IpAddr::from([10, 0, 0, last]));
            Subsets::of_backends(None, &[], ips.map(|ip| Backend::ready(ip.try_into().unwrap())))
        };
        let (recovery, key, start) = (
            Recovery::default(),
            ImportKey::Service(mc_core::ObjectKey::new("a", "b")),
            Instant::now(),
        );
        let awaited = |second, imported: &[u8]| {
            let now = start + Duration::from_secs(second);
            let left = recovery.awaited(&key, &subsets(imported), now, || subsets(&[1, 2, 3]));
            left.map(|(awaited, _)| awaited)
        };
        assert_eq!(awaited(0, &[1]), None);
        recovery.begin(key.clone());
        assert_eq!(awaited(100, &[1]), Some(subsets(&[2, 3])));
        assert_eq!(awaited(101, &[2]), Some(subsets(&[3])));
        assert_eq!(awaited(130, &[2]), None);

        let is_incomplete =
            |second| recovery.is_incomplete(&key, start + Duration::from_secs(second));
        assert_eq!([is_incomplete(600), is_incomplete(4000)], [true, false]);
        assert_eq!(awaited(600, &[3]), None);
        assert!(!is_incomplete(600));
    }
}
