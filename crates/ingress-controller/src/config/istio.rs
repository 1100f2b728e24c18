//! `config-istio`: the gateways of each side, external and cluster-local.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use mc_core::ObjectKey;
use mc_core::names::{is_dns_label, is_dns_subdomain, is_label_value, is_qualified_name};
use mc_runtime::yaml;
use serde::Deserialize;

use super::{ClusterSettings, Settings, bad_key};
use crate::api::{Invalid, Strings, Visibility};

const EXPORT_TO: &str = "export-to";

#[derive(Debug)]
pub(crate) struct Istio {
    external: Vec<Gateway>,
    local: Vec<Gateway>,
    /// The namespaces that see the VirtualServices. Empty leaves that to Istio.
    pub export_to: BTreeSet<String>,
}

/// A Gateway that the cluster's owner has made, and the Service of its pods.
#[derive(Debug)]
pub(crate) struct Gateway {
    pub key: ObjectKey,
    /// The Service's host, as it was written.
    pub host: String,
    pub service: ObjectKey,
    selector: Option<Selector>,
}

/// How one side is configured.
struct Side {
    list_key: &'static str,
    old_prefix: &'static str,
    stock_gateway: &'static str,
    stock_service: &'static str,
}

const EXTERNAL: Side = Side {
    list_key: "external-gateways",
    old_prefix: "gateway.",
    stock_gateway: "knative-ingress-gateway",
    stock_service: "istio-ingressgateway",
};

const LOCAL: Side = Side {
    list_key: "local-gateways",
    old_prefix: "local-gateway.",
    stock_gateway: "knative-local-gateway",
    stock_service: "knative-local-gateway",
};

/// One entry of a list of gateways. The aliases are there because Go ignores a field name's case.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    #[serde(alias = "Name")]
    name: String,
    #[serde(alias = "Namespace")]
    namespace: String,
    #[serde(alias = "Service")]
    service: String,
    #[serde(rename = "labelSelector", alias = "LabelSelector", alias = "labelselector")]
    selector: Option<LabelSelector>,
}

impl Istio {
    pub(crate) const NAME: &str = "config-istio";

    /// The gateways on one side for an Ingress with `labels`.
    pub(crate) fn selected(&self, side: Visibility, labels: &Strings) -> Vec<&Gateway> {
        let all = if side == Visibility::ClusterLocal { &self.local } else { &self.external };
        let selects =
            |gateway: &&Gateway| gateway.selector.as_ref().is_some_and(|s| s.matches(labels));
        let selected: Vec<_> = all.iter().filter(selects).collect();
        if selected.is_empty() {
            return all.iter().filter(|gateway| gateway.selector.is_none()).collect();
        }
        selected
    }

    pub(crate) fn external(&self) -> &[Gateway] {
        &self.external
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Gateway> {
        self.external.iter().chain(&self.local)
    }
}

impl Settings for Istio {
    fn parse(data: &Strings, settings: &ClusterSettings) -> Result<Self, Invalid> {
        let sides = [EXTERNAL, LOCAL];
        let old = data.keys().find(|key| sides.iter().any(|side| key.starts_with(side.old_prefix)));
        let new = sides.iter().find(|side| data.contains_key(side.list_key));
        if let Some((old, new)) = old.zip(new) {
            let problem =
                format!("cannot stand beside {}; make it an entry of a list", new.list_key);
            return Err(bad_key(old, problem));
        }
        let (external, local) = (EXTERNAL.read(data, settings)?, LOCAL.read(data, settings)?);
        if let Some(both) = local.iter().find(|local| external.iter().any(|e| e.key == local.key)) {
            let problem = format!(
                "the Gateway {} is both external and local, which makes cluster-local hosts \
                 public; give the local side a Gateway of its own",
                both.key
            );
            return Err(Invalid::new("data", problem));
        }
        Ok(Self { external, local, export_to: export_to(data)? })
    }
}

impl Side {
    fn read(&self, data: &Strings, settings: &ClusterSettings) -> Result<Vec<Gateway>, Invalid> {
        if let Some(text) = data.get(self.list_key).filter(|text| !text.trim().is_empty()) {
            return list(text).map_err(|problem| bad_key(self.list_key, problem));
        }
        let mut gateways = Vec::new();
        for (key, service) in data {
            let Some(name) = key.strip_prefix(self.old_prefix).filter(|name| !name.is_empty())
            else {
                continue;
            };
            if key == "local-gateway.mesh" {
                return Err(bad_key(key, r#"is retired; write local-gateways: "[]" instead"#));
            }
            let (namespace, name) = name.split_once('.').unwrap_or((&settings.namespace, name));
            let gateway = Gateway::new(ObjectKey::new(namespace, name), service, None);
            gateways.push(gateway.map_err(|problem| bad_key(key, problem))?);
        }
        if gateways.is_empty() {
            gateways.push(Gateway {
                key: ObjectKey::new(&settings.namespace, self.stock_gateway),
                host: settings.service_host("istio-system", self.stock_service),
                service: ObjectKey::new("istio-system", self.stock_service),
                selector: None,
            });
        }
        Ok(gateways)
    }
}

impl Gateway {
    fn new(key: ObjectKey, host: &str, selector: Option<LabelSelector>) -> Result<Self, String> {
        for (field, value) in [("name", &key.name), ("namespace", &key.namespace)] {
            if !is_dns_subdomain(value) {
                return Err(format!("{field} must be the Gateway's {field}, not {value:?}"));
            }
        }
        let is_legal = is_dns_subdomain(host.strip_suffix('.').unwrap_or(host));
        let (true, [name, namespace, _]) = (is_legal, &host.splitn(3, '.').collect::<Vec<_>>()[..])
        else {
            return Err(format!("service must be a host such as NAME.NAMESPACE.svc, not {host:?}"));
        };
        let selector = selector.map(checked).transpose();
        let selector = selector.map_err(|problem| format!("labelSelector: {problem}"))?;
        Ok(Self {
            key,
            host: host.to_owned(),
            service: ObjectKey::new(*namespace, *name),
            selector,
        })
    }
}

fn list(text: &str) -> Result<Vec<Gateway>, String> {
    let entries: Option<Vec<Entry>> = yaml::document(text)
        .map_err(|error| format!("expected a list of name, namespace and service: {error}"))?;
    let read = |(entry, number): (Entry, u32)| {
        Gateway::new(ObjectKey::new(entry.namespace, entry.name), &entry.service, entry.selector)
            .map_err(|problem| format!("entry {number}: {problem}"))
    };
    let gateways: Vec<_> =
        entries.into_iter().flatten().zip(1..).map(read).collect::<Result<_, _>>()?;
    match gateways.iter().filter(|gateway| gateway.selector.is_none()).count() {
        defaults if defaults == 1 || gateways.is_empty() => Ok(gateways),
        defaults => Err(format!("exactly one entry must have no labelSelector, not {defaults}")),
    }
}

/// Validates a selector. kube checks only the operators, and no API server ever sees this selector.
fn checked(selector: LabelSelector) -> Result<Selector, String> {
    let labels = selector.match_labels.iter().flatten();
    let mut terms: Vec<_> = labels.map(|(key, value)| (key, std::slice::from_ref(value))).collect();
    for expression in selector.match_expressions.iter().flatten() {
        let values = expression.values.as_deref().unwrap_or_default();
        if matches!(&*expression.operator, "In" | "NotIn") && values.is_empty() {
            return Err(format!("{} needs values", expression.operator));
        }
        terms.push((&expression.key, values));
    }
    for (key, values) in terms {
        if !is_qualified_name(key)
            || !values.iter().all(|value| value.is_empty() || is_label_value(value))
        {
            return Err(format!("{key:?} with {values:?} is no legal label"));
        }
    }
    Selector::try_from(selector).map_err(|error| error.to_string())
}

fn export_to(data: &Strings) -> Result<BTreeSet<String>, Invalid> {
    let names = data.get(EXPORT_TO).into_iter().flat_map(|list| list.split([',', ' ', '\r', '\n']));
    let names: BTreeSet<_> = names.filter(|name| !name.is_empty()).map(str::to_owned).collect();
    match names.iter().find(|name| !matches!(name.as_str(), "." | "*") && !is_dns_label(name)) {
        Some(name) => Err(bad_key(EXPORT_TO, format!("expected namespaces, . or *, not {name:?}"))),
        None => Ok(names),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{parse, strings};

    /// Each side's gateways for an Ingress with `labels`.
    fn sides(data: &[(&str, &str)], labels: &[(&str, &str)]) -> [String; 2] {
        let istio = parse::<Istio>(data).unwrap();
        [Visibility::Public, Visibility::ClusterLocal].map(|side| {
            let gateways = istio.selected(side, &strings(labels)).into_iter();
            gateways.map(|g| format!("{}>{}", g.key, g.service)).collect::<Vec<_>>().join(" ")
        })
    }

    const STOCK: [&str; 2] = [
        "knative-serving/knative-ingress-gateway>istio-system/istio-ingressgateway",
        "knative-serving/knative-local-gateway>istio-system/knative-local-gateway",
    ];

    #[test]
    fn absent_and_blank_mean_the_stock_gateways_and_an_empty_list_none() {
        assert_eq!(sides(&[("enable-virtualservice-status", "true")], &[]), STOCK);
        assert_eq!(
            sides(&[("external-gateways", " \n"), ("local-gateways", "[]")], &[]),
            [STOCK[0], ""]
        );
    }

    #[test]
    fn old_keys_are_split_at_the_first_dot_and_sorted() {
        let data = [("gateway.z", "z.edge.svc."), ("gateway.edge.a.b", "a.edge.svc.cluster.local")];
        assert_eq!(sides(&data, &[]), ["edge/a.b>edge/a knative-serving/z>edge/z", STOCK[1]]);
    }

    #[test]
    fn matching_selectors_replace_the_default() {
        let list = "- {name: all, namespace: n, service: all.n.svc}\r
- name: gold\r
  namespace: n\r
  service: gold.n.svc\r
  labelSelector: {matchLabels: {gold: true}}\r
- Name: tiered\r
  Namespace: n\r
  Service: tiered.n.svc\r
  labelSelector: {matchExpressions: [{key: tier, operator: Exists}]}";
        let external = |labels| sides(&[("external-gateways", list)], labels)[0].clone();
        assert_eq!(external(&[("gold", "false")]), "n/all>n/all");
        assert_eq!(external(&[("gold", "true"), ("tier", "")]), "n/gold>n/gold n/tiered>n/tiered");
    }

    #[test]
    fn a_mistake_is_named_with_its_key() {
        let entry = |more: &str| {
            format!(
                "[{{name: a, namespace: n, service: a.n.svc}}, {{name: b, namespace: n, {more}}}]"
            )
        };
        let selecting =
            |selector: &str| entry(&format!("service: b.n.svc, labelSelector: {selector}"));
        for (key, value, expected) in [
            ("local-gateways", "name: a".to_owned(), "expected a list"),
            (
                "local-gateways",
                entry("service: b.n.svc"),
                "exactly one entry must have no labelSelector, not 2",
            ),
            ("local-gateways", entry("service: b.n"), "entry 2: service must be a host"),
            (
                "local-gateways",
                "[{name: a, service: a.n.svc}]".to_owned(),
                "entry 1: namespace must be",
            ),
            ("local-gateways", selecting("{matchLabels: {a b: c}}"), "no legal label"),
            (
                "local-gateways",
                selecting("{matchExpressions: [{key: a, operator: In}]}"),
                "In needs values",
            ),
            (
                "local-gateways",
                selecting("{matchExpressions: [{key: a, operator: Is}]}"),
                "entry 2: labelSelector",
            ),
            ("gateway.a", "A_.n.svc".to_owned(), "service must be a host"),
            ("local-gateway.mesh", "mesh".to_owned(), "is retired"),
            ("export-to", "a, B".to_owned(), r#"not "B""#),
        ] {
            let error = parse::<Istio>(&[(key, &value)]).unwrap_err();
            assert!(
                error.field == format!("data.{key}") && error.problem.contains(expected),
                "{error}"
            );
        }
        let refusal = |data: &[_]| parse::<Istio>(data).unwrap_err().problem;
        assert!(refusal(&[("gateway.a", "a.n.svc"), ("local-gateways", "")]).contains("beside"));
        assert!(refusal(&[("local-gateway.knative-ingress-gateway", "a.n.svc")]).contains("both"));
    }

    #[test]
    fn fuzz_the_gateways() {
        let list = "- {name: all, namespace: n, service: all.n.svc}\n- name: gold\n  namespace: n\n  service: gold.n.svc\n  labelSelector: {matchLabels: {a: b}, matchExpressions: [{key: c, operator: In, values: [d]}]}";
        let samples = [
            &format!("external-gateways={list}"),
            "gateway.n.a=a.n.svc.cluster.local",
            "export-to=., a",
        ];
        mc_fuzz::text(&samples, |entry| {
            let Ok(istio) = parse::<Istio>(&Vec::from_iter(entry.split_once('='))) else {
                return false;
            };
            for Gateway { key, service, .. } in istio.all() {
                let names = [&key.namespace, &key.name, &service.namespace, &service.name];
                assert!(names.iter().all(|name| is_dns_subdomain(name)), "{names:?}");
            }
            true
        });
    }

    #[test]
    fn a_list_that_blows_up_is_refused() {
        for bomb in mc_fuzz::alias_bombs() {
            let list = format!("- {}", bomb.replace('\n', "\n  "));
            assert!(
                parse::<Istio>(&[("local-gateways", &list)])
                    .unwrap_err()
                    .problem
                    .contains("aliases")
            );
        }
    }
}
