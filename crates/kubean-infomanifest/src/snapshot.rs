//! The caches, and the snapshot of them that a plan reads.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, CacheError, Cached, Meta, Projection, Watch};
use mc_runtime::{Kind, Runtime};

use crate::api::{ArtifactSet, CURRENT, Data, GROUP, Generation, Manifest};
use crate::compat::LEGACY;
use crate::flags::Options;
use crate::mirrors::{LocalService, Schema};

const MIRRORS_MAP: &str = "kubean-localservice";
const CONFIG_MAP: &str = "kubean-config";

/// Everything of one generation, at one moment. Its methods are the [plan](crate::plan).
pub(crate) struct Snapshot {
    pub generation: &'static Generation,
    pub options: Options,
    /// The manifests and the sets are both sorted by name.
    pub manifests: Vec<Arc<Cached<Manifest>>>,
    pub sets: Vec<Arc<Cached<ArtifactSet>>>,
    /// `None` while the generation's CRD is not installed.
    pub schema: Option<Arc<Cached<Schema>>>,
    pub local_service: Option<Arc<Cached<LocalService>>>,
    /// Whether `kubean-config` exists, and the registry that it names.
    pub has_config: bool,
    pub job_registry: Option<String>,
    pub now: Timestamp,
}

/// The caches of one generation. Both generations share the ConfigMap caches.
pub(crate) struct Caches {
    pub generation: &'static Generation,
    options: Options,
    pub manifests: Cache<Manifest>,
    pub sets: Cache<ArtifactSet>,
    schema: Single<Schema>,
    /// In Kubean's namespace, and in `default`.
    local_service: [Single<LocalService>; 2],
    config: Single<KubeanConfig>,
}

/// A cache of one object.
#[derive(Clone)]
struct Single<P: Projection> {
    cache: Cache<P>,
    key: ObjectKey,
}

/// `kubean-config`. It may also have a private key, which is not kept.
#[derive(Clone, PartialEq)]
struct KubeanConfig {
    job_registry: Option<String>,
}

impl Projection for KubeanConfig {
    type Body = Data;
    type Index = ObjectKey;

    fn project(_: Meta, Data { mut data }: Data) -> anyhow::Result<Self> {
        Ok(Self {
            job_registry: data
                .remove("SPRAY_JOB_IMAGE_REGISTRY")
                .filter(|registry| !registry.is_empty()),
        })
    }
}

impl Snapshot {
    /// A warning if there are artifact sets but no mirrors ConfigMap, which suggests that
    /// `--kubean-namespace` is wrong.
    pub(crate) fn doubt_about_namespace(&self) -> Option<String> {
        let namespace = self.options.kubean_namespace.as_deref().unwrap_or_default();
        (self.local_service.is_none() && !self.sets.is_empty()).then(|| {
            format!("the namespace {namespace} has no ConfigMap {MIRRORS_MAP}; is that Kubean's?")
        })
    }
}

impl Caches {
    pub(crate) fn watch(runtime: &mut Runtime, options: &Options) -> [Self; 2] {
        let named = options.kubean_namespace.clone().filter(|namespace| !namespace.is_empty());
        let namespace = named.unwrap_or_else(|| runtime.namespace().to_owned());
        let maps = |cache| Watch::all(cache, Kind::built_in::<ConfigMap>());
        let local_service = [
            Single::watch(runtime, maps("mirrors"), ObjectKey::new(&namespace, MIRRORS_MAP)),
            Single::watch(
                runtime,
                maps("mirrors-in-default").if_permitted(),
                ObjectKey::new("default", MIRRORS_MAP),
            ),
        ];
        let config = Single::watch(runtime, maps("config"), ObjectKey::new(&namespace, CONFIG_MAP));

        let kubeans =
            |kind| Watch::of(Kind::foreign("Kubean", GROUP, kind, &["v1alpha1"])).optional();
        [&CURRENT, &LEGACY].map(|generation| {
            let crd =
                Watch::all(generation.manifest_crd, Kind::built_in::<CustomResourceDefinition>());
            Self {
                generation,
                options: Options { kubean_namespace: Some(namespace.clone()), ..options.clone() },
                manifests: runtime.cache(kubeans(generation.manifest_kind)),
                sets: runtime.cache(kubeans(generation.set_kind)),
                schema: Single::watch(
                    runtime,
                    crd,
                    ObjectKey::cluster_scoped(generation.manifest_crd),
                ),
                local_service: local_service.clone(),
                config: config.clone(),
            }
        })
    }

    /// Calls `enqueue` when [`Caches::snapshot`] has changed.
    pub(crate) fn on_change(&self, enqueue: impl Fn(&ObjectKey) + Clone + Send + Sync + 'static) {
        self.manifests.on_change(enqueue.clone());
        self.sets.on_change(enqueue.clone());
        self.schema.cache.on_change(enqueue.clone());
        self.local_service.iter().for_each(|map| map.cache.on_change(enqueue.clone()));
        self.config.cache.on_change(enqueue);
    }

    /// Fails while a cache is unsynced, so that a plan never mistakes unknown for empty.
    pub(crate) fn snapshot(&self) -> Result<Snapshot, CacheError> {
        let [own, in_default] = &self.local_service;
        let config = self.config.get()?;
        Ok(Snapshot {
            generation: self.generation,
            options: self.options.clone(),
            manifests: self.manifests.all()?,
            sets: self.sets.all()?,
            schema: self.schema.get()?,
            local_service: own.get()?.or(in_default.get()?),
            has_config: config.is_some(),
            job_registry: config.and_then(|config| config.job_registry.clone()),
            now: Timestamp::now(),
        })
    }

    /// A ConfigMap cache, which the writer needs to raise an Event on a ConfigMap.
    pub(crate) fn config_maps(&self) -> &Cache<LocalService> {
        &self.local_service[0].cache
    }
}

impl<P: Projection<Index = ObjectKey>> Single<P> {
    /// Watching by name is what lets the role be limited to that name.
    fn watch(runtime: &mut Runtime, watch: Watch, key: ObjectKey) -> Self {
        Self { cache: runtime.cache(watch.namespace(&key.namespace).named(&key.name)), key }
    }

    fn get(&self) -> Result<Option<Arc<Cached<P>>>, CacheError> {
        self.cache.get(&self.key)
    }
}
