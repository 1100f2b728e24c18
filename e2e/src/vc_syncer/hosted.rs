//! A tenant's control plane, as a pod of a super cluster with real nodes.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use serde_json::{Value, json};

use super::objects::{attachment, service};
use crate::cluster::kubeconfig;
use crate::nodes::{NodeCluster, NodeEnv};
use crate::{Authority, Kind, Process, eventually, kinds};

const PORT: u16 = 6443;

const COREFILE: &str = "
.:1053 {
  errors
  kubernetes cluster.local in-addr.arpa {
    pods insecure
  }
}
";

/// An attached tenant, reached at its Service's IP, or else through a forwarded port.
pub(super) struct Hosted {
    pub site: NodeCluster,
    _forwarding: Option<Process>,
}

impl Hosted {
    /// Starts a tenant with the cluster key `name`. `range` is the super cluster's Service range.
    pub(super) async fn start(env: &NodeEnv, name: &str, range: &str) -> Result<Self> {
        let (super_cluster, authority, signing) =
            (&env.sites[0], Authority::new(name)?, rcgen::KeyPair::generate()?);
        let (inside, token) =
            (format!("apiserver-svc.{name}.svc"), format!("{:032x}", fastrand::u128(..)));
        let (caller, config) = (authority.issue(name, &[])?, |address: String| {
            kubeconfig(name, &address, &authority.pem(), &token)
        });
        let [namespace, secret, virtual_cluster] =
            attachment(name, &config(format!("{inside}:{PORT}")));
        let spec = json!({"selector": {"app": "control-plane"}, "ports": [{"port": PORT}]});
        super_cluster
            .apply(&[namespace, secret, service(&format!("{name}/apiserver-svc"), spec)])
            .await?;
        let ip = cluster_ip(super_cluster, name, "apiserver-svc").await?;
        let hosts = ["127.0.0.1", &ip, "kubernetes", &inside];
        let serving = authority.issue("kube-apiserver", &hosts)?;
        let files = json!({
            "ca.crt": authority.pem(), "tls.crt": serving.certificate, "tls.key": serving.key,
            "caller.crt": caller.certificate, "caller.key": caller.key,
            "sa.key": signing.serialize_pem(), "sa.pub": signing.public_key_pem(),
            "tokens.csv": format!("{token},admin,1,system:masters\n"),
            "kubeconfig": config(format!("127.0.0.1:{PORT}")),
        });
        super_cluster
            .apply(&[
                kinds::SECRET.object(&format!("{name}/pki"), json!({"stringData": files})),
                control_plane(env, name, range),
            ])
            .await?;
        super_cluster.await_pods(name, "control-plane", 1).await?;
        super_cluster.apply(&[virtual_cluster]).await?;

        // Forwarding costs a second kubectl for each command.
        let (forwarding, address) = if super_cluster.runs_clients_on_node() {
            (None, SocketAddr::new(ip.parse()?, PORT))
        } else {
            let (process, port) =
                super_cluster.forward(name, "deployment/control-plane", PORT).await?;
            (Some(process), (Ipv4Addr::LOCALHOST, port).into())
        };
        let file = format!("{name}.kubeconfig");
        let file = super_cluster.bed().write(&file, config(address.to_string()))?;
        let site = super_cluster.beside(name, &file);
        eventually("its controllers", async || {
            site.kubectl("-n kube-system get configmap kube-root-ca.crt").await
        })
        .await?;
        let dns = cluster_ip(super_cluster, "kube-system", "kube-dns").await?;
        site.apply(&core_dns(env, &dns)).await?;
        Ok(Self { site, _forwarding: forwarding })
    }
}

async fn cluster_ip(cluster: &NodeCluster, namespace: &str, service: &str) -> Result<String> {
    let output = "--output=jsonpath={.spec.clusterIP}";
    cluster.kubectl(&format!("-n {namespace} get service {service} {output}")).await
}

/// The flags are those that docs/vc-syncer.md lists.
fn control_plane(env: &NodeEnv, name: &str, range: &str) -> Value {
    let container = |program: &str, flags: &str| {
        json!({
            "name": program,
            "image": env.control_plane_image(),
            "command": [format!("/{program}")],
            "args": Vec::from_iter(flags.split_whitespace()),
            "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
            "volumeMounts": [{"name": "pki", "mountPath": "/pki"}, {"name": "scratch", "mountPath": "/tmp"}],
        })
    };
    let mut api_server = container("kube-apiserver", &format!(
        "--etcd-servers=http://127.0.0.1:2379 --feature-gates=WatchList=false --advertise-address=$(POD_IP)
         --service-cluster-ip-range={range} --authorization-mode=RBAC --token-auth-file=/pki/tokens.csv
         --tls-cert-file=/pki/tls.crt --tls-private-key-file=/pki/tls.key
         --service-account-issuer=https://{name}.test --service-account-key-file=/pki/sa.pub
         --service-account-signing-key-file=/pki/sa.key --kubelet-preferred-address-types=InternalIP
         --kubelet-client-certificate=/pki/caller.crt --kubelet-client-key=/pki/caller.key"
    ));
    api_server["startupProbe"] = json!({"httpGet": {"scheme": "HTTPS", "port": PORT, "path": "/readyz"}, "periodSeconds": 1, "failureThreshold": 120});
    // As sidecars they start in order.
    let mut sidecars = [container("etcd", "--data-dir=/tmp/etcd"), api_server];
    sidecars.iter_mut().for_each(|sidecar| sidecar["restartPolicy"] = "Always".into());
    let controllers = container(
        "kube-controller-manager",
        "--kubeconfig=/pki/kubeconfig --leader-elect=false --secure-port=0 --root-ca-file=/pki/ca.crt --controllers=*,-attachdetach,-nodeipam --flex-volume-plugin-dir=/tmp/flex",
    );

    let mut deployment = env.deployment(&format!("{name}/control-plane"), &[], None);
    let pod = &mut deployment["spec"]["template"]["spec"];
    (pod["initContainers"], pod["containers"]) = (json!(sidecars), json!([controllers]));
    pod["volumes"] = json!([{"name": "pki", "secret": {"secretName": "pki"}}, {"name": "scratch", "emptyDir": {"medium": "Memory"}}]);
    deployment
}

/// A stock CoreDNS, which forwards nowhere. As in stock manifests, its Service asks for the same
/// `ip` in every cluster.
fn core_dns(env: &NodeEnv, ip: &str) -> Vec<Value> {
    let mut deployment =
        env.deployment("kube-system/coredns", &["-conf", "/config/Corefile"], Some(1053));
    let pod = &mut deployment["spec"]["template"]["spec"];
    (pod["dnsPolicy"], pod["volumes"]) =
        ("Default".into(), json!([{"name": "config", "configMap": {"name": "coredns"}}]));
    let container = &mut pod["containers"][0];
    (container["image"], container["command"]) =
        (env.control_plane_image().into(), json!(["/coredns"]));
    container["volumeMounts"] = json!([{"name": "config", "mountPath": "/config"}]);
    let view = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "kube-system", "name": "default"}],
    });
    vec![
        Kind("rbac.authorization.k8s.io/v1", "ClusterRoleBinding").object("coredns", view),
        kinds::CONFIG_MAP.object("kube-system/coredns", json!({"data": {"Corefile": COREFILE}})),
        service(
            "kube-system/kube-dns",
            json!({"clusterIP": ip, "selector": {"app": "coredns"}, "ports": [{"port": 53, "targetPort": 1053, "protocol": "UDP"}]}),
        ),
        deployment,
    ]
}
