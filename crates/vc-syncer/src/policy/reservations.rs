//! Reserves the hosts of Ingresses that are being written. No cache shows them yet, so two tenants
//! could both claim one host. A write that hangs delays only those who want the same hosts.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use mc_runtime::queue::Pending;
use parking_lot::Mutex;

use super::hosts::overlap;

#[derive(Default)]
pub(crate) struct Reservations(Mutex<Vec<Weak<Reservation>>>);

/// A tenant's reservation of hosts, which ends when it is dropped.
pub(crate) struct Reservation {
    tenant: String,
    hosts: BTreeSet<String>,
}

impl Reservations {
    pub(crate) fn reserve(
        &self,
        tenant: &str,
        hosts: BTreeSet<String>,
    ) -> Result<Arc<Reservation>, Pending> {
        let mut all = self.0.lock();
        all.retain(|reservation| reservation.strong_count() > 0);
        let is_wanted = |theirs: &String| hosts.iter().any(|host| overlap(host, theirs));
        let mut live = all.iter().filter_map(Weak::upgrade);
        if live.any(|other| other.tenant != tenant && other.hosts.iter().any(is_wanted)) {
            return Err(Pending(
                "another Ingress or route is being written with one of its hosts".to_owned(),
            ));
        }
        let reservation = Arc::new(Reservation { tenant: tenant.to_owned(), hosts });
        all.push(Arc::downgrade(&reservation));
        Ok(reservation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_tenants_overlapping_host_waits_and_only_for_the_write() {
        let all = Reservations::default();
        let reserve = |tenant, host: &str| all.reserve(tenant, [host.to_owned()].into());
        let first = reserve("blue", "*.shop.test").unwrap();
        assert!(reserve("green", "a.shop.test").is_err());
        assert!(reserve("green", "a.test").is_ok() && reserve("blue", "a.shop.test").is_ok());
        drop(first);
        assert!(reserve("green", "a.shop.test").is_ok());
    }
}
