//! When to read a service again. Every read is billed, so a service is polled often only while its
//! records do not match its endpoints.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::Args;
use mc_core::model::ClusterSetId;

use crate::duration::duration;
use crate::format::{Instance, Instances, Record, additions_digest, endpoints_digest};

/// How soon a service is read again when a change to it is known to be on its way.
const CHASE: Duration = Duration::from_millis(200);

#[derive(Args, Clone, Copy, Debug)]
#[command(about = None, long_about = None)]
pub(crate) struct Pace {
    /// How often to ask each namespace whether any of its exports has changed
    #[arg(long, global = true, value_name = "DURATION", default_value = "1s", value_parser = duration)]
    pub poll_interval: Duration,

    /// How often to read a service that a cluster with AWS's controller exports
    #[arg(long, global = true, value_name = "DURATION", default_value = "6s", value_parser = duration)]
    pub service_poll_interval: Duration,

    /// How often to read every service, whether or not it is known to have changed
    #[arg(long, global = true, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    pub resync_interval: Duration,
}

/// How the endpoints that were read compare with the service's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Freshness {
    /// Each cluster's endpoints match its record, so any change will be announced.
    InSync,
    /// A record does not match the endpoints: discovery lags, or the exporter is still writing.
    Lagging,
    /// Some cluster keeps no record, and so announces nothing.
    Unrecorded,
    /// Nobody exports the service. AWS's controller may be about to, or may have no pod just now.
    Empty,
}

impl Freshness {
    pub(super) fn of(clusterset: &ClusterSetId, instances: &Instances) -> Self {
        let mut clusters: BTreeMap<_, (Vec<_>, Vec<_>)> = BTreeMap::new();
        for (id, instance) in instances {
            let owner = instance.owner().filter(|owner| owner.clusterset == *clusterset);
            let Some(owner) = owner else { continue };
            let (records, endpoints) = clusters.entry(&owner.cluster).or_default();
            match instance {
                Instance::Record(record) => records.push(record),
                Instance::Endpoint(endpoint, _) => endpoints.push((id, endpoint)),
                Instance::Unreadable { .. } | Instance::InDoubt(..) => {}
            }
        }
        let mut freshness = if clusters.is_empty() { Self::Empty } else { Self::InSync };
        for (records, endpoints) in clusters.into_values() {
            if records.is_empty() {
                freshness = Self::Unrecorded;
                continue;
            }
            // With two records there is no telling which is newer, so all of them must match.
            let (read, additions) =
                (endpoints_digest(endpoints.iter().copied()), additions_digest(endpoints));
            let differs = |record: &Record| {
                record.endpoints != read
                    || (record.additions.is_some() && record.additions != additions)
            };
            if records.into_iter().any(differs) {
                return Self::Lagging;
            }
        }
        freshness
    }
}

impl Pace {
    /// The wait before asking again about a change that has been on its way for `quiet`.
    pub(crate) fn retry_delay(&self, quiet: Duration) -> Duration {
        self.wait(Freshness::Lagging, quiet)
    }

    /// The wait before the next read of a service that last changed `quiet` ago. It grows with
    /// `quiet`, so a record that stays wrong costs no more than having none.
    pub(super) fn wait(&self, freshness: Freshness, quiet: Duration) -> Duration {
        let wait = match freshness {
            Freshness::InSync => self.resync_interval,
            Freshness::Lagging => (quiet / 4).max(CHASE).min(self.service_poll_interval),
            Freshness::Unrecorded => quiet.max(self.poll_interval).min(self.service_poll_interval),
            Freshness::Empty => quiet.max(self.poll_interval),
        };
        wait.min(self.resync_interval)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::*;

    #[track_caller]
    fn check(records: &[(&str, &[&str])], pods: &[(&str, &str)], expected: Freshness) {
        let records = records.iter().map(|(cluster, pods)| record_instance(record(cluster, pods)));
        let pods = pods.iter().map(|(cluster, ip)| endpoint_instance(endpoint(cluster, ip)));
        let instances = records.chain(pods).collect();
        assert_eq!(Freshness::of(&identity("any").clusterset, &instances), expected);
        assert_eq!(Freshness::of(&"another".parse().unwrap(), &instances), Freshness::Empty);
    }

    #[test]
    fn only_matching_records_vouch_for_a_service() {
        let (a, b) = ("10.0.0.1", "10.0.0.2");
        check(&[], &[], Freshness::Empty);
        check(&[("east", &[])], &[], Freshness::InSync);
        check(&[("east", &[a]), ("west", &[b])], &[("east", a), ("west", b)], Freshness::InSync);
        check(&[("east", &[a, b])], &[("east", a)], Freshness::Lagging);
        check(&[("east", &[a]), ("east", &[b])], &[("east", a)], Freshness::Lagging);
        check(&[("east", &[a])], &[("east", a), ("west", b)], Freshness::Unrecorded);
        check(&[("west", &[a])], &[("east", b)], Freshness::Lagging);
    }

    #[test]
    fn waits_grow_with_the_quiet_up_to_their_interval() {
        let [poll_interval, service_poll_interval, resync_interval] =
            [1, 6, 120].map(Duration::from_secs);
        let pace = Pace { poll_interval, service_poll_interval, resync_interval };
        let waits = |freshness| {
            [0, 4, 1000].map(|quiet| pace.wait(freshness, Duration::from_secs(quiet)).as_millis())
        };
        assert_eq!(waits(Freshness::InSync), [120_000; 3]);
        assert_eq!(waits(Freshness::Lagging), [200, 1000, 6000]);
        assert_eq!(waits(Freshness::Unrecorded), [1000, 4000, 6000]);
        assert_eq!(waits(Freshness::Empty), [1000, 4000, 120_000]);
    }
}
