//! A Lease that was vacant before the caches were listed, and is taken unchanged, has had no holder
//! whose writes the caches could lack.

use std::collections::HashMap;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;

use super::Elector;
use super::lock::LeaseLock;

/// The caches wait for these reads, which only save time.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

/// The resource version of each vacant Lease by its name, or `None` if it did not exist.
#[derive(Default)]
pub(crate) struct Vacancies(HashMap<String, Option<String>>);

impl Elector {
    /// The Leases that nobody holds now.
    pub(crate) async fn vacancies(&self) -> Vacancies {
        let read = async |name| {
            let mut lock = LeaseLock::new(name);
            timeout(READ_TIMEOUT, lock.look(&self.us)).await.ok()?.ok()?;
            let version = lock.version();
            lock.vacant_at(&self.us).is_none().then_some((lock.name, version))
        };
        let names = self.groups.iter().flat_map(|group| (group.names)());
        Vacancies(join_all(names.map(read)).await.into_iter().flatten().collect())
    }

    /// Whether the Leases that have just been acquired were all still as in `vacancies`.
    pub(crate) fn has_filled(&self, vacancies: &Vacancies) -> bool {
        let held = self.groups.iter().filter(|group| group.is_held.is_available());
        let mut locks = held.flat_map(|group| &group.locks);
        locks.all(|lock| vacancies.0.get(&lock.name) == Some(&lock.version()))
    }
}
