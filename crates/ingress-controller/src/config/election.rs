//! `config-leader-election`, which says what Leases net-istio and net-gateway-api would take.

use mc_core::names::is_dns_subdomain;

use super::{ClusterSettings, Settings, bad_key};
use crate::api::{Class, Invalid, Strings};

/// Each has a Lease for each of its reconcilers and each bucket of keys. We take them all.
#[derive(Debug)]
pub(crate) struct Election {
    leases: Vec<(Class, String)>,
}

impl Election {
    pub(crate) fn leases(&self, class: Class) -> Vec<String> {
        self.leases.iter().filter(|(of, _)| *of == class).map(|(_, name)| name.clone()).collect()
    }
}

impl Settings for Election {
    fn parse(data: &Strings, _: &ClusterSettings) -> Result<Self, Invalid> {
        let buckets = data.get("buckets").map_or(Some(1), |count| count.trim().parse().ok());
        let buckets: u8 = (buckets.filter(|count| (1..=10).contains(count)))
            .ok_or_else(|| bad_key("buckets", "expected a number from 1 to 10"))?;
        let mut leases = Vec::new();
        for (class, reconciler) in [
            (Class::Istio, "ingress"),
            (Class::Istio, "serverlessservice"),
            (Class::GatewayApi, "ingress"),
        ] {
            let project = class.upstream();
            let usual =
                format!("{project}-controller.knative.dev.{project}.pkg.reconciler.{reconciler}");
            let renamed = data.iter().find(|(key, prefix)| {
                !prefix.is_empty()
                    && key.eq_ignore_ascii_case(&format!("map-lease-prefix.{usual}.reconciler"))
            });
            let prefix =
                renamed.map_or(format!("{usual}.reconciler"), |(_, new)| new.to_lowercase());
            let name = |bucket| format!("{prefix}.{bucket:02}-of-{buckets:02}");
            if let Some((key, _)) = renamed.filter(|_| !is_dns_subdomain(&name(0))) {
                return Err(bad_key(key, "expected the start of a Lease's name, a DNS name"));
            }
            leases.extend((0..buckets).map(|bucket| (class, name(bucket))));
        }
        Ok(Self { leases })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::parse;

    const FIRST_LEASE: &str = Class::Istio.first_lease();

    #[test]
    fn there_is_a_lease_for_each_reconciler_and_bucket() {
        let leases =
            |data: &[_]| parse::<Election>(data).map(|election| election.leases(Class::Istio));
        let adapters = parse::<Election>(&[]).unwrap().leases(Class::GatewayApi);
        assert_eq!(adapters, [Class::GatewayApi.first_lease()]);
        let second = FIRST_LEASE.replace(".ingress.", ".serverlessservice.");
        assert_eq!(leases(&[]).unwrap(), [FIRST_LEASE, &second]);

        let renaming = format!(
            "map-lease-prefix.{}",
            FIRST_LEASE.replace("reconciler.00-of-01", "Reconciler")
        );
        let renamed = leases(&[("buckets", "2"), (&renaming, "Short")]).unwrap();
        assert_eq!(renamed[..2], ["short.00-of-02", "short.01-of-02"]);
        assert_eq!(renamed[3], second.replace("00-of-01", "01-of-02"));
        assert!(leases(&[("buckets", "11")]).is_err());
    }

    #[test]
    fn fuzz_the_leases() {
        let renaming = format!("map-lease-prefix.{}", FIRST_LEASE.trim_end_matches(".00-of-01"));
        mc_fuzz::text(&["2 net-istio.ingress"], |text| {
            let (buckets, prefix) = text.split_once(' ').unwrap_or_default();
            let Ok(election) = parse::<Election>(&[("buckets", buckets), (&renaming, prefix)])
            else {
                return false;
            };
            assert!(election.leases.iter().all(|(_, name)| is_dns_subdomain(name)), "{election:?}");
            true
        });
    }
}
