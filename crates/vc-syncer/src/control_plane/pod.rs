//! The pod of a control plane. etcd listens only on the pod's own loopback, so no network policy is
//! needed to keep other pods from it.

use serde_json::{Value, json};

use super::versions::Versions;
use super::{CLAIM, PKI, Settings, restricted};
use crate::json::Json;

pub(crate) const API_PORT: u16 = 6443;
pub(crate) const ETCD_PORT: u16 = 2379;

/// The file of the PKI Secret with which the controller manager reaches the API server.
pub(super) const CONTROLLERS_KUBECONFIG: &str = "controller-manager.conf";

const ETCD: &str = "
    --name=etcd --data-dir=/var/lib/etcd/data
    --listen-client-urls=https://127.0.0.1:2379 --advertise-client-urls=https://127.0.0.1:2379
    --cert-file=/pki/etcd.crt --key-file=/pki/etcd.key
    --client-cert-auth --trusted-ca-file=/pki/etcd.crt
    --listen-peer-urls=https://127.0.0.1:2380 --initial-advertise-peer-urls=https://127.0.0.1:2380
    --initial-cluster=etcd=https://127.0.0.1:2380
    --peer-cert-file=/pki/etcd.crt --peer-key-file=/pki/etcd.key
    --peer-client-cert-auth --peer-trusted-ca-file=/pki/etcd.crt
    --snapshot-count=10000";

const API_SERVER: &str = "
    --advertise-address=$(POD_IP) --authorization-mode=RBAC --allow-privileged --profiling=false
    --etcd-servers=https://127.0.0.1:2379 --etcd-cafile=/pki/etcd.crt
    --etcd-certfile=/pki/etcd.crt --etcd-keyfile=/pki/etcd.key
    --tls-cert-file=/pki/apiserver.crt --tls-private-key-file=/pki/apiserver.key
    --client-ca-file=/pki/ca.crt
    --service-account-issuer=https://kubernetes.default.svc.cluster.local
    --service-account-key-file=/pki/sa.pub --service-account-signing-key-file=/pki/sa.key
    --kubelet-preferred-address-types=InternalIP
    --kubelet-client-certificate=/pki/kubelet-client.crt --kubelet-client-key=/pki/kubelet-client.key
    --proxy-client-cert-file=/pki/front-proxy.crt --proxy-client-key-file=/pki/front-proxy.key
    --requestheader-client-ca-file=/pki/front-proxy.crt
    --requestheader-allowed-names=front-proxy-client
    --requestheader-username-headers=X-Remote-User --requestheader-group-headers=X-Remote-Group
    --requestheader-extra-headers-prefix=X-Remote-Extra-
    --shutdown-send-retry-after --shutdown-watch-termination-grace-period=1s";

const CONTROLLER_MANAGER: &str = "
    --kubeconfig=/pki/controller-manager.conf --leader-elect=false --secure-port=0
    --controllers=*,-attachdetach,-nodeipam --use-service-account-credentials
    --root-ca-file=/pki/ca.crt --service-account-private-key-file=/pki/sa.key
    --cluster-signing-cert-file=/pki/ca.crt --cluster-signing-key-file=/pki/ca.key
    --kube-api-qps=100 --kube-api-burst=200 --flex-volume-plugin-dir=/tmp/flex";

pub(super) struct Pod<'a> {
    pub settings: &'a Settings,
    pub versions: &'a Versions,
    pub service_cidr: &'a str,
    pub api_server_args: &'a [String],
    /// During a restore nothing but etcd runs, so that nobody sees half of the data.
    pub has_only_etcd: bool,
}

impl Pod<'_> {
    pub(super) fn spec(&self) -> Value {
        let Settings { node_selector, tolerations, priority_class_name, .. } = self.settings;
        let mut spec = json!({
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": {"fsGroup": 65532, "fsGroupChangePolicy": "OnRootMismatch"},
            "nodeSelector": node_selector,
            "tolerations": tolerations,
            "priorityClassName": priority_class_name,
            "volumes": [
                {"name": "pki", "secret": {"secretName": PKI, "defaultMode": 0o440}},
                {"name": "data", "persistentVolumeClaim": {"claimName": CLAIM}},
                {"name": "tmp", "emptyDir": {"medium": "Memory", "sizeLimit": "16Mi"}},
            ],
        });
        if self.has_only_etcd {
            spec.set("containers", [self.etcd()]);
            return spec;
        }
        // As sidecars they start in this order, and stop in the reverse.
        let mut sidecars = [self.etcd(), self.api_server()];
        sidecars.iter_mut().for_each(|sidecar| sidecar.set("restartPolicy", "Always"));
        spec.set("initContainers", sidecars);
        let mut controllers = self.container(
            "kube-controller-manager",
            &self.versions.kubernetes,
            CONTROLLER_MANAGER,
        );
        push(&mut controllers, "volumeMounts", [json!({"name": "tmp", "mountPath": "/tmp"})]);
        spec.set("containers", [controllers]);
        spec
    }

    fn etcd(&self) -> Value {
        let mut etcd = self.container("etcd", &self.versions.etcd, ETCD);
        push(&mut etcd, "volumeMounts", [json!({"name": "data", "mountPath": "/var/lib/etcd"})]);
        etcd
    }

    fn api_server(&self) -> Value {
        let mut server = self.container("kube-apiserver", &self.versions.kubernetes, API_SERVER);
        let range = format!("--service-cluster-ip-range={}", self.service_cidr);
        let more =
            [&range].into_iter().chain(&self.settings.api_server_args).chain(self.api_server_args);
        push(&mut server, "args", more.map(|arg| json!(arg)));
        let ip =
            json!({"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}});
        push(&mut server, "env", [ip]);
        server.set("ports", [json!({"name": "https", "containerPort": API_PORT})]);
        for (probe, path, period, failures) in [
            ("startupProbe", "/readyz", 1, 300),
            ("readinessProbe", "/readyz", 5, 6),
            ("livenessProbe", "/livez?exclude=etcd", 10, 12),
        ] {
            let get = json!({"scheme": "HTTPS", "port": API_PORT, "path": path});
            let timing = json!({"httpGet": get, "periodSeconds": period, "failureThreshold": failures, "timeoutSeconds": 10});
            server.set(probe, timing);
        }
        server
    }

    fn container(&self, program: &str, tag: &str, flags: &str) -> Value {
        let limit = json!({"resourceFieldRef": {"resource": "limits.memory"}});
        json!({
            "name": program,
            "image": self.settings.image(program, tag),
            "command": [program],
            "args": Vec::from_iter(flags.split_whitespace()),
            "env": [{"name": "GOMEMLIMIT", "valueFrom": limit}],
            "resources": self.settings.resources.get(program),
            "securityContext": restricted(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "pki", "mountPath": "/pki", "readOnly": true}],
        })
    }
}

fn push(container: &mut Value, list: &str, more: impl IntoIterator<Item = Value>) {
    let all = Vec::from_iter(container.items(list).iter().cloned().chain(more));
    container.set(list, all);
}
