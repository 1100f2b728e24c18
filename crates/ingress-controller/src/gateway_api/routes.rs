//! The HTTPRoutes: one for each rule, or more where the API's limits demand it.

use std::collections::{BTreeMap, BTreeSet};

use mc_core::names::is_dns_subdomain;
use mc_core::{ObjectKey, Warning};
use serde_json::{Value, json};

use super::listeners::{Listener, TlsHost};
use super::{GROUP, Gateway, Translation};
use crate::api::{
    HASH_HEADER, HASH_WANTED, HttpOption, Invalid, Path, Split, Strings, Visibility, limits,
};
use crate::children::{Child, ChildKind, compact};
use crate::config::GatewayApi;
use crate::names;
use crate::translate::{cors, hash, json_size, port};

/// The API's limit on a route's hostnames and rules, and on a rule's backends.
pub(super) const MOST: usize = 16;

pub(super) const VISIBILITY_LABEL: &str = "networking.knative.dev/visibility";
const TAG_LABEL: &str = "networking.knative.dev/tag";
const TAGS_ANNOTATION: &str = "networking.internal.knative.dev/tag-to-host";

/// An HTTPRoute, and what it was made from.
pub(crate) struct Route<'a> {
    pub child: Child,
    pub side: Visibility,
    pub hosts: Vec<&'a String>,
    /// Empty for a redirect.
    pub(super) paths: &'a [Path],
    /// The probes that show whether a gateway has it.
    pub requests: Vec<Request>,
    /// The bytes of its JSON. It is 0 for a redirect or a warm-up, which are small.
    pub size: usize,
}

impl Route<'_> {
    /// Its object, for the last write. Only the key stays behind.
    pub(crate) fn take_child(&mut self) -> Child {
        Child { body: self.child.body.take(), ..self.child.clone() }
    }

    /// The same route, but one that passes no probe.
    pub(crate) fn unfinished(&self) -> Child {
        let mut child = self.child.clone();
        for rule in child.body["spec"]["rules"].as_array_mut().into_iter().flatten() {
            let set = rule.pointer_mut("/filters/0/requestHeaderModifier/set");
            let headers = set.and_then(Value::as_array_mut).into_iter().flatten();
            headers
                .filter(|it| it["name"] == HASH_HEADER)
                .for_each(|it| it["value"] = "unfinished".into());
        }
        child
    }
}

/// A probe, but for where it is sent.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Request {
    pub host: String,
    pub needs_https: bool,
    pub path: String,
    pub headers: Strings,
    pub hash: String,
}

/// What the routes attach to, besides the configured Gateways as wholes.
pub(crate) struct Attachments<'a> {
    pub external: &'a Gateway,
    pub tls_hosts: &'a [TlsHost],
    /// Those of them that the Ingress's ListenerSets have.
    pub in_set: &'a [TlsHost],
}

impl<'a> Translation<'a> {
    /// Redirects come first, so that a gateway which has the others has them too. `is_free` says
    /// whether the Ingress may give a route some name.
    pub(crate) fn routes(
        &self,
        attachments: &Attachments,
        is_free: impl Fn(&str, &str) -> bool,
    ) -> Result<Vec<Route<'a>>, Invalid> {
        self.references.check_ports(&self.ingress.spec)?;
        let (hash, cors) = (hash::of(&self.ingress.spec, &self.ingress.key), self.cors()?);
        let (mut routes, mut size, mut used) = (Vec::new(), 0, BTreeMap::<String, u32>::new());
        let mut name_after = |host: &str, suffix| {
            let stem = names::http_route(host, suffix);
            let count = used.entry(stem.clone()).or_default();
            *count += 1;
            let name = if *count > 1 { format!("{stem}-{count}") } else { stem };
            let spare = format!("{name}-{}", names::short_hash(&self.ingress.key.name));
            if is_free(&name, &spare) { name } else { spare }
        };
        for (at, rule) in self.ingress.spec.rules.iter().enumerate() {
            let (side, all) = (rule.visibility, Vec::from_iter(BTreeSet::from_iter(&rule.hosts)));
            if let Some(host) =
                all.iter().find(|it| !is_dns_subdomain(it.strip_prefix("*.").unwrap_or(it)))
            {
                let problem = format!("expected a DNS name in lower case, not {host:?}");
                return Err(Invalid::new(format!("spec.rules[{at}].hosts"), problem));
            }
            // A host without HTTPS has nowhere to be redirected to.
            let (redirected, plain): (Vec<_>, Vec<_>) = all
                .into_iter()
                .partition(|host| self.redirects(side) && self.has_https(host, attachments));
            let groups = redirected
                .chunks(MOST)
                .map(|it| (it, true))
                .chain(plain.chunks(MOST).map(|it| (it, false)));
            for (hosts, redirects) in groups {
                let last = hosts.last().map_or("", |host| host.as_str());
                let parents = self.parents(side, hosts, redirects, attachments);
                let route = |name: String, parents: &[Value], rules: Vec<Value>, paths| {
                    let mut spec = json!({"hostnames": hosts, "parentRefs": parents});
                    spec["rules"] = rules.into();
                    let mut child = self.child(ChildKind::HTTPRoute, &name, spec);
                    child.labels.extend(self.labels(side, &rule.hosts));
                    Route {
                        child,
                        side,
                        hosts: hosts.to_vec(),
                        paths,
                        requests: Vec::new(),
                        size: 0,
                    }
                };
                let is_redirected = |it: &&Listener| {
                    redirects && it.protocol == "HTTP" && hosts.iter().any(|host| it.takes(host))
                };
                let plain =
                    self.sections(attachments.external.listeners.iter().filter(is_redirected));
                if !plain.is_empty() {
                    routes.insert(
                        0,
                        route(name_after(last, "-redirect"), &plain, vec![redirect()], &[]),
                    );
                }
                // Each path has a second rule, for probes. Serving adds paths at the front, so the last
                // ones stay in their route.
                for (part, paths) in rule.http.paths.rchunks(MOST / 2).enumerate() {
                    // Another part of the rule must not answer this one's probe.
                    let hash = if part == 0 { hash.clone() } else { format!("{hash}-{part}") };
                    let probes = paths.iter().map(|path| self.rule(side, path, Some(&hash), None));
                    let cors = cors.as_ref().filter(|_| side == Visibility::Public);
                    let rules =
                        probes.chain(paths.iter().map(|path| self.rule(side, path, None, cors)));
                    let mut route = route(name_after(last, ""), &parents, rules.collect(), paths);
                    route.requests = requests(&route, redirects, attachments.tls_hosts, &hash);
                    route.size = json_size(&route.child.body);
                    size += route.size;
                    limits::check_routes(size)?;
                    routes.push(route);
                }
            }
        }
        Ok(routes)
    }

    /// What the Ingress asks for and does not get.
    pub(crate) fn warnings(&self, has_local_tls: bool) -> Vec<Warning> {
        let mut messages = Vec::new();
        if !self.external().has_cors
            && cors::filter(&self.ingress.annotations).is_ok_and(|it| it.is_some())
        {
            messages.push(format!(
                "its CORS annotations have no effect; if the gateway can do CORS, add {} to supported-features in {}",
                GatewayApi::CORS,
                GatewayApi::NAME
            ));
        }
        let mut local = self.ingress.rules(Visibility::ClusterLocal).flat_map(|rule| &rule.hosts);
        if has_local_tls
            && local.any(|host| self.ingress.spec.tls.iter().any(|it| it.hosts.contains(host)))
        {
            messages.push(
                "cluster-local hosts get no TLS under this class; use the class of Istio"
                    .to_owned(),
            );
        }
        messages.into_iter().map(|message| Warning::new("Unsupported", message)).collect()
    }

    fn cors(&self) -> Result<Option<Value>, Invalid> {
        Ok(cors::filter(&self.ingress.annotations)?.filter(|_| self.external().has_cors))
    }

    fn labels(&self, side: Visibility, hosts: &[String]) -> Strings {
        let visibility = if side == Visibility::ClusterLocal { "cluster-local" } else { "" };
        let tags = self.ingress.annotations.get(TAGS_ANNOTATION);
        let tags: Option<BTreeMap<String, Vec<String>>> =
            tags.and_then(|it| serde_json::from_str(it).ok());
        let tag =
            tags.into_iter().flatten().find(|(_, its)| its.iter().any(|host| hosts.contains(host)));
        let tag = tag.map(|(tag, _)| (TAG_LABEL.to_owned(), tag));
        [(VISIBILITY_LABEL.to_owned(), visibility.to_owned())].into_iter().chain(tag).collect()
    }

    fn redirects(&self, side: Visibility) -> bool {
        side == Visibility::Public && self.ingress.spec.http_option == HttpOption::Redirected
    }

    fn has_https(&self, host: &str, attachments: &Attachments) -> bool {
        let listener = attachments.external.https_listener(host);
        // A listener that we keep for other Ingresses goes with them.
        let lasts = |it: &&Listener| {
            !it.is_ours() || attachments.tls_hosts.iter().any(|it| it.host == host)
        };
        listener
            .filter(lasts)
            .is_some_and(|it| it.is_for(host) && it.admits(&self.ingress.key.namespace))
            || attachments.in_set.iter().any(|it| it.host == host)
    }

    /// A warning for a host that should be redirected, and is not.
    pub(crate) fn unredirected(&self, attachments: &Attachments) -> Option<Warning> {
        let rules =
            self.ingress.rules(Visibility::Public).filter(|rule| self.redirects(rule.visibility));
        let host =
            rules.flat_map(|rule| &rule.hosts).find(|host| !self.has_https(host, attachments))?;
        Some(Warning::new(
            "NotRedirected",
            format!("{host} is served over HTTP, since it has no certificate; give it one"),
        ))
    }

    fn parents(
        &self,
        side: Visibility,
        hosts: &[&String],
        is_https_only: bool,
        attachments: &Attachments,
    ) -> Vec<Value> {
        let mut parents = match is_https_only {
            true => self
                .sections(hosts.iter().flat_map(|host| attachments.external.https_listeners(host))),
            false => vec![parent("Gateway", &self.config.of(side).key)],
        };
        for (key, in_set) in self.sets_of(attachments.in_set) {
            if side == Visibility::Public && in_set.iter().any(|it| hosts.contains(&&it.host)) {
                parents.push(parent("ListenerSet", &key));
            }
        }
        parents
    }

    /// Those of the external Gateway's `listeners` that would take our routes, as parents.
    fn sections<'l>(&self, listeners: impl Iterator<Item = &'l Listener>) -> Vec<Value> {
        let section = |name: &String| {
            let mut parent = parent("Gateway", &self.external().key);
            parent["sectionName"] = name.as_str().into();
            parent
        };
        let listeners = listeners.filter(|it| it.admits(&self.ingress.key.namespace));
        BTreeSet::from_iter(listeners.map(|it| &it.name)).into_iter().map(section).collect()
    }

    /// With a `hash`, the rule matches only probes, and gives them that hash.
    pub(super) fn rule(
        &self,
        side: Visibility,
        path: &Path,
        hash: Option<&str>,
        cors: Option<&Value>,
    ) -> Value {
        let (mut matched, mut set) = (path.exact_headers(), path.append_headers.clone());
        if let Some(hash) = hash {
            matched.insert(HASH_HEADER.to_owned(), HASH_WANTED.to_owned());
            set.insert(HASH_HEADER.to_owned(), hash.to_owned());
        }
        let headers = matched
            .iter()
            .rev()
            .map(|(name, value)| json!({"type": "Exact", "name": name, "value": value}));
        let prefix = if path.path.is_empty() { "/" } else { &path.path };
        let matching = object([
            ("path", json!({"type": "PathPrefix", "value": prefix})),
            ("headers", headers.collect()),
        ]);
        let filters = [
            (!set.is_empty()).then(|| setting(&set)),
            (!path.rewrite_host.is_empty()).then(
                || json!({"type": "URLRewrite", "urlRewrite": {"hostname": path.rewrite_host}}),
            ),
            cors.map(|cors| json!({"type": "CORS", "cors": cors})),
        ];
        // A split without traffic is left out only to make room.
        let splits = path.splits.iter().filter(|it| it.percent > 0 || path.splits.len() <= MOST);
        // Some gateways would otherwise end a request after 15 s.
        let timeouts = self.config.of(side).has_request_timeout.then(|| json!({"request": "0s"}));
        object([
            ("matches", vec![matching].into()),
            ("filters", filters.into_iter().flatten().collect()),
            ("backendRefs", splits.map(|split| self.backend_ref(split)).collect()),
            ("timeouts", timeouts.into()),
        ])
    }

    fn backend_ref(&self, split: &Split) -> Value {
        let is_elsewhere = split.service_namespace != self.ingress.key.namespace;
        object([
            ("group", "".into()),
            ("kind", "Service".into()),
            ("namespace", is_elsewhere.then_some(&*split.service_namespace).into()),
            ("name", split.service_name.as_str().into()),
            ("port", port(split, self.references).ok().into()),
            ("weight", split.percent.into()),
            ("filters", vec![setting(&split.append_headers)].into()),
        ])
    }
}

/// The `fields` that are not empty. `json!` would copy each of them, at every level of a route.
fn object<const N: usize>(fields: [(&str, Value); N]) -> Value {
    compact(fields.into_iter().collect())
}

fn parent(kind: &str, key: &ObjectKey) -> Value {
    json!({"group": GROUP, "kind": kind, "namespace": key.namespace, "name": key.name})
}

fn setting(headers: &Strings) -> Value {
    let set = headers.iter().map(|(name, value)| json!({"name": name, "value": value}));
    let mut filter = json!({"type": "RequestHeaderModifier"});
    filter["requestHeaderModifier"] = object([("set", set.collect())]);
    filter
}

fn redirect() -> Value {
    json!({
        "matches": [{"path": {"type": "PathPrefix", "value": "/"}}],
        "filters": [{"type": "RequestRedirect", "requestRedirect": {"scheme": "https", "statusCode": 301}}],
    })
}

/// A certificate's challenge goes to a solver, which knows nothing of Knative.
pub(super) fn answers_probes(prefix: &str) -> bool {
    !prefix.starts_with("/.well-known/acme-challenge/")
}

pub(super) fn probe_path(prefix: &str) -> String {
    format!("{}/healthz", prefix.trim_end_matches('/'))
}

/// One probe for the route, and one more for each listener that is there for it.
fn requests(route: &Route, is_https_only: bool, tls_hosts: &[TlsHost], hash: &str) -> Vec<Request> {
    let general = route
        .paths
        .iter()
        .filter(|path| answers_probes(&path.path))
        .min_by_key(|path| (path.headers.len(), path.path.len()));
    let Some(path) = general else { return Vec::new() };
    let request = |host: &String, needs_https| Request {
        host: host.clone(),
        needs_https,
        path: probe_path(&path.path),
        headers: path.exact_headers(),
        hash: hash.to_owned(),
    };
    let is_its =
        |it: &&TlsHost| route.side == Visibility::Public && route.hosts.contains(&&it.host);
    let mut requests =
        Vec::from_iter(tls_hosts.iter().filter(is_its).map(|it| request(&it.host, true)));
    if !is_https_only || requests.is_empty() {
        requests.extend(route.hosts.last().map(|host| request(host, is_https_only)));
    }
    requests
}
