//! ResourceExports and ResourceImports: what each is about, and what it carries.

use k8s_openapi::jiff::Timestamp;
use mc_core::names::{is_dns_label, is_dns_subdomain};
use mc_runtime::cache::Meta;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::cluster_info::ClusterInfo;
use crate::condition::{ClusterStatus, Condition};
use crate::service::ServiceSpec;
use crate::subsets::{Common, Subset, Subsets};
use crate::{LAST_LABEL_ID, label};

/// The finalizers that keep an export until the leader has removed it from its import. Antrea up to
/// 2.1.0 knows only the second.
pub const FINALIZERS: [&str; 2] =
    ["resourceexport.antrea.io/finalizer", "resourceexport.finalizers.antrea.io"];

/// The label on an export that holds the exporting member's ID.
pub const SOURCE_CLUSTER: &str = "sourceClusterID";

/// The prefix of the names of imported Services and policies.
pub const IMPORT_PREFIX: &str = "antrea-mc-";

/// In an import's status, the reason of a member whose heartbeat has stopped.
pub const SILENT: &str = "HeartbeatStopped";

/// A kind of export or import.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ResourceKind {
    /// A Service's ports and settings.
    Service,
    /// A Service's addresses.
    Endpoints,
    /// A member's gateway and networks.
    ClusterInfo,
    /// A [label].
    LabelIdentity,
    /// An Antrea ClusterNetworkPolicy.
    Policy,
}

/// What an export or import is about. Two subjects can map to the same object name, as
/// `a/b-c` and `a-b/c` do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    /// Its kind.
    pub resource_kind: ResourceKind,
    /// `spec.namespace`.
    pub namespace: String,
    /// `spec.name`.
    pub name: String,
}

/// The content of an export or import, validated enough to be safe to pass to Antrea.
#[derive(Clone, Debug, PartialEq)]
pub enum Payload {
    /// A Service's ports and settings.
    Service(Box<ServiceSpec>),
    /// A Service's addresses.
    Endpoints(Subsets),
    /// A member's gateway and networks.
    ClusterInfo(Box<ClusterInfo>),
    /// A label, and in an import its ID.
    Label(String, u32),
    /// A policy's spec.
    Policy(Value),
}

/// A ResourceExport or a ResourceImport.
#[derive(Clone, Debug, PartialEq)]
pub struct ExchangeResource {
    /// `metadata.name`.
    pub name: String,
    /// `metadata.creationTimestamp`.
    pub created: Option<Timestamp>,
    /// Whether it is being deleted.
    pub is_deleting: bool,
    /// Its finalizers.
    pub finalizers: Vec<String>,
    /// The member that an export is from. Empty for a policy, and in an import.
    pub cluster: String,
    /// What it is about. `None` if `spec.kind` is not one that we support.
    pub subject: Option<Subject>,
    /// What it carries, or what is wrong with that.
    pub payload: Result<Payload, String>,
    /// On an export: the conditions in which the leader reports the outcome.
    pub conditions: Vec<Condition>,
    /// On a label's export: the ID that the member last had for the label.
    pub last_id: Option<u32>,
    /// On an import: the members whose exports it is built from.
    pub sources: Vec<ClusterStatus>,
}

/// The fields that a cache decodes of an export or import. The payload stays raw JSON, so that a
/// malformed one does not make the whole object undecodable.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Body {
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    /// A string in an export, and a list in an import.
    #[serde(rename = "clusterID")]
    cluster: Value,
    kind: String,
    namespace: String,
    name: String,
    #[serde(alias = "serviceImport")]
    service: Value,
    endpoints: Option<Box<RawValue>>,
    #[serde(alias = "clusterinfo")]
    cluster_info: Value,
    label_identity: Value,
    #[serde(alias = "clusternetworkpolicy")]
    cluster_network_policy: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    cluster_statuses: Vec<ClusterStatus>,
}

#[derive(Deserialize)]
struct Endpoints {
    subsets: Option<Vec<Subset>>,
}

impl Body {
    /// For a Service's export, its ports as raw JSON.
    pub fn service_ports(&self) -> &Value {
        &self.spec.service["serviceSpec"]["ports"]
    }
}

impl ResourceKind {
    const ALL: [Self; 5] =
        [Self::Service, Self::Endpoints, Self::ClusterInfo, Self::LabelIdentity, Self::Policy];

    /// `spec.kind` in an export, and its label `sourceKind`.
    pub fn exported_as(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::Endpoints => "Endpoints",
            Self::ClusterInfo => "ClusterInfo",
            Self::LabelIdentity => "LabelIdentity",
            Self::Policy => "AntreaClusterNetworkPolicy",
        }
    }

    /// `spec.kind` in an import.
    pub fn imported_as(self) -> &'static str {
        if self == Self::Service { "ServiceImport" } else { self.exported_as() }
    }
}

impl Subject {
    /// For a Service, its Endpoints or a policy: the name of the import. A member's export has the
    /// same name, prefixed with the member's ID and a dash.
    pub fn import_name(&self) -> String {
        let name = format!("{}-{}", self.name, self.resource_kind.exported_as().to_lowercase());
        if self.namespace.is_empty() { name } else { format!("{}-{name}", self.namespace) }
    }
}

impl ExchangeResource {
    /// Builds the projection. It never fails: a malformed payload becomes an error in `payload`.
    pub fn new(meta: Meta, Body { mut spec, status }: Body) -> Self {
        let resource_kind = ResourceKind::ALL.into_iter().find(|resource_kind| {
            [resource_kind.exported_as(), resource_kind.imported_as()].contains(&&*spec.kind)
        });
        Self {
            payload: resource_kind
                .ok_or("spec.kind is unknown".to_owned())
                .and_then(|resource_kind| spec.payload(resource_kind)),
            subject: resource_kind.map(|resource_kind| Subject {
                resource_kind,
                namespace: spec.namespace,
                name: spec.name,
            }),
            cluster: spec.cluster.as_str().unwrap_or_default().to_owned(),
            name: meta.name,
            created: meta.creation_timestamp.map(|time| time.0),
            is_deleting: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers,
            conditions: status.conditions,
            last_id: meta.annotations.get(LAST_LABEL_ID).and_then(|id| id.parse().ok()),
            sources: status.cluster_statuses,
        }
    }

    /// Its kind.
    pub fn resource_kind(&self) -> Option<ResourceKind> {
        self.subject.as_ref().map(|subject| subject.resource_kind)
    }

    /// For an export, the name of the import that it goes into, if that can be told.
    pub fn import_name(&self) -> Option<String> {
        let subject = self.subject.as_ref()?;
        match (subject.resource_kind, &self.payload) {
            (ResourceKind::ClusterInfo, _) => Some(format!("{}-clusterinfo", self.cluster)),
            (ResourceKind::LabelIdentity, Ok(Payload::Label(label, _))) => Some(label::hash(label)),
            (ResourceKind::LabelIdentity, _) => None,
            _ => Some(subject.import_name()),
        }
    }

    /// For a member's export, the name that it must have.
    pub fn export_name(&self) -> Option<String> {
        let import = self.import_name()?;
        Some(if self.resource_kind()? == ResourceKind::ClusterInfo {
            import
        } else {
            format!("{}-{import}", self.cluster)
        })
    }

    /// For a label's import, the label and its ID.
    ///
    /// # Errors
    ///
    /// If it is malformed in any way.
    pub fn identity(&self) -> Result<(&str, u32), String> {
        match self.payload.as_ref()? {
            Payload::Label(_, id) if !label::IDS.contains(id) => {
                Err(format!("the ID {id} is out of range"))
            }
            Payload::Label(label, id) if label::hash(label) == self.name => Ok((label, *id)),
            _ => Err("it is not named after its label's hash".to_owned()),
        }
    }

    /// About how many bytes it costs the leader, and a member that imports it.
    pub fn cost(&self) -> usize {
        /// The bytes that one address or port takes, in an import and in an EndpointSlice.
        const ITEM: usize = 128;
        let payload = match &self.payload {
            Ok(Payload::Service(spec)) => spec.ports.len() * ITEM,
            Ok(Payload::Endpoints(subsets)) => {
                // Each slice of a hundred addresses repeats the ports.
                let items = |(common, ips): (&Common, &Vec<_>)| {
                    ips.len() + common.ports.len() * ips.len().div_ceil(100)
                };
                subsets.iter().map(items).sum::<usize>() * ITEM
            }
            Ok(Payload::ClusterInfo(info)) => {
                (info.pod_cidrs.len() + info.gateway_infos.len()) * ITEM
            }
            Ok(Payload::Label(label, _)) => label.len() * 2,
            Ok(Payload::Policy(policy)) => policy.to_string().len(),
            Err(why) => why.len(),
        };
        let subject = self.subject.as_ref().map_or(0, |it| it.namespace.len() + it.name.len());
        let finalizers: usize = self.finalizers.iter().map(|it| it.len() + 32).sum();
        2048 + payload + subject + finalizers
    }

    /// Its ports and settings, if it has them.
    pub fn service(&self) -> Option<&ServiceSpec> {
        if let Ok(Payload::Service(spec)) = &self.payload { Some(spec) } else { None }
    }

    /// Its endpoints, if it has them.
    pub fn subsets(&self) -> Option<&Subsets> {
        if let Ok(Payload::Endpoints(subsets)) = &self.payload { Some(subsets) } else { None }
    }

    /// For an import, the members among its sources whose heartbeat has stopped.
    pub fn silent_sources(&self) -> impl Iterator<Item = &str> {
        let is_silent = |it: &&ClusterStatus| it.conditions.iter().any(|it| it.reason == SILENT);
        self.sources.iter().filter(is_silent).map(|source| &*source.cluster)
    }

    /// For an export, why the leader has refused it, if it has.
    pub fn failure(&self) -> Option<&str> {
        self.conditions
            .first()
            .filter(|condition| !condition.is_true())
            .map(|condition| &*condition.message)
    }
}

impl Spec {
    fn payload(&mut self, resource_kind: ResourceKind) -> Result<Payload, String> {
        let is_service = matches!(resource_kind, ResourceKind::Service | ResourceKind::Endpoints);
        if is_service && !(is_dns_label(&self.namespace) && is_dns_label(&self.name)) {
            return Err("spec.namespace and spec.name must name a Service".to_owned());
        }
        match resource_kind {
            ResourceKind::Service => {
                let spec = self.service.get("serviceSpec").unwrap_or(&self.service["spec"]);
                ServiceSpec::read(spec).map(|spec| Payload::Service(spec.into()))
            }
            ResourceKind::Endpoints => {
                let raw = self.endpoints.as_ref().ok_or("spec.endpoints is missing")?;
                let Endpoints { subsets } = serde_json::from_str(raw.get())
                    .map_err(|error| format!("spec.endpoints: {error}"))?;
                Subsets::read(subsets.unwrap_or_default()).map(Payload::Endpoints)
            }
            ResourceKind::ClusterInfo => {
                let info: ClusterInfo = part("the ClusterInfo", &self.cluster_info)?;
                info.check().map(|()| Payload::ClusterInfo(info.into()))
            }
            ResourceKind::LabelIdentity => {
                let identity = &self.label_identity;
                let label = identity.get("normalizedLabel").unwrap_or(&identity["label"]).as_str();
                let label = label
                    .filter(|label| label::is_well_formed(label))
                    .ok_or("the label is missing or malformed")?;
                Ok(Payload::Label(label.to_owned(), u32::deserialize(&identity["id"]).unwrap_or(0)))
            }
            ResourceKind::Policy if !is_dns_subdomain(&format!("{IMPORT_PREFIX}{}", self.name)) => {
                Err("spec.name must name a policy".to_owned())
            }
            ResourceKind::Policy if !self.cluster_network_policy["priority"].is_number() => {
                Err("the policy, or its priority, is missing".to_owned())
            }
            ResourceKind::Policy => Ok(Payload::Policy(self.cluster_network_policy.take())),
        }
    }
}

fn part<T: DeserializeOwned>(what: &str, value: &Value) -> Result<T, String> {
    T::deserialize(value).map_err(|error| {
        if value.is_null() { format!("it lacks {what}") } else { format!("{what}: {error}") }
    })
}
