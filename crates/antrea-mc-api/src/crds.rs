//! The CRDs. The operators also work with Antrea's own. Ours have no schema for payloads of
//! Kubernetes' or Antrea's types, which saves 380 kB; the operators validate what they read.
#![expect(dead_code, reason = "the types here are only for their schemas")]

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::cluster_info::{ClusterInfo, Gateway};
use crate::condition::{ClusterStatus, Condition};
use crate::{GROUP, cluster_set};

/// A member's sign of life.
#[derive(JsonSchema)]
#[expect(non_snake_case, reason = "they are the fields' names")]
struct Announce {
    /// The member's ID.
    clusterID: String,
    /// The ClusterSet's name.
    clusterSetID: String,
    /// The leader's ID.
    leaderClusterID: String,
}

#[derive(JsonSchema)]
struct Object<Spec, Status> {
    spec: Spec,
    status: Status,
}

#[derive(JsonSchema)]
struct Conditions {
    conditions: Vec<Condition>,
}

/// Something that a member, or for a policy an administrator, offers to the ClusterSet.
#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Export {
    #[serde(rename = "clusterID")]
    cluster: String,
    #[serde(flatten)]
    subject: Subject,
    service: Opaque,
    cluster_info: ClusterInfo,
    cluster_network_policy: Opaque,
}

/// What the leader has made of the exports of one thing.
#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Import {
    #[serde(rename = "clusterID")]
    clusters: Vec<String>,
    #[serde(flatten)]
    subject: Subject,
    service_import: Opaque,
    clusterinfo: ClusterInfo,
    clusternetworkpolicy: Opaque,
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Subject {
    /// Says which of the payloads it has.
    kind: String,
    namespace: String,
    name: String,
    endpoints: Opaque,
    label_identity: Opaque,
    external_entity: Opaque,
    raw: Opaque,
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Sources {
    cluster_statuses: Vec<ClusterStatus>,
}

#[derive(JsonSchema)]
struct LabelIdentity {
    spec: Identity,
}

/// The number that a set of labels has across the ClusterSet.
#[derive(JsonSchema)]
struct Identity {
    label: String,
    id: i32,
}

struct Opaque;

impl JsonSchema for Opaque {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Opaque".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}

/// The CRDs of the leader cluster.
pub fn leader() -> Vec<CustomResourceDefinition> {
    let subject =
        [("Kind", ".spec.kind"), ("Namespace", ".spec.namespace"), ("Name", ".spec.name")];
    [
        cluster_set(),
        crd::<Announce>(
            "MemberClusterAnnounce",
            &[("Cluster ID", ".clusterID"), ("ClusterSet ID", ".clusterSetID")],
        ),
        crd::<Object<Export, Conditions>>(
            "ResourceExport",
            &[&[("Cluster ID", ".spec.clusterID")], &subject[..]].concat(),
        ),
        crd::<Object<Import, Sources>>("ResourceImport", &subject),
    ]
    .into_iter()
    .flat_map(serde_json::from_value)
    .collect()
}

/// The CRDs of a member cluster, except ServiceExport and ServiceImport.
pub fn member() -> Vec<CustomResourceDefinition> {
    let mut identity = crd::<LabelIdentity>("LabelIdentity", &[("Label", ".spec.label")]);
    identity["spec"]["scope"] = "Cluster".into();
    [
        cluster_set(),
        crd::<Gateway>("Gateway", &[("Gateway IP", ".gatewayIP"), ("Internal IP", ".internalIP")]),
        crd::<Object<ClusterInfo, Conditions>>(
            "ClusterInfoImport",
            &[("Cluster ID", ".spec.clusterID"), ("Service CIDR", ".spec.serviceCIDR")],
        ),
        identity,
    ]
    .into_iter()
    .flat_map(serde_json::from_value)
    .collect()
}

/// The ClusterSet CRD. It serves `v1alpha1` too, with the same schema, since a cluster may still
/// store objects in that version.
fn cluster_set() -> Value {
    let mut crd = crd::<cluster_set::Body>(
        "ClusterSet",
        &[("Cluster ID", ".spec.clusterID"), ("Ready", ".status.conditions[0].status")],
    );
    let [mut old, mut new] = [0; 2].map(|at| crd["spec"]["versions"][at].clone());
    (old["storage"], new["name"]) = (false.into(), "v1alpha2".into());
    crd["spec"]["versions"] = json!([old, new]);
    crd
}

fn crd<T: JsonSchema>(kind: &str, columns: &[(&str, &str)]) -> Value {
    let settings = SchemaSettings::openapi3()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    loosen(&mut schema);
    let column =
        |(name, path): &(&str, &str)| json!({"name": name, "type": "string", "jsonPath": path});
    let age = json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"});
    let version = json!({
        "name": "v1alpha1",
        "served": true,
        "storage": true,
        "subresources": schema["properties"].get("status").map(|_| json!({"status": {}})),
        "additionalPrinterColumns": Value::from_iter(columns.iter().map(column).chain([age])),
        "schema": {"openAPIV3Schema": schema},
    });
    let plural =
        kube::core::ApiResource::from_gvk(&kube::core::GroupVersionKind::gvk(GROUP, "", kind))
            .plural;
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{GROUP}")},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]},
    })
}

/// Strips `required`, `default` and the like from `schema`. Go omits every empty field, so no field
/// may be required or defaulted.
fn loosen(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    keywords.retain(|keyword, _| {
        !["required", "default", "format", "title", "nullable"].contains(&keyword.as_str())
    });
    keywords.get_mut("items").map(loosen);
    keywords
        .get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(|fields| fields.values_mut())
        .for_each(loosen);
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_schema_is_one_that_kubernetes_types_can_hold() {
        assert_eq!([super::leader().len(), super::member().len()], [4, 4]);
    }
}
