use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{parse, settings, strings};
use crate::referents::ServicePort;

const LOCAL: &str = "web.app.svc.cluster.local";
const PUBLIC_GATEWAY: &str = "knative-serving/knative-ingress-gateway";
const LOCAL_TLS: (&str, &str) = ("cluster-local-domain-tls", "enabled");

/// The stock gateways' Services and one more, a backend, and a Secret of each sort.
fn references() -> References {
    let mut references = References::default();
    let dns_names: [(_, &[&str]); 4] = [
        ("plain", &["a.test"]),
        ("wild", &["*.test"]),
        ("bare", &[]),
        ("dotless", &["*.test", "a"]),
    ];
    for (name, dns_names) in dns_names {
        let dns_names = Ok(dns_names.iter().map(|&name| name.to_owned()).collect());
        let origin = TlsSecret {
            uid: format!("{name}-uid"),
            certificate_uid: String::new(),
            digest: 0,
            size: 0,
            dns_names,
        };
        references.secrets.insert(ObjectKey::new("app", name), origin);
    }
    for (namespace, name, pods) in [
        ("istio-system", "istio-ingressgateway", "ingressgateway"),
        ("istio-system", "knative-local-gateway", "ingressgateway"),
        ("inner", "gateway", "inner"),
        ("app", "web", "none"),
    ] {
        let ports = vec![ServicePort {
            name: "http".to_owned(),
            port: 8080,
            target_port: None,
            protocol: None,
        }];
        let service =
            Service { selector: strings(&[("istio", pods)]), ports, ..Service::default() };
        references.services.insert(ObjectKey::new(namespace, name), service);
    }
    references
}

fn rule(visibility: &str, hosts: &[&str]) -> Value {
    let split = json!({"serviceNamespace": "app", "serviceName": "web", "servicePort": 80});
    json!({"visibility": visibility, "hosts": hosts, "http": {"paths": [{"splits": [split]}]}})
}

fn public(hosts: &[&str]) -> Value {
    rule("ExternalIP", hosts)
}

fn local() -> Value {
    rule("ClusterLocal", &[LOCAL])
}

fn tls(secret: &str, hosts: &[&str]) -> Value {
    json!({"hosts": hosts, "secretName": secret, "secretNamespace": "app"})
}

/// `data` serves as both ConfigMaps.
fn translate(namespace: &str, spec: Value, data: &[(&str, &str)]) -> Result<Children, Invalid> {
    let spec = serde_path_to_error::deserialize(spec)
        .map_err(|error| Invalid::undecodable("spec", error))?;
    let (labels, annotations) = (strings(&[("tier", "gold")]), strings(&[]));
    let ingress = Ingress {
        key: ObjectKey::new(namespace, "web"),
        uid: "uid".to_owned(),
        labels,
        annotations,
        spec,
    }
    .completed()?;
    let config = Config {
        settings: Arc::new(settings()),
        istio: Arc::new(parse(data)?),
        gateway_api: None,
        network: Arc::new(parse(data)?),
    };
    let translation = Translation::new(&ingress, &config);
    // What it does not ask for, it must not need.
    let (needs, mut references) = (translation.needs(), references());
    references.secrets.retain(|key, _| needs.secrets.contains(key));
    references.services.retain(|key, _| needs.services.contains(key));
    let draft = translation.draft(&references)?;
    let (measured, children) = (draft.size(), draft.build());
    // Only the few fields around the routes are not measured.
    let all = children.gateways.iter().chain(&children.virtual_services);
    let built: usize = all.map(|child| json_size(&child.body)).sum();
    assert!((measured..measured + 600).contains(&built), "{measured} for {built}");
    Ok(children)
}

fn children(spec: Value, data: &[(&str, &str)]) -> Children {
    translate("app", spec, data).unwrap()
}

fn spec_of<'a>(children: &'a Children, name: &str) -> &'a Value {
    let mut all = children.virtual_services.iter().chain(&children.gateways);
    all.find(|child| child.key.name == name).map_or(&Value::Null, |child| &child.body["spec"])
}

fn each<'a>(list: &'a Value, pointer: &'a str) -> impl Iterator<Item = &'a Value> {
    list.as_array().into_iter().flatten().filter_map(move |item| item.pointer(pointer))
}

fn all(list: &Value, pointer: &str) -> Value {
    each(list, pointer).cloned().collect()
}

#[test]
fn a_side_without_gateways_gets_no_routes_there() {
    let spec = json!({"rules": [local(), public(&["a.test"])]});
    let made = children(spec.clone(), &[("local-gateways", "[]")]);
    assert_eq!(spec_of(&made, "web-ingress")["hosts"], json!(["a.test"]));
    assert_eq!(
        all(&spec_of(&made, "web-ingress")["http"], "/match/0/gateways/0"),
        json!([PUBLIC_GATEWAY, PUBLIC_GATEWAY])
    );
    assert_eq!(spec_of(&made, "web-mesh")["hosts"], json!([LOCAL]));

    let mesh_only = children(spec, &[("local-gateways", "[]"), ("external-gateways", "[]")]);
    assert!(spec_of(&mesh_only, "web-ingress").is_null() && mesh_only.gateway_refs.is_empty());
}

#[test]
fn an_ingress_past_a_limit_is_refused() {
    let spec = |hosts: usize, paths: usize| {
        let mut rule = public(&[]);
        rule["hosts"] = (0..hosts).map(|host| format!("h{host}.test")).collect();
        rule["http"]["paths"] = vec![rule["http"]["paths"][0].clone(); paths].into();
        json!({"rules": [rule]})
    };
    for (hosts, paths, expected) in [
        (1000, 1, "served"),
        (50, 30, "served"),
        (1001, 1, "spec.rules: has more than 1000 hosts"),
        (500, 30, "spec.rules: would need more than 512 KiB"),
        (1, 2000, "spec.rules: would need more than 512 KiB"),
    ] {
        let outcome = translate("app", spec(hosts, paths), &[]);
        let outcome = outcome.map_or_else(|refusal| refusal.to_string(), |_| "served".to_owned());
        assert!(outcome.starts_with(expected), "{hosts} x {paths}: {outcome}");
    }
}

#[test]
fn tls_without_an_http_option_has_no_plain_server() {
    let made =
        children(json!({"rules": [public(&["a.test"])], "tls": [tls("plain", &["a.test"])]}), &[]);
    assert_eq!(all(&spec_of(&made, "web-3797421420")["servers"], "/port/number"), json!([443]));
    assert_eq!(spec_of(&made, "web-ingress")["gateways"], json!(["app/web-3797421420"]));
}

#[test]
fn cluster_local_tls_goes_to_the_local_gateways_pods() {
    let spec = json!({"rules": [local()], "tls": [tls("plain", &[LOCAL])]});
    assert!(children(spec.clone(), &[]).gateways.is_empty());
    assert_eq!(children(spec.clone(), &[LOCAL_TLS]).gateways[0].key.name, "web-975966116");

    let made = children(spec, &[LOCAL_TLS, ("local-gateway.inner", "gateway.inner.svc")]);
    let gateway = &made.gateways[0].body["spec"];
    assert_eq!(gateway["selector"], json!({"istio": "inner"}));
    assert_eq!(all(&gateway["servers"], "/port/number"), json!([8444]));
    assert_eq!(made.copies[0].child.key, ObjectKey::new("inner", "web-plain-uid"));
}

#[test]
fn a_prefix_gives_way_only_where_it_would_capture_a_later_rule() {
    let authorities = |first, second| {
        let made = children(json!({"rules": [public(&[first]), public(&[second])]}), &[]);
        all(&spec_of(&made, "web-ingress")["http"][0]["match"], "/authority")
    };
    assert_eq!(authorities("a.com", "a.com.au"), json!([{"exact": "a.com"}, {"prefix": "a.com:"}]));
    assert_eq!(authorities("a.com", "b.com"), json!([{"prefix": "a.com"}]));
    assert_eq!(authorities("a.com.au", "a.com"), json!([{"prefix": "a.com.au"}]));
}

#[test]
fn a_named_port_is_resolved() {
    let with_port = |port: &str| {
        let mut rule = local();
        rule["http"]["paths"][0]["splits"][0]["servicePort"] = port.into();
        translate("app", json!({"rules": [rule]}), &[])
    };
    let made = with_port("http").unwrap();
    assert_eq!(
        spec_of(&made, "web-mesh")["http"][1]["route"][0]["destination"]["port"]["number"],
        8080
    );
    let expected = "spec.rules[0].http.paths[0].splits[0].servicePort: the Service app/web has no port named grpc";
    assert_eq!(with_port("grpc").unwrap_err().to_string(), expected);
}

#[test]
fn a_mistake_names_its_field() {
    let mistake = |spec| translate("app", spec, &[]).unwrap_err().to_string();
    assert_eq!(
        mistake(json!({"rules": [{"hosts": ["a.test"]}]})),
        "spec.rules[0]: missing field `http`"
    );
    assert_eq!(mistake(json!({"rules": [public(&[])]})), "spec.rules: none has a host");
    assert_eq!(mistake(json!({})), "spec.rules: there must be at least one");
    assert!(
        mistake(json!({"rules": [rule("Public", &["a.test"])]}))
            .starts_with("spec.rules[0].visibility: unknown variant")
    );
    let spec = json!({"rules": [public(&["a.test"])], "tls": [tls("lost", &["a.test"])]});
    assert_eq!(mistake(spec), "spec.tls[0]: the Secret app/lost does not exist");
}

#[test]
fn a_certificate_whose_names_cannot_be_hosts_is_ordinary() {
    for (secret, gateway) in
        [("bare", "web-3797421420"), ("dotless", "web-3797421420"), ("wild", "wildcard-25ef0f47")]
    {
        let made = children(
            json!({"rules": [public(&["a.test"])], "tls": [tls(secret, &["a.test"])]}),
            &[],
        );
        assert_eq!(Vec::from_iter(made.gateways.iter().map(|made| &made.key.name)), [gateway]);
    }
}

#[test]
fn each_tls_entry_is_served_once_and_a_host_without_one_in_plain() {
    let rules = [public(&["a.test"]), public(&["b.test"]), public(&["c.test", "d.test"])];
    let entries = [tls("bare", &["c.test"]), tls("plain", &["a.test", "b.test"])];
    let made = children(json!({"rules": rules, "tls": entries}), &[]);
    let servers = &spec_of(&made, "web-3797421420")["servers"];
    assert_eq!(all(servers, "/hosts"), json!([["a.test", "b.test"], ["c.test"], ["d.test"]]));
    assert_eq!(all(servers, "/port/name"), json!(["app/web:0", "app/web:1", "http-server"]));
}

#[test]
fn a_cluster_ingress_has_regular_expressions_timeouts_and_retries() {
    let mut rule = rule("", &[LOCAL]);
    rule["http"]["paths"][0]["path"] = "/v[12]/.*".into();
    rule["http"]["paths"][0]["timeout"] = "1m30s".into();
    let made = translate("", json!({"visibility": "ClusterLocal", "rules": [rule]}), &[]).unwrap();
    let keys = Vec::from_iter(made.virtual_services.iter().map(|made| made.key.to_string()));
    assert_eq!(keys, ["knative-serving/web-mesh", "knative-serving/web"]);
    assert_eq!(
        made.virtual_services[0].labels,
        strings(&[("networking.internal.knative.dev/clusteringress", "web")])
    );
    let route = &spec_of(&made, "web")["http"][1];
    assert_eq!(route["match"][0]["gateways"], json!(["knative-serving/knative-local-gateway"]));
    assert_eq!(route["match"][0]["uri"], json!({"regex": "/v[12]/.*"}));
    assert_eq!(
        [&route["timeout"], &route["retries"]],
        [
            &json!("90s"),
            &json!({"attempts": 3, "perTryTimeout": "600s", "retryOn": "connect-failure,refused-stream,unavailable,cancelled,503"})
        ]
    );
}

#[test]
fn export_to_is_opt_in_and_never_hides_routes_from_their_gateways() {
    let exported = |data: &[_]| {
        let made = children(json!({"rules": [local()]}), data);
        json!(["web-mesh", "web-ingress"].map(|name| &spec_of(&made, name)["exportTo"]))
    };
    assert_eq!(exported(&[]), json!([null, null]));
    assert_eq!(
        exported(&[("export-to", "., app, shop")]),
        json!([[".", "shop"], [".", "istio-system", "shop"]])
    );
    assert_eq!(exported(&[("export-to", "*,shop")]), json!([["*"], ["*"]]));
}

/// Whether Istio would route `authority` on a Gateway that `is_there`, by its reference.
fn is_routable(routes: &Value, authority: &str, is_there: impl Fn(&str) -> bool) -> bool {
    let host = authority.split(':').next().unwrap();
    let mut matches = each(&routes["http"], "/match").flat_map(|matches| each(matches, ""));
    each(&routes["hosts"], "").any(|listed| listed == host)
        && matches.any(|matching| {
            let gateways = matching.get("gateways").unwrap_or(&routes["gateways"]);
            let is_prefix = matching["authority"]["prefix"]
                .as_str()
                .is_some_and(|prefix| authority.starts_with(prefix));
            each(gateways, "").any(|gateway| is_there(gateway.as_str().unwrap()))
                && (is_prefix || matching["authority"]["exact"] == authority)
        })
}

/// Several begin with one another.
const HOSTS: [&str; 7] = [
    "web",
    "web.app",
    "web.app.svc.cluster.local",
    "web.app2.svc.cluster.local",
    "web.app.test",
    "web.test",
    "web.test.inner",
];

fn any_config() -> impl Strategy<Value = Vec<(&'static str, &'static str)>> {
    let external = [
        "",
        "[]",
        "[{name: out, namespace: n, service: gateway.inner.svc}]",
        "[{name: out, namespace: n, service: gateway.inner.svc}, {name: out-gold, namespace: n, service: istio-ingressgateway.istio-system.svc, labelSelector: {matchLabels: {tier: gold}}}]",
    ];
    let local = ["", "[]", "[{name: in-local, namespace: n, service: gateway.inner.svc}]"];
    let pick = |key, values: &[&'static str]| {
        prop::sample::select(values.to_vec()).prop_map(move |value| (key, value))
    };
    vec![
        pick("external-gateways", &external),
        pick("local-gateways", &local),
        pick(LOCAL_TLS.0, &["enabled", "disabled"]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_cluster_local_host_is_never_routable_on_a_public_gateway(
        rules in prop::collection::vec((any::<bool>(), subsequence(&HOSTS, 1..3)), 1..4),
        entries in prop::collection::vec((prop::sample::select(&["plain", "wild"]), subsequence(&HOSTS, 1..7)), 0..3),
        option in prop::sample::select(&["", "Enabled", "Redirected"]),
        namespace in prop::sample::select(&["app", ""]),
        data in any_config(),
    ) {
        let visibility = |is_public| if is_public { "ExternalIP" } else { "ClusterLocal" };
        let spec = json!({
            "rules": Vec::from_iter(rules.iter().map(|(is_public, hosts)| rule(visibility(*is_public), hosts))),
            "tls": Vec::from_iter(entries.iter().map(|(secret, hosts)| tls(secret, hosts))),
            "httpOption": option,
        });
        let made = translate(namespace, spec, &data).unwrap();
        // Told from the output alone: the local side's own Gateways have only port 8444.
        let is_local = |gateway: &str| {
            let own = spec_of(&made, gateway.rsplit('/').next().unwrap());
            gateway == "mesh" || gateway.contains("-local") || each(&own["servers"], "/port/number").all(|port| port == 8444) && !own.is_null()
        };
        let hosts = |side| Vec::from_iter(rules.iter().filter(|rule| rule.0 == side).flat_map(|rule| &rule.1).map(|&host| host.to_owned()));
        let (public, private) = (hosts(true), hosts(false));
        let is_public = |authority: &str| made.virtual_services.iter().any(|routes| is_routable(&routes.body["spec"], authority, |gateway| !is_local(gateway)));

        let (public, private) = (expand(&public, "cluster.local"), expand(&private, "cluster.local"));
        for host in private.difference(&public) {
            prop_assert!(!is_public(host) && !is_public(&format!("{host}:80")), "{host} is exposed");
        }
        for host in public.iter().filter(|_| data[0].1 != "[]") {
            prop_assert!(is_public(host) && is_public(&format!("{host}:80")), "{host} is not served");
        }
    }
}
