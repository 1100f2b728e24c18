//! A connection to the leader's Namespace, which Antrea calls the common area.

use std::ops::Deref;
use std::sync::Arc;

use antrea_mc_api::exchange::{Body, FINALIZERS, Parcel, Payload, SOURCE_CLUSTER, Sort, Subject};
use antrea_mc_api::{announce_name, watch};
use futures::FutureExt;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, Cached, Meta, Projection};
use mc_runtime::remote::{Access, Connector, Remote};
use mc_runtime::writer::{Change, Writer};
use serde_json::{Value, json};

use crate::import::Import;
use crate::membership::Pulse;

/// All that a connection is made from. A change to any of it takes a new one.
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
    pub pulse: Arc<Pulse>,
    pub imports: Cache<Import>,
    /// Ours. Before Antrea 2.7 that of the ClusterInfo had no labels, so it is watched by name.
    pub exports: Cache<Export>,
    pub cluster_info: Cache<Export>,
}

/// Filed under its name, with no namespace, and that of a Service under the Service's key too.
#[derive(Clone, PartialEq)]
pub(crate) struct Export {
    parcel: Parcel,
    pub is_labelled: bool,
    /// Whole, since they are exported whole. As JSON text they take a tenth of the memory.
    pub service_ports: String,
}

impl Leader {
    pub(crate) fn connect(
        connector: &Connector,
        route: Route,
        wake_membership: impl Fn() + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let Route { namespace, cluster, .. } = &route;
        let mut remote = connector.connect(&route.access)?;
        let key = ObjectKey::new(namespace, announce_name(cluster));
        let announces =
            remote.cache(watch("MemberClusterAnnounce").within(namespace).named(&key.name));
        let pulse = Arc::new(Pulse::new(announces.clone(), key, wake_membership));
        // What an older or emptied leader lists must not replace what we know.
        let verifier = Arc::clone(&pulse);
        remote.verify_with(move || Arc::clone(&verifier).verify().boxed());
        let exports = || watch("ResourceExport").within(namespace);
        Ok(Self {
            imports: remote.cache(watch("ResourceImport").within(namespace)),
            exports: remote.cache(
                exports().labelled(format!("{SOURCE_CLUSTER}={cluster},sourceKind!=ClusterInfo")),
            ),
            cluster_info: remote.cache(
                exports().named(&format!("{cluster}-clusterinfo")).called("exported-cluster-info"),
            ),
            pulse,
            remote,
            route,
        })
    }

    /// Whether the leader still has all that it had at our last heartbeat, less what was withdrawn.
    pub(crate) async fn remembers_us(&self) -> bool {
        // A cache fails while its CRD is missing.
        self.remote.synced().await.is_ok() && self.pulse.is_remembered().await
    }

    /// A new export, whose payload stands under `key`.
    pub(crate) fn new_export(
        &self,
        name: &str,
        subject: &Subject,
        key: &str,
        payload: Value,
    ) -> Value {
        let (cluster, kind) = (&self.route.cluster, subject.sort.exported_as());
        let mut export = json!({
            "kind": "ResourceExport",
            "metadata": {"namespace": self.route.namespace, "name": name, "labels": {SOURCE_CLUSTER: cluster, "sourceKind": kind}},
            "spec": {"clusterID": cluster, "kind": kind},
        });
        export["spec"][key] = payload;
        // Antrea's leader would never take it off a label's.
        if subject.sort != Sort::LabelIdentity {
            export["metadata"]["finalizers"] = json!([FINALIZERS[0]]);
            (export["spec"]["namespace"], export["spec"]["name"]) =
                (json!(subject.namespace), json!(subject.name));
        }
        if matches!(subject.sort, Sort::Service | Sort::Endpoints) {
            let labels = &mut export["metadata"]["labels"];
            (labels["sourceNamespace"], labels["sourceName"]) =
                (json!(subject.namespace), json!(subject.name));
        }
        export
    }
}

/// Deletes `export`, unless that is under way.
pub(crate) async fn withdraw(
    writer: &Writer,
    cache: &Cache<Export>,
    export: &Cached<Export>,
) -> anyhow::Result<()> {
    if !export.is_deleting {
        writer.apply(cache, Change::Delete(export.target.clone())).await?;
    }
    Ok(())
}

impl Projection for Export {
    type Body = Body;

    fn project(meta: Meta, body: Body) -> anyhow::Result<Self> {
        let is_labelled =
            meta.labels.contains_key(SOURCE_CLUSTER) && meta.labels.contains_key("sourceKind");
        Ok(Self {
            service_ports: body.service_ports().to_string(),
            parcel: Parcel::new(meta, body),
            is_labelled,
        })
    }

    fn refile(&self, index: &mut Vec<ObjectKey>) {
        let of_a_service = self.subject.as_ref().filter(|it| {
            matches!(it.sort, Sort::Service | Sort::Endpoints) && !it.namespace.is_empty()
        });
        *index = vec![ObjectKey::cluster_scoped(&self.name)];
        index.extend(of_a_service.map(|subject| ObjectKey::new(&subject.namespace, &subject.name)));
    }
}

impl Export {
    pub(crate) fn carries(&self, payload: &Payload) -> bool {
        self.payload.as_ref() == Ok(payload)
    }
}

impl Deref for Export {
    type Target = Parcel;

    fn deref(&self) -> &Parcel {
        &self.parcel
    }
}
