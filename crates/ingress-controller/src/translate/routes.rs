//! The two VirtualServices: one for the gateways, and one for the sidecars of the mesh.

use std::collections::BTreeSet;

use mc_core::ObjectKey;
use serde_json::{Value, json};

use super::hosts::{self, Hosts, expand};
use super::{Children, Facts, Translation, cors};
use crate::api::{
    HASH_HEADER, HASH_WANTED, Invalid, Path, ROUTE_LABELS, Rule, Split, Strings, Visibility,
};
use crate::children::{Child, ChildKind, compact};

const MESH: &str = "mesh";

/// A rule as one VirtualService serves it.
struct Bound<'a> {
    rule: &'a Rule,
    gateways: BTreeSet<String>,
    /// Whether those face the world.
    is_public: bool,
}

/// What all routes of an Ingress share.
struct Routes<'a> {
    translation: &'a Translation<'a>,
    facts: &'a Facts,
    hash: &'a str,
    cors: Option<Value>,
}

pub(super) fn backend(split: &Split) -> ObjectKey {
    ObjectKey::new(&split.service_namespace, &split.service_name)
}

fn port(split: &Split, facts: &Facts) -> Result<i32, String> {
    split.port().or_else(|name| {
        let key = backend(split);
        let service =
            facts.services.get(&key).ok_or(format!("the Service {key} does not exist"))?;
        let port = service.ports.iter().find(|port| port.name == name);
        port.map(|port| port.port).ok_or(format!("the Service {key} has no port named {name}"))
    })
}

impl<'a> Translation<'a> {
    pub(super) fn virtual_services(
        &self,
        facts: &Facts,
        so_far: &Children,
    ) -> Result<Vec<Child>, Invalid> {
        let (ingress, domain) = (self.ingress, &self.config.site.domain);
        for (split, field) in ingress.spec.splits() {
            port(split, facts)
                .map_err(|problem| Invalid::new(field() + ".servicePort", problem))?;
        }
        let cors = cors::policy(&ingress.annotations)?;
        let routes = Routes { translation: self, facts, hash: &so_far.hash, cors };
        let [ingress_name, mesh_name] = ingress.accessor().virtual_service_names(&ingress.key.name);

        let rules = ingress.spec.rules.iter();
        let local = rules.clone().flat_map(|rule| &rule.hosts);
        let local = local.filter(|host| hosts::in_cluster(host, domain).is_some());
        let hosts = match self.selected(Visibility::ClusterLocal).is_empty() {
            true => local.map(String::as_str).collect(),
            false => expand(local, domain),
        };
        let in_mesh = |rule| Bound { rule, gateways: [MESH.to_owned()].into(), is_public: false };
        let mesh = routes.spec(&Vec::from_iter(rules.clone().map(in_mesh)), &hosts);

        let at_gateways = |rule: &'a Rule| {
            let visibility = rule.visibility;
            let entrances = so_far.entrances.iter().filter(|entrance| entrance.side == visibility);
            let gateways = entrances.map(|entrance| entrance.gateway.to_string()).collect();
            Bound { rule, gateways, is_public: visibility == Visibility::Public }
        };
        // Istio would give a match without gateways those of the other side.
        let bound: Vec<_> =
            rules.map(at_gateways).filter(|bound| !bound.gateways.is_empty()).collect();
        let hosts = expand(bound.iter().flat_map(|bound| &bound.rule.hosts), domain);
        let gateways = routes.spec(&bound, &hosts);

        let gateway_homes = so_far.entrances.iter().map(|entrance| &*entrance.service.namespace);
        let mesh = mesh.map(|spec| self.virtual_service(mesh_name, spec, []));
        let gateways = gateways.map(|spec| self.virtual_service(ingress_name, spec, gateway_homes));
        Ok(mesh.into_iter().chain(gateways).collect())
    }

    /// `readers` are the namespaces that have to see it, whatever is configured.
    fn virtual_service<'b>(
        &'b self,
        name: String,
        mut spec: Value,
        readers: impl IntoIterator<Item = &'b str>,
    ) -> Child {
        let configured = &self.config.istio.export_to;
        if configured.contains("*") {
            spec["exportTo"] = json!(["*"]);
        } else if !configured.is_empty() {
            // Istio refuses two spellings of one namespace.
            let all = configured.iter().map(String::as_str).chain(readers);
            let all = all.map(|namespace| if namespace == self.home() { "." } else { namespace });
            spec["exportTo"] = json!(BTreeSet::from_iter(all));
        }
        let mut labels = self.own_labels();
        let passed_on =
            self.ingress.labels.iter().filter(|(key, _)| ROUTE_LABELS.contains(&key.as_str()));
        labels.extend(passed_on.map(|(key, value)| (key.clone(), value.clone())));
        let key = ObjectKey::new(self.home(), name);
        let child = Child::istio(ChildKind::VirtualService, key, self.owner(), spec);
        Child { labels, annotations: self.ingress.annotations.clone(), ..child }
    }
}

impl Routes<'_> {
    /// `None` if no rule has any of `hosts`.
    fn spec(&self, rules: &[Bound], hosts: &Hosts) -> Option<Value> {
        let domain = &self.translation.config.site.domain;
        let forms: Vec<_> = rules.iter().map(|bound| expand(&bound.rule.hosts, domain)).collect();
        let (mut http, mut gateways) = (Vec::new(), BTreeSet::new());
        for (at, bound) in rules.iter().enumerate() {
            let listed =
                bound.rule.hosts.iter().map(String::as_str).filter(|host| hosts.contains(host));
            let must_spare = |&(other_at, other): &(usize, &Bound)| {
                let would_shadow = other_at > at && other.gateways == bound.gateways;
                would_shadow || (bound.is_public && !other.is_public)
            };
            let spared =
                rules.iter().enumerate().filter(must_spare).flat_map(|(other, _)| &forms[other]);
            let spared = spared.copied().filter(|host| hosts.contains(host)).collect();
            let authorities = hosts::authorities(&listed.collect(), &forms[at], &spared, domain);
            if authorities.is_empty() {
                continue;
            }
            gateways.extend(&bound.gateways);
            for is_probe in [true, false] {
                let paths = bound.rule.http.paths.iter();
                http.extend(paths.map(|path| self.route(bound, &authorities, path, is_probe)));
            }
        }
        let fields = [("hosts", json!(hosts)), ("gateways", json!(gateways))];
        (!http.is_empty()).then(|| fields.into_iter().chain([("http", http.into())]).collect())
    }

    /// A probe's route is the real one, but for putting the hash into the request.
    fn route(&self, bound: &Bound, authorities: &[Value], path: &Path, is_probe: bool) -> Value {
        let (mut headers, mut appended) = (json!(path.headers), path.append_headers.clone());
        if is_probe {
            headers[HASH_HEADER] = json!({"exact": HASH_WANTED});
            appended.insert(HASH_HEADER.to_owned(), self.hash.to_owned());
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
        // Left out, it would mean Istio's two retries.
        route["retries"] = match path.retries.filter(|retries| retries.attempts > Some(0)) {
            Some(retries) => {
                json!({"attempts": retries.attempts, "perTryTimeout": retries.per_try_timeout.map(seconds)})
            }
            None => json!({}),
        };
        route
    }

    fn destination(&self, split: &Split) -> Value {
        let host = self
            .translation
            .config
            .site
            .service_host(&split.service_namespace, &split.service_name);
        compact(json!({
            "destination": {"host": host, "port": {"number": port(split, self.facts).ok()}},
            "weight": (split.percent > 0).then_some(split.percent),
            "headers": setting(&split.append_headers),
        }))
    }
}

fn setting(headers: &Strings) -> Option<Value> {
    (!headers.is_empty()).then(|| json!({"request": {"set": headers}}))
}

/// As protobuf spells a duration.
pub(super) fn seconds(time: kube::core::Duration) -> String {
    format!("{}s", std::time::Duration::from(time).as_secs_f64())
}
