//! A connection to the leader's Namespace, which Antrea calls the common area.

pub(crate) mod claim;
pub(crate) mod heartbeats;

use std::ops::Deref;
use std::sync::Arc;

use antrea_mc_api::exchange::{
    Body, ExchangeResource, FINALIZERS, Payload, ResourceKind, SOURCE_CLUSTER, Subject,
};
use antrea_mc_api::{ENDPOINT_IP_TYPE, announce_name, watch};
use futures::FutureExt;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, CacheError, Cached, Meta, NameOr, Presence, Projection};
use mc_runtime::remote::{Access, Connector, Remote};
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use self::heartbeats::HeartbeatState;
use crate::flags::EndpointType;
use crate::watched::{Import, ImportKey};

/// The settings of a connection. A change to any of them needs a new connection.
#[derive(Clone, PartialEq)]
pub(crate) struct Route {
    pub access: Access,
    pub namespace: String,
    pub cluster: String,
    pub set: String,
    pub leader: String,
}

pub(crate) struct Leader {
    pub route: Route,
    pub remote: Remote,
    pub heartbeats: Arc<HeartbeatState>,
    pub imports: Cache<Import>,
    /// Our exports. The ClusterInfo export had no labels before Antrea 2.7, so `cluster_info`
    /// watches it by name.
    pub exports: Cache<Export>,
    pub cluster_info: Cache<Export>,
    /// The announces of the members whose `endpointIPType` is not ours.
    pub of_other_type: Cache<Presence>,
}

/// A ResourceExport, indexed by its name and, if it is about a Service, by the Service's key.
#[derive(Clone, PartialEq)]
pub(crate) struct Export {
    resource: ExchangeResource,
    pub is_labelled: bool,
    /// The Service's ports with all fields, as exported. As JSON text they take a tenth of the
    /// memory.
    pub service_ports: String,
}

impl Leader {
    pub(crate) fn connect(
        connector: &Connector,
        route: Route,
        endpoint_type: EndpointType,
        enqueue_membership: impl Fn() + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let Route { namespace, cluster, .. } = &route;
        let mut remote = connector.connect(&route.access)?;
        let key = ObjectKey::new(namespace, announce_name(cluster));
        let announces =
            remote.cache(watch("MemberClusterAnnounce").namespace(namespace).named(&key.name));
        let heartbeats = Arc::new(HeartbeatState::new(announces.clone(), key, enqueue_membership));
        // What an older or emptied leader lists must not replace what we know.
        let verifier = Arc::clone(&heartbeats);
        remote.verify_with(move || Arc::clone(&verifier).verify().boxed());
        let exports = || watch("ResourceExport").namespace(namespace);
        Ok(Self {
            imports: remote.cache(watch("ResourceImport").namespace(namespace)),
            exports: remote.cache(
                exports()
                    .label_selector(format!("{SOURCE_CLUSTER}={cluster},sourceKind!=ClusterInfo")),
            ),
            cluster_info: remote.cache(
                exports()
                    .named(&format!("{cluster}-clusterinfo"))
                    .metric_name("exported-cluster-info"),
            ),
            of_other_type: remote.cache(
                watch("MemberClusterAnnounce")
                    .namespace(namespace)
                    .label_selector(format!(
                        "{ENDPOINT_IP_TYPE},{ENDPOINT_IP_TYPE}!={}",
                        endpoint_type.as_str()
                    ))
                    .metric_name("announces-of-other-type"),
            ),
            heartbeats,
            remote,
            route,
        })
    }

    pub(crate) fn imports_of(
        &self,
        key: &ImportKey,
    ) -> Result<Vec<Arc<Cached<Import>>>, CacheError> {
        self.imports.list(&NameOr::Key(key.clone()))
    }

    /// Our exports of the Service `key`.
    pub(crate) fn exports_of(
        &self,
        key: &ObjectKey,
    ) -> Result<Vec<Arc<Cached<Export>>>, CacheError> {
        self.exports.list(&NameOr::Key(key.clone()))
    }

    /// The index key of our export `name`.
    pub(crate) fn export_key(&self, name: &str) -> NameOr<ObjectKey> {
        NameOr::Name(ObjectKey::new(&self.route.namespace, name))
    }

    /// Whether the leader still has all that it had at our last heartbeat, less what was withdrawn.
    pub(crate) async fn remembers_us(&self) -> bool {
        // A cache fails while its CRD is missing.
        self.remote.synced().await.is_ok() && self.heartbeats.is_remembered().await
    }
}

impl Route {
    /// A new export, with `payload` in the spec's field `key`.
    pub(crate) fn new_export(
        &self,
        name: &str,
        subject: &Subject,
        key: &str,
        payload: Value,
    ) -> Value {
        let (cluster, kind) = (&self.cluster, subject.resource_kind.exported_as());
        let mut export = json!({
            "kind": "ResourceExport",
            "metadata": {"namespace": self.namespace, "name": name, "labels": {SOURCE_CLUSTER: cluster, "sourceKind": kind}},
            "spec": {"clusterID": cluster, "kind": kind},
        });
        export["spec"][key] = payload;
        // Antrea's leader would never remove the finalizer from a label export.
        if subject.resource_kind != ResourceKind::LabelIdentity {
            export["metadata"]["finalizers"] = json!([FINALIZERS[0]]);
            (export["spec"]["namespace"], export["spec"]["name"]) =
                (json!(subject.namespace), json!(subject.name));
        }
        if matches!(subject.resource_kind, ResourceKind::Service | ResourceKind::Endpoints) {
            let labels = &mut export["metadata"]["labels"];
            (labels["sourceNamespace"], labels["sourceName"]) =
                (json!(subject.namespace), json!(subject.name));
        }
        export
    }
}

/// The deletion of `export`, unless that is under way.
pub(crate) fn withdrawal(export: &Cached<Export>) -> Option<Change> {
    (!export.is_deleting).then(|| Change::delete(export))
}

impl Projection for Export {
    type Body = Body;
    type Index = NameOr<ObjectKey>;

    fn project(meta: Meta, body: Body) -> anyhow::Result<Self> {
        let is_labelled =
            meta.labels.contains_key(SOURCE_CLUSTER) && meta.labels.contains_key("sourceKind");
        Ok(Self {
            service_ports: body.service_ports().to_string(),
            resource: ExchangeResource::new(meta, body),
            is_labelled,
        })
    }

    fn index_by_body(&self, index: &mut Vec<Self::Index>) {
        let of_a_service = self.subject.as_ref().filter(|it| {
            matches!(it.resource_kind, ResourceKind::Service | ResourceKind::Endpoints)
                && !it.namespace.is_empty()
        });
        index.extend(
            of_a_service
                .map(|subject| NameOr::Key(ObjectKey::new(&subject.namespace, &subject.name))),
        );
    }
}

impl Export {
    pub(crate) fn carries(&self, payload: &Payload) -> bool {
        self.payload.as_ref() == Ok(payload)
    }
}

impl Deref for Export {
    type Target = ExchangeResource;

    fn deref(&self) -> &ExchangeResource {
        &self.resource
    }
}
