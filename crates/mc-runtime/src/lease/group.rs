//! The Leases of one replaced controller. Holding only some would block it from that part of the
//! work, while we could not do it either.

use futures::future::try_join_all;
use tracing::info;

use super::lock::{Candidate, LeaseLock};
use crate::cache::Availability;

pub(crate) struct Group {
    /// Says which Leases are needed now.
    pub(super) names: Box<dyn Fn() -> Vec<String> + Send + Sync>,
    pub(super) locks: Vec<LeaseLock>,
    /// Another process that held one of them when they were last read.
    pub(super) rival: Option<String>,
    rivals_lease: Option<String>,
    logged_rival: Option<String>,
    pub(crate) is_held: Availability,
}

impl Group {
    pub(crate) fn new(names: impl Fn() -> Vec<String> + Send + Sync + 'static) -> Self {
        let (locks, rival, rivals_lease, logged_rival, is_held) = Default::default();
        Self { names: Box::new(names), locks, rival, rivals_lease, logged_rival, is_held }
    }

    pub(super) fn is_free(&self) -> bool {
        self.rival.is_none() && !self.locks.is_empty()
    }

    /// Reads every Lease.
    pub(super) async fn look(&mut self, us: &Candidate) -> kube::Result<()> {
        for name in (self.names)() {
            if self.locks.iter().all(|lock| lock.name != name) {
                self.locks.push(LeaseLock::new(name));
            }
        }
        let rivals = try_join_all(self.locks.iter_mut().map(|lock| lock.look(us))).await?;
        let held = self.locks.iter().zip(rivals).find_map(|(lock, rival)| Some((lock, rival?)));
        (self.rivals_lease, self.rival) =
            held.map(|(lock, holder)| (lock.name.clone(), holder)).unzip();
        Ok(())
    }

    /// Logs each new rival once.
    pub(super) fn log_rival(&mut self) {
        if self.logged_rival != self.rival {
            self.logged_rival.clone_from(&self.rival);
            if let Some(leader) = &self.rival {
                info!(lease = self.rivals_lease, leader, "standing by");
            }
        }
    }
}
