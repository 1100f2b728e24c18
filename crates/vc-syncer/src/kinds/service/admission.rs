//! What the webhook does to a tenant's Service. An IP that the tenant's API server rejects would fail
//! the tenant's request, so in any doubt nothing is changed, and [`mirror`](super::mirror) acts later.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::{IpAdd, IpNet};
use k8s_openapi::api::networking::v1::IPAddress;
use mc_core::{ObjectKey, Warning};
use serde_json::Value;

use super::mirror::{ip_changed, ips_in_use};
use super::{SERVICE, ranges};
use crate::conversion::keys;
use crate::conversion::service::{cluster_ip, ips_of};
use crate::json::{ANNOTATIONS, Json};
use crate::kinds::endpoints::api_server;
use crate::plan::{KindSpec, Lookup, Side, TenantConfig};

/// The IPs that the super cluster has allocated. Each object is named after its IP.
pub(crate) static IP_ADDRESSES: KindSpec = KindSpec {
    api: || {
        let versions = &["v1", "v1beta1"];
        mc_runtime::Kind::foreign("Kubernetes 1.33", "networking.k8s.io", "IPAddress", versions)
    },
    super_watch: |watch| watch.metadata_only().optional(),
    ..KindSpec::looked_up::<IPAddress>("ip-addresses")
};

/// How many IPs of a range are tried.
const MOST_TRIES: u32 = 512;

/// The most bits of a random offset into a range. An IPv6 range can be larger than its allocator.
const MOST_BITS: u8 = 24;

pub(crate) struct Review<'a> {
    pub config: &'a TenantConfig,
    pub caches: &'a dyn Lookup,
    pub key: &'a ObjectKey,
    /// The IPs of the tenant's Services.
    pub in_use: &'a BTreeSet<IpAddr>,
    /// The IPs of Services that have just been admitted, which `in_use` may lack.
    pub recent: &'a [IpAddr],
    pub random: u32,
}

impl Review<'_> {
    /// Gives a new `service` an IP that its copy can get. Returns a warning for its creator.
    pub(crate) fn create(&self, service: &mut Value) -> Result<Option<Warning>> {
        if *self.key == api_server()
            || service.text("spec.type") == "ExternalName"
            || service.items("spec.clusterIPs").len() > 1
            || (service.has("spec.clusterIPs") && !service.has("spec.clusterIP"))
        {
            return Ok(None);
        }
        let asked = match service.text("spec.clusterIP") {
            "" => None,
            text => match text.parse::<IpAddr>() {
                Ok(ip) => Some(ip),
                Err(_) => return Ok(None),
            },
        };
        let mut own = ranges::of(self.caches, Side::Tenant)?;
        let is_valid = |ip| own.iter().any(|it| it.contains(&ip)) && !self.in_use.contains(&ip);
        if asked.is_some_and(|ip| !is_valid(ip)) {
            return Ok(None);
        }
        // A Service in a range proves that the tenant's allocator knows the range.
        own.retain(|range| self.in_use.range(range.network()..=range.broadcast()).next().is_some());

        let theirs = ranges::of(self.caches, Side::Super)?;
        let copy_key = self.config.copy_key(&SERVICE, self.key);
        let copy = self.caches.get(Side::Super, &SERVICE, &copy_key)?;
        if let Some(ip) = asked
            && (self.is_free(&theirs, ip)
                || copy.is_some_and(|it| ips_of(&it).any(|its| its == ip)))
        {
            return Ok(None);
        }
        let is_ipv4 = match (asked, service.items("spec.ipFamilies").first()) {
            (Some(ip), _) => Some(ip.is_ipv4()),
            (None, Some(family)) => Some(family == "IPv4"),
            (None, None) => (self.caches.get(Side::Tenant, &SERVICE, &api_server())?)
                .and_then(|first| ips_of(&first).next().map(|ip| ip.is_ipv4())),
        };
        own.retain(|range| Some(range.addr().is_ipv4()) == is_ipv4);
        let Some(ip) = self.choose(&own, &theirs) else { return Ok(None) };
        service.set("spec.clusterIP", ip.to_string());
        service.set("spec.clusterIPs", [ip.to_string()]);
        let Some(asked) = asked.map(|ip| ip.to_string()) else { return Ok(None) };
        service.put(ANNOTATIONS, keys::ASKED_IP, &*asked);
        Ok(Some(ip_changed(&asked, &ip.to_string())))
    }

    /// An IP that is in a range of each cluster, and that neither uses.
    fn choose(&self, own: &[IpNet], theirs: &[IpNet]) -> Option<IpAddr> {
        let pairs = own.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs)));
        let shared =
            pairs.filter(|(ours, theirs)| ours.contains(*theirs) || theirs.contains(*ours));
        shared
            .map(|(ours, theirs)| if ours.contains(theirs) { theirs } else { ours })
            .flat_map(|range| candidates(*range, self.random))
            .filter(|ip| !self.in_use.contains(ip) && !self.recent.contains(ip))
            .find(|ip| self.is_free(theirs, *ip))
    }

    /// Whether a copy that asks for `ip` would get it.
    fn is_free(&self, ranges: &[IpNet], ip: IpAddr) -> bool {
        let name = ObjectKey::cluster_scoped(ip.to_string());
        ranges::is_dynamic(ranges, ip) && !self.caches.has(Side::Super, &IP_ADDRESSES, &name)
    }
}

/// For [`Review::in_use`].
pub(crate) fn in_use(caches: &dyn Lookup) -> Result<BTreeSet<IpAddr>> {
    ips_in_use(caches, &Value::Null)
}

/// Keeps the IP of a Service whose manifest is applied again, and still names the IP that it did
/// not get. Any other change of the IP is left for the API server to reject.
pub(crate) fn update(old: &Value, service: &mut Value) -> Option<Warning> {
    let (asked, given) = (old.annotation(keys::ASKED_IP), cluster_ip(old)?);
    if cluster_ip(service) != Some(asked) || asked == given {
        return None;
    }
    service.copy_from(old, "spec.clusterIP");
    service.copy_from(old, "spec.clusterIPs");
    service.put(ANNOTATIONS, keys::ASKED_IP, asked);
    Some(ip_changed(asked, given))
}

/// IPs of `range` from a random one on, without its first and its last.
fn candidates(range: IpNet, random: u32) -> impl Iterator<Item = IpAddr> {
    let size = 1_u32 << (range.max_prefix_len() - range.prefix_len()).min(MOST_BITS);
    let offsets = (0..size.min(MOST_TRIES)).map(move |step| random.wrapping_add(step) % size);
    offsets.filter(move |offset| (1..size - 1).contains(offset)).map(move |offset| {
        match range.network() {
            IpAddr::V4(first) => first.saturating_add(offset).into(),
            IpAddr::V6(first) => first.saturating_add(u128::from(offset)).into(),
        }
    })
}
