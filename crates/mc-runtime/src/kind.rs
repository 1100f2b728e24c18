//! Kinds of object, and which version of one a cluster serves.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::core::{ApiResource, DynamicObject, GroupVersionKind, Request};
use kube::{Client, Resource};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::connect::in_time;

/// How long discovery is cached. A CRD can be upgraded without a running watch noticing.
const REDISCOVER_AFTER: Duration = Duration::from_secs(10);

/// A kind of Kubernetes object.
#[derive(Debug)]
pub struct Kind {
    resource: ApiResource,
    /// The versions of a CRD that we can read, best first. Empty for a built-in kind.
    versions: &'static [&'static str],
    /// Whether discovery gives its versions and its name, which are not known in advance.
    is_open: bool,
    /// The project that installs the CRD, if it is not ours.
    maker: Option<&'static str>,
    discovered: Mutex<Option<(Instant, Served)>>,
}

/// A kind as one cluster serves it.
#[derive(Clone, Debug)]
pub(crate) struct Served {
    pub resource: ApiResource,
    pub has_status_subresource: bool,
}

impl Kind {
    /// A kind that every cluster has.
    pub fn built_in<K: Resource<DynamicType = ()>>() -> Self {
        Self::custom::<K>(&[])
    }

    /// A kind that comes from a CRD, in the first of `versions` that the cluster serves.
    pub fn custom<K: Resource<DynamicType = ()>>(versions: &'static [&'static str]) -> Self {
        let resource = ApiResource::erase::<K>(&());
        Self { resource, versions, is_open: false, maker: None, discovered: Mutex::default() }
    }

    /// A kind whose CRD the project `maker` installs, and that we have no Rust type for.
    pub fn foreign(
        maker: &'static str,
        group: &str,
        kind: &str,
        versions: &'static [&'static str],
    ) -> Self {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "", kind));
        Self {
            resource,
            versions,
            is_open: false,
            maker: Some(maker),
            discovered: Mutex::default(),
        }
    }

    /// A kind whose CRD our chart installs, and that we have no Rust type for.
    pub fn ours(group: &str, kind: &str, versions: &'static [&'static str]) -> Self {
        Self { maker: None, ..Self::foreign("", group, kind, versions) }
    }

    /// The kind of the CRD `name`, such as `certificates.cert-manager.io`, in the version that the
    /// cluster prefers. Logs and metrics call it by that name.
    pub fn of_crd(name: &str) -> Self {
        let (plural, group) = name.split_once('.').unwrap_or((name, ""));
        let mut kind = Self::foreign("its CRD", group, name, &[]);
        (kind.resource.plural, kind.is_open) = (plural.to_owned(), true);
        kind
    }

    /// How to get the CRD.
    pub(crate) fn remedy(&self) -> String {
        let ours = || "install the chart, or apply the output of `crds`".to_owned();
        self.maker.map_or_else(ours, |maker| format!("install {maker}"))
    }

    pub(crate) fn name(&self) -> &str {
        &self.resource.kind
    }

    pub(crate) fn plural(&self) -> &str {
        &self.resource.plural
    }

    /// The name of the CRD.
    pub(crate) fn qualified_plural(&self) -> String {
        format!("{}.{}", self.resource.plural, self.resource.group)
    }

    /// How the cluster serves the kind; `None` if its CRD is missing.
    pub(crate) async fn served(&self, client: &Client) -> kube::Result<Option<Served>> {
        if self.versions.is_empty() && !self.is_open {
            let resource = self.resource.clone();
            return Ok(Some(Served { resource, has_status_subresource: true }));
        }
        let known = self.discovered.lock().clone();
        if let Some((_, served)) = known.filter(|(at, _)| at.elapsed() < REDISCOVER_AFTER) {
            return Ok(Some(served));
        }
        let served = self.discover(client).await?;
        *self.discovered.lock() = served.clone().map(|served| (Instant::now(), served));
        Ok(served)
    }

    pub(crate) fn forget_discovery(&self) {
        *self.discovered.lock() = None;
    }

    async fn discover(&self, client: &Client) -> kube::Result<Option<Served>> {
        let plural = &self.resource.plural;
        for version in self.candidate_versions(client).await? {
            let api_version = format!("{}/{version}", self.resource.group);
            let listed = match in_time(client.list_api_group_resources(&api_version)).await {
                Err(kube::Error::Api(status)) if status.code == 404 => continue,
                other => other?.resources,
            };
            let has = |name: &str| listed.iter().any(|resource| resource.name == name);
            if let Some(found) = listed.iter().find(|resource| resource.name == *plural) {
                let kind = found.kind.clone();
                return Ok(Some(Served {
                    resource: ApiResource { version, api_version, kind, ..self.resource.clone() },
                    has_status_subresource: has(&format!("{plural}/status")),
                }));
            }
        }
        Ok(None)
    }

    async fn candidate_versions(&self, client: &Client) -> kube::Result<Vec<String>> {
        if !self.is_open {
            return Ok(self.versions.iter().map(|&version| version.to_owned()).collect());
        }
        let request = axum::http::Request::get(format!("/apis/{}", self.resource.group));
        let request = request.body(Vec::new()).map_err(kube::Error::HttpError)?;
        match in_time(client.request::<APIGroup>(request)).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
            group => Ok(group?.versions.into_iter().map(|it| it.version).collect()),
        }
    }
}

impl Served {
    pub(crate) async fn has_subresource(&self, client: &Client, name: &str) -> kube::Result<bool> {
        let ApiResource { group, api_version, plural, .. } = &self.resource;
        let listed = match group.as_str() {
            "" => in_time(client.list_core_api_resources(api_version)).await?,
            _ => in_time(client.list_api_group_resources(api_version)).await?,
        };
        Ok(listed.resources.iter().any(|resource| resource.name == format!("{plural}/{name}")))
    }

    /// Builds requests about objects in `namespace`, which is empty for a cluster-scoped kind.
    pub(crate) fn requests(&self, namespace: &str) -> Request {
        let namespace = Some(namespace).filter(|name| !name.is_empty());
        Request::new(DynamicObject::url_path(&self.resource, namespace))
    }
}
