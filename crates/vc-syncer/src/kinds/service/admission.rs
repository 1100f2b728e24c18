//! What the webhook does to a tenant's Service. An IP that the tenant's API server rejects would fail
//! the tenant's request, so in any doubt nothing is changed, and [`mirror`] acts later.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::{IpAdd, IpNet};
use k8s_openapi::api::networking::v1::IPAddress;
use mc_core::{ObjectKey, Warning};
use serde_json::Value;

use super::mirror::{self, ip_changed};
use super::{SERVICE, ranges};
use crate::conversion::keys;
use crate::conversion::service::{cluster_ip, ips_of};
use crate::json::{ANNOTATIONS, Json};
use crate::kinds::endpoints::api_server;
use crate::plan::{KindSpec, Lookup, Side, TenantConfig};

/// The IPs that a cluster has allocated. Each object is named after its IP.
pub(crate) static IP_ADDRESSES: KindSpec = KindSpec {
    api: || {
        let versions = &["v1", "v1beta1"];
        mc_runtime::Kind::foreign("Kubernetes 1.33", "networking.k8s.io", "IPAddress", versions)
    },
    super_watch: |watch| watch.metadata_only().optional(),
    tenant_watch: |watch| watch.metadata_only().optional(),
    follows_tenant: false,
    ..KindSpec::looked_up::<IPAddress>("ip-addresses")
};

/// How many IPs of a range are tried.
const MOST_TRIES: u32 = 512;

/// The most bits of a random offset into a range. An IPv6 range can be larger than its allocator.
const MOST_BITS: u8 = 24;

/// An object's annotations may have 256 KiB. Above this size, ours may not fit.
const MOST_ANNOTATION_BYTES: usize = 250 << 10;

pub(crate) struct Review<'a> {
    pub config: &'a TenantConfig,
    pub caches: &'a dyn Lookup,
    pub key: &'a ObjectKey,
    /// Whether the Service is being created, and not changing its type.
    pub is_new: bool,
    /// The IPs of Services that have just been admitted, which no cache may show yet.
    pub recent: &'a [IpAddr],
    pub random: u32,
}

impl Review<'_> {
    /// Gives `service` an IP that its copy can get. Returns a warning for its creator.
    pub(crate) fn give_ip(&self, service: &mut Value) -> Result<Option<Warning>> {
        let asked = service.text("spec.clusterIP").parse::<IpAddr>().ok();
        let names_no_ip = service.text("spec.clusterIP").is_empty()
            && service.items("spec.clusterIPs").is_empty();
        let (own, theirs) =
            (ranges::of(self.caches, Side::Tenant)?, ranges::of(self.caches, Side::Super)?);
        let is_probe = mirror::is_probe(service);
        let is_wanted = match asked {
            // A probe must not take the IP of a Service that is about to be created.
            Some(ip) if is_probe => self.recent.contains(&ip),
            Some(ip) => !self.is_free(&theirs, ip) && self.may_replace(service, &own, ip)?,
            None => names_no_ip && service.text("spec.type") != "ExternalName",
        };
        if !is_wanted || *self.key == api_server() {
            return Ok(None);
        }
        let is_ipv4 = match (asked, service.items("spec.ipFamilies").first()) {
            (Some(ip), _) => Some(ip.is_ipv4()),
            (None, Some(family)) => Some(family == "IPv4"),
            (None, None) => (self.caches.get(Side::Tenant, &SERVICE, &api_server())?)
                .and_then(|first| ips_of(&first).next().map(|ip| ip.is_ipv4())),
        };
        // An allocated IP in a range proves that the tenant's allocator knows the range.
        let allocated = self.caches.names(Side::Tenant, &IP_ADDRESSES, None);
        let allocated: BTreeSet<IpAddr> = allocated.iter().flat_map(|it| it.name.parse()).collect();
        let is_known = |it: &IpNet| allocated.range(it.network()..=it.broadcast()).next().is_some();
        let own = own.iter().filter(|it| Some(it.addr().is_ipv4()) == is_ipv4 && is_known(it));
        let Some(ip) = self.choose(own, &theirs) else { return Ok(None) };
        service.set("spec.clusterIP", ip.to_string());
        let second = service.items("spec.clusterIPs").get(1).cloned();
        service.set_items("spec.clusterIPs", [ip.to_string().into()].into_iter().chain(second));
        let Some(asked) = asked.filter(|_| !is_probe).map(|ip| ip.to_string()) else {
            return Ok(None);
        };
        service.put(ANNOTATIONS, keys::ASKED_IP, &*asked);
        Ok(Some(ip_changed(&asked, &ip.to_string())))
    }

    /// Whether to replace the IP that `service` names. What the tenant would reject is left to it.
    fn may_replace(&self, service: &Value, own: &[IpNet], ip: IpAddr) -> Result<bool> {
        let copy_key = self.config.copy_key(&SERVICE, self.key);
        let copy = self.caches.get(Side::Super, &SERVICE, &copy_key)?;
        let is_rejected = !own.iter().any(|range| range.contains(&ip))
            || self.is_allocated(Side::Tenant, ip)
            || (self.is_new && self.caches.has(Side::Tenant, &SERVICE, self.key));
        Ok(!is_rejected
            && copy.is_none_or(|copy| ips_of(&copy).all(|its| its != ip))
            && service.items("spec.clusterIPs").len() <= 1
            && service.at(ANNOTATIONS).to_string().len() <= MOST_ANNOTATION_BYTES)
    }

    /// An IP that is in a range of each cluster, and that neither uses. The largest range comes
    /// first, since there the tenant's own allocator is least likely to take the same IP.
    fn choose<'a>(&self, own: impl Iterator<Item = &'a IpNet>, theirs: &[IpNet]) -> Option<IpAddr> {
        let pairs = own.flat_map(|ours| theirs.iter().map(move |theirs| (*ours, *theirs)));
        let mut shared = Vec::from_iter(pairs.filter_map(|(ours, theirs)| {
            ours.contains(&theirs).then_some(theirs).or(theirs.contains(&ours).then_some(ours))
        }));
        shared.sort_by_key(IpNet::prefix_len);
        (shared.into_iter().flat_map(|range| candidates(range, self.random)))
            .filter(|ip| !self.is_allocated(Side::Tenant, *ip) && !self.recent.contains(ip))
            .find(|ip| self.is_free(theirs, *ip))
    }

    /// Whether a copy that asks for `ip` would get it.
    fn is_free(&self, ranges: &[IpNet], ip: IpAddr) -> bool {
        ranges::is_dynamic(ranges, ip) && !self.is_allocated(Side::Super, ip)
    }

    fn is_allocated(&self, side: Side, ip: IpAddr) -> bool {
        self.caches.has(side, &IP_ADDRESSES, &ObjectKey::cluster_scoped(ip.to_string()))
    }
}

/// Whether a Service that was `old`, or `Null` if it is new, may be getting its first IP. One that
/// the syncer is changing gets its copy's, unless it is a probe.
pub(crate) fn needs_ip(old: &Value) -> bool {
    old.is_null()
        || mirror::is_probe(old)
        || (old.text("spec.type") == "ExternalName" && old.annotation(keys::MIRRORING).is_empty())
}

/// Keeps the IPs of a Service whose manifest is applied again, and still names those that it did not
/// get. Any other change of an IP is left for the API server to reject.
pub(crate) fn keep_ip(old: &Value, service: &mut Value) -> Option<Warning> {
    let asked = old.at(ANNOTATIONS)[keys::ASKED_IP].as_str()?;
    let given = cluster_ip(old).filter(|_| service.text("spec.type") != "ExternalName")?;
    // `kubectl replace` would drop the annotation.
    service.put(ANNOTATIONS, keys::ASKED_IP, asked);
    let (named, current) = (service.items("spec.clusterIPs"), old.items("spec.clusterIPs"));
    let differs = asked != given || named.iter().zip(current).any(|(new, old)| new != old);
    if cluster_ip(service) != Some(asked) || !differs {
        return None;
    }
    let warning = ip_changed(&mirror::all_ips(service), &mirror::all_ips(old));
    service.copy_from(old, "spec.clusterIP");
    service.copy_from(old, "spec.clusterIPs");
    Some(warning)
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
