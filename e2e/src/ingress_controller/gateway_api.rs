//! The Gateway API's objects, and Traefik as their real implementation.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::Result;
use futures::future::try_join_all;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::process::Command;

use super::objects::{self, CLASS, loopback_slice, schemaless};
use super::{Knative, SYSTEM, http};
use crate::programs::{Program, find};
use crate::{Cluster, Kind, Process, documents, free_port, kinds, upstream};

const VERSION: &str = "gateway.networking.k8s.io/v1";

/// The Gateway API's Gateway, not Istio's.
pub const GATEWAY: Kind = Kind(VERSION, "Gateway");
/// HTTPRoute.
pub const ROUTE: Kind = Kind(VERSION, "HTTPRoute");
/// ReferenceGrant.
pub const GRANT: Kind = Kind(VERSION, "ReferenceGrant");
/// ListenerSet.
pub const LISTENER_SET: Kind = Kind(VERSION, "ListenerSet");
const GATEWAY_CLASS: Kind = Kind(VERSION, "GatewayClass");

/// The variable that names a binary of net-gateway-api's controller.
pub const ADAPTER: &str = "UPSTREAM_NET_GATEWAY_API";

pub(super) const CLASS_NAME: &str = "gateway-api.ingress.networking.knative.dev";

/// The Gateway for public hosts.
pub const EXTERNAL: &str = "edge/external";

/// Traefik starts only once it has all of these.
const KINDS: [&str; 8] = [
    "BackendTLSPolicy",
    "GatewayClass",
    "Gateway",
    "GRPCRoute",
    "HTTPRoute",
    "ListenerSet",
    "ReferenceGrant",
    "TLSRoute",
];

/// The Gateway API's CRDs: upstream's files if `UPSTREAM_DATA` is set, or else schemaless ones.
pub fn crds() -> Result<Vec<Value>> {
    let crd = |name| {
        let kind = Kind(VERSION, name);
        let file = format!("gateway.networking.k8s.io_{}.yaml", kind.resource().plural);
        if let Ok(path) = upstream::file("gateway-api", &file) {
            return Ok(documents(&path)?.remove(0));
        }
        let mut crd = schemaless(kind);
        crd["metadata"]["annotations"] = json!({"api-approved.kubernetes.io": "unapproved"});
        let mut older = crd["spec"]["versions"][0].clone();
        (older["name"], older["storage"]) = ("v1beta1".into(), false.into());
        crd["spec"]["versions"] = json!([crd["spec"]["versions"][0], older]);
        if name == GATEWAY_CLASS.1 {
            crd["spec"]["scope"] = "Cluster".into();
        }
        Ok(crd)
    };
    KINDS.into_iter().map(crd).collect()
}

/// Installs [`crds`].
pub async fn add_crds(cluster: &Cluster) -> Result<()> {
    try_join_all(crds()?.iter().map(|crd| cluster.add_crd(crd))).await.map(drop)
}

/// The Ingress `app/<name>` of the Gateway API's class.
pub fn ingress(name: &str, spec: &Value) -> Value {
    let mut ingress = objects::ingress(name, spec);
    ingress["metadata"]["annotations"][CLASS] = CLASS_NAME.into();
    ingress
}

/// The command that runs the adapter's `program`.
pub fn adapter(knative: &Knative, program: &Path) -> Command {
    let mut command = knative.bed.command(program);
    command.arg("--kubeconfig").arg(knative.kubeconfig());
    command.env("SYSTEM_NAMESPACE", SYSTEM).env("KUBERNETES_MIN_VERSION", "1.30.0");
    command
}

/// The ports of Traefik's entry points. A listener must have one of them.
#[derive(Clone, Copy)]
pub struct Ports {
    /// For HTTP from outside.
    pub public: u16,
    /// For HTTPS from outside.
    pub secure: u16,
    /// For HTTP from within the cluster.
    pub local: u16,
}

impl Ports {
    /// Ports that nothing listens on.
    pub fn free() -> Result<Self> {
        Ok(Self { public: free_port()?, secure: free_port()?, local: free_port()? })
    }

    /// Traefik's GatewayClass, and in `namespace` the Gateways `external` and `local`, each with a
    /// Service of its name that has the `selector`.
    pub fn objects(self, namespace: &str, selector: &Value) -> Vec<Value> {
        let class = json!({"spec": {"controllerName": "traefik.io/gateway-controller"}});
        let mut objects = vec![GATEWAY_CLASS.object("traefik", class)];
        for (name, ports) in self.of_services() {
            let key = &format!("{namespace}/{name}");
            let from_all = json!({"namespaces": {"from": "All"}});
            let listener = json!({"name": "http", "protocol": "HTTP", "port": ports[0].1, "allowedRoutes": from_all});
            objects.push(GATEWAY.object(
                key,
                json!({"spec": {"gatewayClassName": "traefik", "listeners": [listener]}}),
            ));
            let port =
                |((name, target), port)| json!({"name": name, "port": port, "targetPort": target});
            let ports = Vec::from_iter(ports.into_iter().zip([80, 443]).map(port));
            objects.push(
                kinds::SERVICE.object(key, json!({"spec": {"selector": selector, "ports": ports}})),
            );
        }
        objects
    }

    /// The data of `config-gateway` for those objects. `more` are further fields of both entries.
    pub fn config(self, namespace: &str, more: &str) -> Value {
        let entry = |name, port| {
            format!(
                "[{{class: traefik, gateway: {namespace}/{name}, service: {namespace}/{name}, {port}{more}}}]"
            )
        };
        let secure = format!("https-port: {}, ", self.secure);
        json!({"external-gateways": entry("external", &*secure), "local-gateways": entry("local", "")})
    }

    /// Traefik's flags, to listen on `ip`.
    pub fn flags(self, ip: Ipv4Addr) -> Vec<String> {
        let entry_points =
            [("public", self.public), ("secure", self.secure), ("local", self.local)];
        let addresses =
            entry_points.map(|(name, port)| format!("--entrypoints.{name}.address={ip}:{port}"));
        let others = [
            "--providers.kubernetesgateway",
            "--providers.providersthrottleduration=100ms",
            "--global.checknewversion=false",
            "--global.sendanonymoususage=false",
        ];
        addresses.into_iter().chain(others.map(str::to_owned)).collect()
    }

    fn of_services(self) -> [(&'static str, Vec<(&'static str, u16)>); 2] {
        [
            ("external", vec![("http", self.public), ("https", self.secure)]),
            ("local", vec![("http", self.local)]),
        ]
    }
}

/// A Traefik process that plays a gateway pod, on a loopback address of its own.
pub struct Traefik {
    /// It ends when this is dropped.
    pub process: Process,
    /// The ports that it listens on.
    pub ports: Ports,
    ip: Ipv4Addr,
    flags: Vec<String>,
}

impl Knative {
    /// Makes Traefik's Gateways in the namespace `edge`, and names them in `config-gateway`.
    pub async fn add_gateways(&self) -> Result<Ports> {
        let ports = Ports::free()?;
        self.add_namespace("edge").await?;
        for object in ports.objects("edge", &json!({})) {
            self.apply(&object).await?;
        }
        self.configure("config-gateway", ports.config("edge", "")).await.map(|()| ports)
    }

    /// Makes what only the adapter needs: ConfigMaps, and Endpoints for a gateway pod on loopback.
    pub async fn prepare_for_adapter(&self, ports: Ports) -> Result<()> {
        for name in ["config-network", "config-logging", "config-observability"] {
            self.configure(name, json!({})).await?;
        }
        for (service, ports) in ports.of_services() {
            let ports = Vec::from_iter(
                ports.iter().map(|(name, port)| json!({"name": name, "port": port})),
            );
            let subset = json!({"addresses": [{"ip": Ipv4Addr::LOCALHOST}], "ports": ports});
            // An API server refuses that address.
            self.store(
                &Kind("v1", "Endpoints")
                    .object(&format!("edge/{service}"), json!({"subsets": [subset]})),
            )
            .await?;
        }
        Ok(())
    }

    /// Starts the pod `traefik-<number>` on `127.0.0.<number>`, behind both Gateways' Services.
    pub async fn add_traefik(
        &self,
        ports: Ports,
        number: u8,
        more_flags: &[&str],
    ) -> Result<Traefik> {
        let (pod, ip) = (format!("traefik-{number}"), Ipv4Addr::new(127, 0, 0, number));
        let mut flags = ports.flags(ip);
        flags.extend(more_flags.iter().map(ToString::to_string));
        let process = start_traefik(self, &flags, (ip, ports.local).into()).await?;
        for (service, ports) in ports.of_services() {
            let mut slice = loopback_slice(&format!("edge/{service}"), &pod, &ports);
            slice["endpoints"][0]["addresses"] = json!([ip]);
            self.apply(&slice).await?;
        }
        Ok(Traefik { process, ports, ip, flags })
    }
}

async fn start_traefik(
    cluster: &Cluster,
    flags: &[String],
    address: SocketAddr,
) -> Result<Process> {
    let mut command = cluster.bed.command(&find(Program::Traefik)?);
    command.env("KUBECONFIG", cluster.kubeconfig()).args(flags);
    let process = cluster.bed.spawn("traefik", &mut command)?;
    process.await_start(async || Ok(TcpStream::connect(address).await.map(drop)?)).await?;
    Ok(process)
}

impl Traefik {
    /// Replaces the process with a new one.
    pub(super) async fn restart(&mut self, cluster: &Cluster) -> Result<()> {
        self.process.signal(Signal::KILL)?;
        self.process.exit_code().await?;
        self.process = start_traefik(cluster, &self.flags, self.address(self.ports.local)).await?;
        Ok(())
    }

    /// Where it listens on `port`.
    pub fn address(&self, port: u16) -> SocketAddr {
        (self.ip, port).into()
    }

    /// The answer to a request from outside.
    pub async fn send(&self, request: http::Request) -> Result<http::Response> {
        http::send(self.address(self.ports.public), request).await
    }

    /// The [outcome](http::outcome) of a GET from outside.
    pub async fn public(&self, url: &str) -> Result<String> {
        http::outcome(self.send(http::get(url, &[])?).await?).await
    }

    /// The outcome of a GET from within the cluster.
    pub async fn local(&self, url: &str) -> Result<String> {
        http::outcome(http::send(self.address(self.ports.local), http::get(url, &[])?).await?).await
    }

    /// The outcome of a GET over HTTPS, which must be answered with the certificate in `secret`.
    pub async fn secure(&self, secret: &Value, url: &str) -> Result<String> {
        let address = self.address(self.ports.secure);
        http::outcome(http::send_securely(address, secret, http::get(url, &[])?).await?).await
    }
}
