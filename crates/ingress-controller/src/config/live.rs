//! The ConfigMaps as they change. A bad or deleted one leaves the last good settings in force.

use std::sync::Arc;

use anyhow::bail;
use k8s_openapi::api::core::v1::ConfigMap;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{Cache, CacheError, Meta, ObjectVersion, Projection, Watch};
use mc_runtime::queue::Action;
use mc_runtime::writer::Writer;
use mc_runtime::{Kind, Runtime};
use parking_lot::Mutex;
use serde::Deserialize;

use super::election::Election;
use super::{Assumed, ClusterSettings, Config, GatewayApi, Istio, Network, Settings};
use crate::api::{Class, Classes, Invalid, Strings};

pub(crate) struct LiveConfig {
    settings: Arc<ClusterSettings>,
    istio: Live<Istio>,
    gateway_api: Live<GatewayApi>,
    network: Live<Network>,
    election: Live<Election>,
}

struct Live<T> {
    settings: Arc<ClusterSettings>,
    key: ObjectKey,
    cache: Cache<Data>,
    reading: Mutex<Option<Reading<T>>>,
}

struct Reading<T> {
    /// The version of the ConfigMap that was read. `None` while it does not exist.
    of: Option<ObjectVersion>,
    last_good: Option<Arc<T>>,
    /// Whether no valid ConfigMap has been seen yet, so that `last_good` is at most the defaults.
    is_assumed: bool,
    mistake: Option<Invalid>,
}

#[derive(Clone, PartialEq, Deserialize)]
struct Data {
    #[serde(default)]
    data: Strings,
}

impl Projection for Data {
    type Body = Self;
    type Index = ObjectKey;

    fn project(_: Meta, mut map: Self) -> anyhow::Result<Self> {
        map.data.remove("_example");
        Ok(map)
    }
}

impl LiveConfig {
    pub(crate) fn watch(
        runtime: &mut Runtime,
        settings: ClusterSettings,
        classes: &Classes,
        election: &str,
    ) -> Arc<Self> {
        let settings = Arc::new(settings);
        Arc::new(Self {
            istio: Live::watch(
                runtime,
                &settings,
                Istio::NAME,
                Istio::NAME,
                classes.has(Class::Istio),
            ),
            gateway_api: Live::watch(
                runtime,
                &settings,
                GatewayApi::NAME,
                GatewayApi::NAME,
                classes.has(Class::GatewayApi),
            ),
            network: Live::watch(runtime, &settings, Network::NAME, Network::NAME, true),
            election: Live::watch(runtime, &settings, "config-leader-election", election, true),
            settings,
        })
    }

    /// Parses each change, and reports mistakes. Standbys do this too, so that they have the last
    /// good settings when they become the leader.
    pub(crate) fn maintain(this: &Arc<Self>, runtime: &mut Runtime) {
        let queue = runtime.queue("config");
        for (cache, key) in [
            this.istio.place(),
            this.gateway_api.place(),
            this.network.place(),
            this.election.place(),
        ] {
            cache.on_change(queue.enqueuer());
            queue.enqueue(key.clone());
        }
        let context = Arc::new((Arc::clone(this), runtime.writer().without_lease()));
        runtime.work_without_lease(&queue, context, async |context, key: ObjectKey| {
            let (config, writer) = &*context;
            match &*key.name {
                Istio::NAME => config.istio.report(writer).await,
                GatewayApi::NAME => config.gateway_api.report(writer).await,
                Network::NAME => config.network.report(writer).await,
                _ => config.election.report(writer).await,
            }
        });
    }

    pub(crate) fn settings(&self) -> &ClusterSettings {
        &self.settings
    }

    /// `None` while `config-istio` has been bad ever since the process began.
    pub(crate) fn istio(&self) -> Result<Option<Arc<Istio>>, CacheError> {
        self.istio.last_good()
    }

    /// The same for `config-gateway`.
    pub(crate) fn gateway_api(&self) -> Result<Option<Arc<GatewayApi>>, CacheError> {
        self.gateway_api.last_good()
    }

    /// `None` while a ConfigMap has been bad ever since the process began.
    pub(crate) fn current(&self) -> Result<Option<Config>, CacheError> {
        let both = self.istio.last_good()?.zip(self.network.last_good()?);
        let gateway_api = self.gateway_api.last_good()?;
        Ok(both.map(|(istio, network)| Config {
            settings: Arc::clone(&self.settings),
            istio,
            gateway_api,
            network,
        }))
    }

    pub(crate) fn assumed(&self) -> Result<Assumed, CacheError> {
        Ok(Assumed {
            istio: self.istio.read(|reading| reading.is_assumed)?,
            gateway_api: self.gateway_api.read(|reading| reading.is_assumed)?,
            network: self.network.read(|reading| reading.is_assumed)?,
        })
    }

    /// Calls `enqueue` when [`LiveConfig::current`] may have changed.
    pub(crate) fn on_change(&self, enqueue: impl Fn() + Clone + Send + Sync + 'static) {
        for cache in [&self.istio.cache, &self.gateway_api.cache, &self.network.cache] {
            let enqueue = enqueue.clone();
            cache.on_change(move |_| enqueue());
        }
    }

    /// A line for each ConfigMap that is bad now.
    pub(crate) fn mistakes(&self) -> Result<Vec<String>, CacheError> {
        let all = [
            self.istio.mistake()?,
            self.gateway_api.mistake()?,
            self.network.mistake()?,
            self.election.mistake()?,
        ];
        Ok(all
            .into_iter()
            .flatten()
            .map(|(map, mistake)| format!("{}: {mistake}", map.key))
            .collect())
    }

    pub(crate) fn leases(&self, class: Class) -> Vec<String> {
        // Upstream does not start on a bad ConfigMap, so then any Leases will do.
        let default = || Election::parse(&Strings::new(), &self.settings).ok().map(Arc::new);
        let election = self.election.last_good().ok().flatten().or_else(default);
        let mut leases = election.map(|election| election.leases(class)).unwrap_or_default();
        // Always take this Lease: installs detect each other by it, however they are configured.
        if !leases.iter().any(|lease| lease == class.first_lease()) {
            leases.push(class.first_lease().to_owned());
        }
        leases
    }
}

impl<T: Settings> Live<T> {
    fn watch(
        runtime: &mut Runtime,
        settings: &Arc<ClusterSettings>,
        cache: &'static str,
        name: &str,
        is_wanted: bool,
    ) -> Self {
        let watch = Watch::all(cache, Kind::built_in::<ConfigMap>()).only_if(is_wanted);
        let cache = runtime.cache(watch.namespace(&settings.namespace).named(name));
        let key = ObjectKey::new(&settings.namespace, name);
        Self { settings: Arc::clone(settings), key, cache, reading: Mutex::default() }
    }

    fn place(&self) -> (&Cache<Data>, &ObjectKey) {
        (&self.cache, &self.key)
    }

    fn last_good(&self) -> Result<Option<Arc<T>>, CacheError> {
        self.read(|reading| reading.last_good.clone())
    }

    fn mistake(&self) -> Result<Option<(ObjectVersion, Invalid)>, CacheError> {
        self.read(|reading| reading.of.clone().zip(reading.mistake.clone()))
    }

    fn read<R>(&self, look: impl FnOnce(&Reading<T>) -> R) -> Result<R, CacheError> {
        let map = self.cache.get(&self.key)?;
        let of = map.as_ref().map(|map| &map.target);
        let mut cached = self.reading.lock();
        let reading = match cached.take() {
            Some(reading) if reading.of.as_ref() == of => reading,
            old => {
                let was_assumed = old.as_ref().is_none_or(|old| old.is_assumed);
                let last_good = old.and_then(|old| old.last_good);
                let parse = |data| T::parse(data, &self.settings).map(Arc::new);
                let parsed = match (&map, &last_good) {
                    (Some(map), _) => parse(&map.data),
                    // The ConfigMap may be deleted only to be recreated, and the defaults would
                    // move every route.
                    (None, Some(last_good)) => Ok(Arc::clone(last_good)),
                    (None, None) => parse(&Strings::new()),
                };
                let mistake = parsed.as_ref().err().cloned();
                let is_assumed = was_assumed && (map.is_none() || mistake.is_some());
                Reading {
                    of: of.cloned(),
                    last_good: parsed.ok().or(last_good),
                    is_assumed,
                    mistake,
                }
            }
        };
        Ok(look(cached.insert(reading)))
    }

    async fn report(&self, writer: &Writer) -> anyhow::Result<Action> {
        let Some((map, mistake)) = self.mistake()? else { return Ok(Action::AwaitChange) };
        writer
            .raise_event(&self.cache, &map, &Warning::new("InvalidConfig", mistake.to_string()))
            .await;
        match self.last_good()? {
            Some(_) => bail!("{}: {mistake}; the last good settings stay in force", self.key),
            None => bail!("{}: {mistake}; what depends on it stays as it is until then", self.key),
        }
    }
}
