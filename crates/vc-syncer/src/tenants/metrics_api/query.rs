//! Answers one request for a tenant's metrics.

use std::collections::BTreeMap;

use http::{StatusCode, Uri};
use mc_core::ObjectKey;
use mc_core::selector::Selector;
use mc_runtime::cache::CacheError;
use serde_json::Value;

use super::Failure;
use crate::conversion::keys;
use crate::json::{Json, LABELS};
use crate::kinds::node::NODE;
use crate::kinds::pod::POD;
use crate::object::Object;
use crate::plan::{Lookup, Side};
use crate::sharing::metrics::{self, GROUP, VERSION};
use crate::tenants::Tenants;
use crate::tenants::connection::Connection;

pub(super) async fn answer(
    tenants: &Tenants,
    tenant: &Connection,
    uri: &Uri,
) -> Result<Value, Failure> {
    let not_found = |what: &str| (StatusCode::NOT_FOUND, format!("there are no metrics of {what}"));
    let (resource, namespace, name) =
        match Vec::from_iter(uri.path().split('/').filter(|it| !it.is_empty()))[..] {
            ["apis", GROUP, VERSION, resource @ ("pods" | "nodes")] => (resource, "", None),
            ["apis", GROUP, VERSION, "nodes", name] => ("nodes", "", Some(name)),
            ["apis", GROUP, VERSION, "namespaces", namespace, "pods"] => ("pods", namespace, None),
            ["apis", GROUP, VERSION, "namespaces", namespace, "pods", name] => {
                ("pods", namespace, Some(name))
            }
            _ => return Err(not_found(uri.path())),
        };
    let selects = selection(uri)?;
    // Each answer holds a list of the super cluster's, so one tenant gets few at a time.
    let _turn = tenant.addons.metrics_turns.acquire().await;
    let (kind, found) = match resource {
        "pods" => (
            "PodMetrics",
            pods(tenants, tenant, namespace)
                .await
                .map(|all| all.into_iter().map(|it| it.0).collect()),
        ),
        _ => ("NodeMetrics", nodes(tenants, tenant).await),
    };
    let mut found: Vec<Value> = found.map_err(|error| {
        tracing::debug!(tenant = &*tenant.key, "cannot read metrics: {error}");
        (
            StatusCode::SERVICE_UNAVAILABLE,
            "the super cluster's metrics-server does not answer".to_owned(),
        )
    })?;
    found.retain(selects);
    match name {
        Some(name) => found.into_iter().find(|it| it.name() == name).ok_or_else(|| not_found(name)),
        None => Ok(metrics::list(kind, &found)),
    }
}

/// Tells whether an object matches the selectors of a request.
fn selection(uri: &Uri) -> Result<impl Fn(&Value) -> bool + use<>, Failure> {
    let query =
        BTreeMap::from_iter(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()));
    let parse = |name: &str| {
        let selector = query.get(name).map_or("", |text| text).parse::<Selector>();
        selector.map_err(|why| (StatusCode::BAD_REQUEST, format!("the {name} is malformed: {why}")))
    };
    let (labels, fields) = (parse("labelSelector")?, parse("fieldSelector")?);
    Ok(move |object: &Value| {
        let own = ["metadata.name", "metadata.namespace"]
            .map(|it| (it.to_owned(), object.text(it).to_owned()));
        labels.matches(&serde_json::from_value(object.at(LABELS).clone()).unwrap_or_default())
            && fields.matches(&own.into())
    })
}

/// The metrics of the tenant's pods in `namespace`, or in all, each with its pod.
async fn pods(
    tenants: &Tenants,
    tenant: &Connection,
    namespace: &str,
) -> Result<Vec<(Value, Object)>, CacheError> {
    let (caches, mut scope, mut found) = (tenants.caches(tenant), String::new(), Vec::new());
    if !namespace.is_empty() {
        scope = tenant.config.conversion.super_namespace(namespace);
        if caches.tenant_namespace(&scope)?.is_none() {
            return Ok(found);
        }
    }
    let source = &tenants.metrics_api.as_ref().ok_or(CacheError::NotSynced)?.source;
    let listed =
        source.fetch_selected(&scope, &format!("{}={}", keys::CLUSTER, tenant.key)).await?;
    for source in listed.items("items") {
        let Some(namespace) = caches.tenant_namespace(source.namespace())? else { continue };
        if let Some(pod) =
            caches.get(Side::Tenant, &POD, &ObjectKey::new(&namespace, source.name()))?
        {
            found.push((metrics::of_pod(source, &namespace, pod.at(LABELS)), pod));
        }
    }
    Ok(found)
}

async fn nodes(tenants: &Tenants, tenant: &Connection) -> Result<Vec<Value>, CacheError> {
    let (mut by_node, mut found) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (metrics, pod) in pods(tenants, tenant, "").await? {
        by_node
            .entry(ObjectKey::cluster_scoped(pod.text("spec.nodeName")))
            .or_default()
            .push(metrics);
    }
    for (key, pods) in by_node {
        let node = tenants.caches(tenant).get(Side::Tenant, &NODE, &key)?;
        found.extend(node.map(|node| metrics::of_node(&node, &pods)));
    }
    Ok(found)
}
