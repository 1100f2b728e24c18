//! Which namespaces cannot be polled, so that conditions do not vouch for what may be out of date.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Mirror;

/// A shorter outage is not worth a write to every export and import.
const LASTING: Duration = Duration::from_secs(10);

/// By namespace: since when its polls fail, and once that has lasted, why.
#[derive(Default)]
pub(super) struct Outages(Mutex<HashMap<String, (Instant, Option<String>)>>);

impl Mirror {
    /// Why what is known of `namespace` may be out of date.
    pub(crate) fn outage(&self, namespace: &str) -> Option<String> {
        self.outages.0.lock().get(namespace)?.1.clone()
    }

    pub(super) fn note_poll(&self, namespace: &str, error: Option<&anyhow::Error>) {
        let is_news = {
            let mut outages = self.outages.0.lock();
            match error {
                None => outages.remove(namespace).is_some_and(|(_, why)| why.is_some()),
                Some(error) => {
                    let (since, why) =
                        outages.entry(namespace.to_owned()).or_insert((Instant::now(), None));
                    let has_lasted = why.is_none() && since.elapsed() >= LASTING;
                    has_lasted
                        .then(|| *why = Some(format!("it may be out of date: {error:#}")))
                        .is_some()
                }
            }
        };
        if is_news {
            self.enqueue_waiting(|waiting| waiting == namespace);
        }
    }
}
