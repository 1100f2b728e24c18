use mc_runtime::cache::{Meta, Projection};
use serde_json::{Value, json};

use super::listeners::Listener;
use super::*;
use crate::api::Invalid;
use crate::fixtures::{parse, strings};
use crate::referents::TlsSecret;

const LOCAL: &str = "web.app.svc.cluster.local";

fn path(prefix: &str, service: &str) -> Value {
    json!({"path": prefix, "splits": [{"serviceNamespace": "app", "serviceName": service, "servicePort": 80}]})
}

fn rule(visibility: &str, hosts: &[&str], paths: &[Value]) -> Value {
    json!({"visibility": visibility, "hosts": hosts, "http": {"paths": paths}})
}

fn ingress(spec: Value) -> Ingress {
    let (labels, annotations) =
        (strings(&[("app.kubernetes.io/instance", "shop")]), Default::default());
    let (key, spec) = (ObjectKey::new("app", "web"), serde_json::from_value(spec).unwrap());
    Ingress { key, uid: "uid".to_owned(), labels, annotations, spec }.completed().unwrap()
}

fn gateway(listeners: &[(&str, &str, u16)]) -> Gateway {
    let read = |(name, protocol, port): &_| {
        Listener::read(&json!({"name": name, "protocol": protocol, "port": port}), "")
    };
    Gateway { listeners: listeners.iter().map(read).collect(), ..Gateway::default() }
}

fn translated<T>(ingress: &Ingress, look: impl FnOnce(&Translation) -> T) -> T {
    let mut references = References::default();
    let dns_names = Ok(vec!["*.test".to_owned()]);
    let secret = TlsSecret {
        uid: String::new(),
        certificate_uid: String::new(),
        digest: 0,
        size: 0,
        dns_names,
    };
    references.secrets.insert(ObjectKey::new("certs", "wild"), secret);
    look(&Translation { ingress, config: &parse(&[]).unwrap(), references: &references })
}

fn routes_on<'a>(
    translation: &Translation<'a>,
    external: &Gateway,
) -> Result<Vec<Route<'a>>, Invalid> {
    translation.routes(&Attachments { external, tls_hosts: &[], in_set: &[] }, |_, _| true)
}

fn manifests(spec: Value) -> Vec<Value> {
    translated(&ingress(spec), |translation| {
        let routes =
            routes_on(translation, &gateway(&[("web", "HTTP", 80), ("secure", "HTTPS", 443)]));
        routes.unwrap().iter().map(|route| route.child.manifest()).collect()
    })
}

fn each(manifests: &[Value], pointer: &str) -> Value {
    manifests.iter().map(|it| it.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[test]
fn each_rule_is_a_route_on_the_gateway_of_its_side() {
    let paths = [path("", "blue")];
    let rules = [
        rule("ClusterLocal", &[LOCAL, "web.app"], &paths),
        rule("", &["*.web.test"], &paths),
        rule("", &[], &paths),
    ];
    let made = manifests(json!({"rules": rules}));
    assert_eq!(each(&made, "/metadata/name"), json!([LOCAL, "wildcard.web.test"]));
    assert_eq!(
        each(&made, "/spec/parentRefs/0/name"),
        json!(["knative-local-gateway", "knative-gateway"])
    );
    let labels = json!({"networking.internal.knative.dev/ingress": "web", "networking.knative.dev/visibility": ""});
    assert_eq!(made[1]["metadata"]["labels"], labels);
}

#[test]
fn a_rule_beyond_the_apis_limits_is_split_and_loses_nothing() {
    let hosts = Vec::from_iter((10..30).map(|number| format!("h{number}.test")));
    let hosts = Vec::from_iter(hosts.iter().map(String::as_str));
    let paths = Vec::from_iter((0..9).map(|number| path(&format!("/{number}"), "blue")));
    let made = manifests(json!({"rules": [rule("", &hosts, &paths)]}));
    assert_eq!(
        each(&made, "/metadata/name"),
        json!(["h25.test", "h25.test-2", "h29.test", "h29.test-2"])
    );
    let lengths =
        |field| Vec::from_iter(made.iter().map(|it| it["spec"][field].as_array().unwrap().len()));
    assert_eq!([lengths("hostnames"), lengths("rules")], [[16, 16, 4, 4], [16, 2, 16, 2]]);
}

#[test]
fn a_redirect_takes_the_plain_listeners_and_only_public_hosts() {
    let paths = [path("", "blue")];
    let spec = json!({"httpOption": "Redirected", "rules": [rule("", &["a.test"], &paths), rule("ClusterLocal", &[LOCAL], &paths)]});
    let made = manifests(spec.clone());
    assert_eq!(each(&made, "/metadata/name"), json!(["a.test-redirect", "a.test", LOCAL]));
    assert_eq!(each(&made, "/spec/parentRefs/0/sectionName"), json!(["web", "secure", null]));

    // Without HTTPS that takes its routes, or with only another Ingress's, it is served as it is.
    let mut closed = gateway(&[("web", "HTTP", 80)]);
    let only_own = json!({"protocol": "HTTPS", "allowedRoutes": {"namespaces": {"from": "Same"}}});
    let mut borrowed = closed.clone();
    closed.listeners.push(Listener::read(&only_own, "edge"));
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": "app"}});
    let others = json!({"name": "kni-1", "protocol": "HTTPS", "hostname": "*.test", "allowedRoutes": {"namespaces": {"selector": selector}}});
    borrowed.listeners.push(Listener::read(&others, "edge"));
    translated(&ingress(spec), |translation| {
        assert_eq!(routes_on(translation, &borrowed).unwrap().len(), 2);
        let made = Vec::from_iter(
            routes_on(translation, &closed).unwrap().iter().map(|it| it.child.manifest()),
        );
        assert_eq!(each(&made, "/spec/parentRefs/0/sectionName"), json!([null, null]));
        let attachments = Attachments { external: &closed, tls_hosts: &[], in_set: &[] };
        assert!(
            translation
                .unredirected(&attachments)
                .unwrap()
                .message
                .starts_with("a.test is served over HTTP")
        );
    });
}

#[test]
fn a_private_host_gets_no_listener_and_a_grant_elsewhere_no_owner() {
    let paths = [path("", "blue")];
    let tls = json!({"hosts": ["a.test", "b.a.test", LOCAL], "secretNamespace": "certs", "secretName": "wild"});
    let rules = [rule("", &["a.test", "b.a.test"], &paths), rule("ClusterLocal", &[LOCAL], &paths)];
    translated(&ingress(json!({"rules": rules, "tls": [tls]})), |translation| {
        let hosts = translation.tls_hosts().unwrap();
        let brief =
            Vec::from_iter(hosts.iter().map(|it| (it.host.as_str(), it.wildcard.as_deref())));
        assert_eq!(brief, [("b.a.test", None), ("a.test", Some("*.test"))]);
        let [grant] = &translation.grants(&hosts, &hosts[..1])[..] else { panic!() };
        assert!(grant.owner.is_none() && grant.key.namespace == "certs");
        assert_eq!(
            each(grant.body["spec"]["from"].as_array().unwrap(), "/kind"),
            json!(["Gateway", "ListenerSet"])
        );
    });
}

#[test]
fn only_a_new_backend_is_warmed_up() {
    let of = |service| {
        let solver = path("/.well-known/acme-challenge/token", "solver");
        let challenge = Some(solver).filter(|_| service != "blue");
        let paths = Vec::from_iter(challenge.into_iter().chain([path("", service)]));
        json!({"rules": [rule("", &["a.test"], &paths)]})
    };
    let live = manifests(of("blue")).remove(0);
    let whole: LiveRoute = serde_json::from_str(&live.to_string()).unwrap();
    let live = CachedChild::project(
        Meta { namespace: "app".to_owned(), ..Meta::default() },
        serde_json::from_str(&live.to_string()).unwrap(),
    )
    .unwrap();
    let warm_up = |service| {
        translated(&ingress(of(service)), |translation| {
            let desired = routes_on(translation, &Gateway::default()).unwrap().remove(0);
            let mut route = translation.warm_up(&desired, &live)?;
            route.keep_backends_of(&whole);
            Some((route.child.manifest(), route.requests))
        })
    };
    assert!(warm_up("blue").is_none());
    let (route, requests) = warm_up("green").unwrap();
    let rules = route["spec"]["rules"].as_array().unwrap();
    assert_eq!(each(rules, "/backendRefs/0/name"), json!(["green", "blue"]));
    assert_eq!(each(rules, "/matches/0/headers/0/value"), json!(["override", "override"]));
    assert_eq!(
        Vec::from_iter(requests.iter().map(|it| &it.path)),
        [&rules[0]["matches"][0]["path"]["value"]]
    );
}
