//! The two VirtualServices: one for the gateways, and one for the sidecars of the mesh.

use std::collections::BTreeSet;

use mc_core::ObjectKey;
use serde_json::{Value, json};

use super::hosts::{self, Hosts, expand};
use super::{Children, References, Translation, cors, json_size};
use crate::api::{
    HASH_HEADER, HASH_WANTED, Invalid, Path, ROUTE_LABELS, Rule, Split, Strings, Visibility, limits,
};
use crate::children::{Child, ChildKind, compact, inheritable};

const MESH: &str = "mesh";

/// Istio's default, and 503, which that leaves out.
const RETRY_ON: &str = "connect-failure,refused-stream,unavailable,cancelled,503";

/// A rule as one VirtualService serves it.
#[derive(Clone)]
struct Bound<'a> {
    rule: &'a Rule,
    gateways: BTreeSet<String>,
    /// Whether `gateways` are the external ones.
    is_public: bool,
}

/// A VirtualService before its routes are built.
struct Outline<'a> {
    name: String,
    hosts: Hosts<'a>,
    /// The rules that it serves, each with its `authority` matches.
    rules: Vec<(Bound<'a>, Vec<Value>)>,
    /// The namespaces that must see the VirtualService, whatever `export-to` says.
    readers: BTreeSet<String>,
}

/// The VirtualServices of an Ingress, measured but not yet built.
pub(super) struct Routes<'a> {
    translation: &'a Translation<'a>,
    references: &'a References,
    hash: String,
    cors: Option<Value>,
    outlines: Vec<Outline<'a>>,
    /// The size of the VirtualServices and Gateways, in bytes of JSON.
    pub size: usize,
}

pub(crate) fn backend(split: &Split) -> ObjectKey {
    ObjectKey::new(&split.service_namespace, &split.service_name)
}

pub(crate) fn port(split: &Split, references: &References) -> Result<i32, String> {
    split.port().or_else(|name| {
        let key = backend(split);
        let service =
            references.services.get(&key).ok_or(format!("the Service {key} does not exist"))?;
        let port = service.ports.iter().find(|port| port.name == name);
        port.map(|port| port.port).ok_or(format!("the Service {key} has no port named {name}"))
    })
}

impl<'a> Translation<'a> {
    pub(super) fn routes(
        &'a self,
        references: &'a References,
        so_far: &Children,
    ) -> Result<Routes<'a>, Invalid> {
        let (ingress, domain) = (self.ingress, &self.config.settings.domain);
        references.check_ports(&ingress.spec)?;
        for (at, rule) in ingress.spec.rules.iter().enumerate() {
            if let Some(host) = hosts::unroutable(&rule.hosts, domain) {
                let problem =
                    format!("Istio takes no host that ends as {host} does; choose another");
                return Err(Invalid::new(format!("spec.rules[{at}].hosts"), problem));
            }
        }
        let mut routes = Routes {
            translation: self,
            references,
            hash: so_far.hash.clone(),
            cors: cors::policy(&ingress.annotations)?,
            outlines: Vec::new(),
            size: so_far.gateways.iter().map(|gateway| json_size(&gateway.body)).sum(),
        };
        let [ingress_name, mesh_name] = ingress.accessor().virtual_service_names(&ingress.key.name);

        let rules = ingress.spec.rules.iter();
        let local = rules.clone().flat_map(|rule| &rule.hosts);
        let local = local.filter(|host| hosts::in_cluster(host, domain).is_some());
        let hosts = match self.selected(Visibility::ClusterLocal).is_empty() {
            true => local.map(String::as_str).collect(),
            false => expand(local, domain),
        };
        let in_mesh = |rule| Bound { rule, gateways: [MESH.to_owned()].into(), is_public: false };
        routes.add(
            mesh_name,
            &Vec::from_iter(rules.clone().map(in_mesh)),
            hosts,
            BTreeSet::new(),
        )?;

        let at_gateways = |rule: &'a Rule| {
            let visibility = rule.visibility;
            let gateway_refs =
                so_far.gateway_refs.iter().filter(|gateway_ref| gateway_ref.side == visibility);
            let is_public = visibility == Visibility::Public;
            let overlapping = so_far.overlapping.iter().filter(|_| is_public);
            let gateways = gateway_refs.map(|gateway_ref| &gateway_ref.gateway).chain(overlapping);
            Bound { rule, gateways: gateways.map(ToString::to_string).collect(), is_public }
        };
        // Drop rules without gateways: Istio would apply their matches to the other side's
        // gateways.
        let bound: Vec<_> =
            rules.map(at_gateways).filter(|bound| !bound.gateways.is_empty()).collect();
        let hosts = expand(bound.iter().flat_map(|bound| &bound.rule.hosts), domain);
        let readers =
            so_far.gateway_refs.iter().map(|gateway_ref| gateway_ref.service.namespace.clone());
        routes.add(ingress_name, &bound, hosts, readers.collect())?;
        Ok(routes)
    }

    fn virtual_service(&self, name: &str, mut spec: Value, readers: &BTreeSet<String>) -> Child {
        let configured = &self.config.istio.export_to;
        if configured.contains("*") {
            spec["exportTo"] = json!(["*"]);
        } else if !configured.is_empty() {
            // Istio refuses two spellings of one namespace.
            let all = configured.iter().chain(readers).map(String::as_str);
            let all = all
                .map(|namespace| if namespace == self.child_namespace() { "." } else { namespace });
            spec["exportTo"] = json!(BTreeSet::from_iter(all));
        }
        let mut labels = self.ingress.own_labels();
        let passed_on =
            self.ingress.labels.iter().filter(|(key, _)| ROUTE_LABELS.contains(&key.as_str()));
        labels.extend(passed_on.map(|(key, value)| (key.clone(), value.clone())));
        let key = ObjectKey::new(self.child_namespace(), name);
        let child = Child::owned(ChildKind::VirtualService, key, self.ingress.as_owner(), spec);
        Child { labels, annotations: inheritable(&self.ingress.annotations), ..child }
    }
}

impl<'a> Routes<'a> {
    pub(super) fn build(&self) -> Vec<Child> {
        let build = |Outline { name, hosts, rules, readers }: &Outline| {
            let mut http = Vec::new();
            for (bound, authorities) in rules {
                for is_probe in [true, false] {
                    let paths = bound.rule.http.paths.iter();
                    http.extend(paths.map(|path| self.route(bound, authorities, path, is_probe)));
                }
            }
            let gateways = BTreeSet::from_iter(rules.iter().flat_map(|(bound, _)| &bound.gateways));
            let spec =
                [("hosts", json!(hosts)), ("gateways", json!(gateways)), ("http", http.into())];
            self.translation.virtual_service(name, Value::from_iter(spec), readers)
        };
        self.outlines.iter().map(build).collect()
    }

    /// Adds a VirtualService, unless no rule has any of `hosts`.
    fn add(
        &mut self,
        name: String,
        rules: &[Bound<'a>],
        hosts: Hosts<'a>,
        readers: BTreeSet<String>,
    ) -> Result<(), Invalid> {
        let domain = &self.translation.config.settings.domain;
        let forms: Vec<_> = rules.iter().map(|bound| expand(&bound.rule.hosts, domain)).collect();
        let mut served = Vec::new();
        for (at, bound) in rules.iter().enumerate() {
            let listed = bound.rule.hosts.iter().map(String::as_str);
            let listed: Hosts = listed.filter(|host| hosts.contains(host)).collect();
            if listed.is_empty() {
                continue;
            }
            let must_spare = |&(other_at, other): &(usize, &Bound)| {
                let would_shadow = other_at > at && other.gateways == bound.gateways;
                would_shadow || (bound.is_public && !other.is_public)
            };
            let spared =
                rules.iter().enumerate().filter(must_spare).flat_map(|(other, _)| &forms[other]);
            let spared = spared.copied().filter(|host| hosts.contains(host)).collect();
            let authorities = hosts::authorities(&listed, &forms[at], &spared, domain);
            if !authorities.is_empty() {
                self.measure(bound, &authorities)?;
                served.push((bound.clone(), authorities));
            }
        }
        if !served.is_empty() {
            self.size += hosts.iter().map(|host| host.len() + r#""","#.len()).sum::<usize>();
            self.outlines.push(Outline { name, hosts, rules: served, readers });
        }
        limits::check_routes(self.size)
    }

    /// Adds the size of a rule's routes. The matches of a route differ only in their authority,
    /// so it builds one route at a time, with one match.
    fn measure(&mut self, bound: &Bound, authorities: &[Value]) -> Result<(), Invalid> {
        let Some((first, others)) = authorities.split_at_checked(1) else { return Ok(()) };
        let of_others: usize = others.iter().map(json_size).sum();
        for path in &bound.rule.http.paths {
            for is_probe in [true, false] {
                let route = self.route(bound, first, path, is_probe);
                let sample = &route["match"][0];
                let around_authority = json_size(sample) - json_size(&sample["authority"]);
                // Each route and each match has a comma.
                self.size += json_size(&route) + 1;
                self.size += others.len() * (around_authority + 1) + of_others;
                limits::check_routes(self.size)?;
            }
        }
        Ok(())
    }

    /// Builds one route. A probe's route also matches the hash header, and sets it to the hash.
    fn route(&self, bound: &Bound, authorities: &[Value], path: &Path, is_probe: bool) -> Value {
        let (mut headers, mut appended) = (json!(path.headers), path.append_headers.clone());
        if is_probe {
            headers[HASH_HEADER] = json!({"exact": HASH_WANTED});
            appended.insert(HASH_HEADER.to_owned(), self.hash.clone());
        }
        let accessor = self.translation.ingress.accessor();
        let uri = (!path.path.is_empty()).then(|| accessor.uri_match(&path.path));
        let matching = |authority| {
            compact(
                json!({"authority": authority, "gateways": bound.gateways, "uri": uri, "headers": headers}),
            )
        };
        let mut route = compact(json!({
            "headers": setting(&appended),
            "rewrite": (!path.rewrite_host.is_empty()).then(|| json!({"authority": path.rewrite_host})),
            "timeout": path.timeout.map(seconds),
            "corsPolicy": self.cors.as_ref().filter(|_| bound.is_public && !is_probe),
        }));
        route["match"] = authorities.iter().map(matching).collect();
        route["route"] = path.splits.iter().map(|split| self.destination(split)).collect();
        // `retries` is always set, since Istio would otherwise retry twice.
        route["retries"] = match path.retries.filter(|retries| retries.attempts > Some(0)) {
            Some(retries) => {
                let per_try = retries.per_try_timeout.map(seconds);
                json!({"attempts": retries.attempts, "perTryTimeout": per_try, "retryOn": RETRY_ON})
            }
            None => json!({}),
        };
        route
    }

    fn destination(&self, split: &Split) -> Value {
        let host = self
            .translation
            .config
            .settings
            .service_host(&split.service_namespace, &split.service_name);
        compact(json!({
            "destination": {"host": host, "port": {"number": port(split, self.references).ok()}},
            "weight": (split.percent > 0).then_some(split.percent),
            "headers": setting(&split.append_headers),
        }))
    }
}

fn setting(headers: &Strings) -> Option<Value> {
    (!headers.is_empty()).then(|| json!({"request": {"set": headers}}))
}

/// Formats a duration as protobuf's JSON does.
pub(super) fn seconds(time: kube::core::Duration) -> String {
    format!("{}s", std::time::Duration::from(time).as_secs_f64())
}
