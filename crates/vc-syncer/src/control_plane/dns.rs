//! CoreDNS. It is a workload of the tenant's, so it goes on answering while the control plane restarts.

use serde_json::{Value, json};

use super::{Settings, restricted};
use crate::conversion::names::SYSTEM;
use crate::manifest;

/// What the Deployment's pods are named after.
pub(crate) const NAME: &str = "coredns";

/// A pod may bind this port without a capability.
const PORT: u16 = 1053;

/// Each manifest after its kind. CoreDNS reads the tenant's CA only once, so a new `ca` restarts it.
pub(crate) fn manifests(settings: &Settings, domain: &str, ca: &str) -> [(&'static str, Value); 6] {
    let labels = json!({"k8s-app": "kube-dns"});
    let local = |name: &str| json!({"namespace": SYSTEM, "name": name, "labels": labels});
    let (role, read) = (json!({"name": "system:coredns"}), ["list", "watch"]);
    let rules = json!([
        {"apiGroups": [""], "resources": ["endpoints", "namespaces", "pods", "services"], "verbs": read},
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": read},
    ]);
    let binding = json!({
        "metadata": role,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role["name"]},
        "subjects": [{"kind": "ServiceAccount", "namespace": SYSTEM, "name": NAME}],
    });
    let ports = [("dns", "UDP"), ("dns-tcp", "TCP")]
        .map(|(name, protocol)| json!({"name": name, "protocol": protocol, "port": 53, "targetPort": PORT}));
    let annotations = json!({"checksum/ca": manifest::hash(&ca.into())});
    let template =
        json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": pod(settings)});
    [
        (
            "Service",
            json!({"metadata": local("kube-dns"), "spec": {"selector": labels, "ports": ports}}),
        ),
        ("ServiceAccount", json!({"metadata": local(NAME)})),
        ("ClusterRole", json!({"metadata": role, "rules": rules})),
        ("ClusterRoleBinding", binding),
        ("ConfigMap", json!({"metadata": local(NAME), "data": {"Corefile": corefile(domain)}})),
        (
            "Deployment",
            json!({"metadata": local(NAME), "spec": {"selector": {"matchLabels": labels}, "template": template}}),
        ),
    ]
}

fn corefile(domain: &str) -> String {
    format!(
        ".:{PORT} {{
    errors
    health
    ready
    kubernetes {domain} in-addr.arpa ip6.arpa {{
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
    }}
    forward . /etc/resolv.conf
    cache 30 . {{
        denial 2500 5
    }}
    reload
    loadbalance
}}
"
    )
}

fn pod(settings: &Settings) -> Value {
    let ready = json!({"port": 8181, "path": "/ready"});
    json!({
        "serviceAccountName": NAME,
        "dnsPolicy": "Default",
        "volumes": [{"name": "config", "configMap": {"name": NAME}}],
        "containers": [{
            "name": NAME,
            "image": settings.image("coredns/coredns", &settings.core_dns_version),
            "command": ["/coredns", "-conf", "/etc/coredns/Corefile"],
            // A quota admits only a container that names what it limits.
            "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "500m", "memory": "170Mi"}},
            "securityContext": restricted(),
            "volumeMounts": [{"name": "config", "mountPath": "/etc/coredns", "readOnly": true}],
            "startupProbe": {"httpGet": ready, "periodSeconds": 1, "failureThreshold": 600},
            "livenessProbe": {"httpGet": {"port": 8080, "path": "/health"}, "timeoutSeconds": 5, "failureThreshold": 6},
        }],
    })
}
