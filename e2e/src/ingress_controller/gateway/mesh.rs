//! What istiod would know.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::core::DynamicObject;
use kube::runtime::watcher;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::{Kind, kinds};

const FOLLOWED: [Kind; 5] =
    [kinds::GATEWAY, kinds::VIRTUAL_SERVICE, kinds::SERVICE, kinds::SLICE, kinds::SECRET];

const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Mesh {
    live: Mutex<Arc<View>>,
    frozen: Mutex<Option<Arc<View>>>,
    /// Gains a permit for each kind that has been listed.
    listed: Semaphore,
}

/// The objects at one moment, by kind and then by `namespace/name`.
#[derive(Clone)]
pub(super) struct View {
    /// The gateway pod's namespace.
    pub namespace: String,
    objects: BTreeMap<&'static str, BTreeMap<String, Arc<Value>>>,
}

impl Mesh {
    pub(super) async fn follow(
        client: &Client,
        namespace: &str,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let view = View { namespace: namespace.to_owned(), objects: BTreeMap::new() };
        let mesh = Arc::new(Self {
            live: Arc::new(view).into(),
            frozen: None.into(),
            listed: Semaphore::new(0),
        });
        for kind in FOLLOWED {
            // A gateway can read only the certificates of its own namespace.
            let api = match kind.1 {
                "Secret" => Api::namespaced_with(client.clone(), namespace, &kind.resource()),
                _ => Api::all_with(client.clone(), &kind.resource()),
            };
            tasks.spawn(Arc::clone(&mesh).watch(kind, api));
        }
        for _ in FOLLOWED {
            mesh.listed.acquire().await.into_iter().for_each(|permit| permit.forget());
        }
        mesh
    }

    pub(super) fn view(&self) -> Arc<View> {
        self.frozen.lock().clone().unwrap_or_else(|| self.live.lock().clone())
    }

    pub(super) fn set_lagging(&self, is_lagging: bool) {
        *self.frozen.lock() = is_lagging.then(|| self.live.lock().clone());
    }

    async fn watch(self: Arc<Self>, kind: Kind<'static>, api: Api<DynamicObject>) {
        let key = |object: &DynamicObject| {
            format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
        };
        let list_and_watch = || watcher(api.clone(), Config::default()).boxed();
        let (mut events, mut listing) = (list_and_watch(), BTreeMap::new());
        while let Some(event) = events.next().await {
            let Ok(event) = event
                .inspect_err(|error| eprintln!("the gateway cannot watch {}: {error}", kind.1))
            else {
                // A watch that was resumed on a restored server would stay silent.
                sleep(RETRY).await;
                events = list_and_watch();
                continue;
            };
            let mut view = self.live.lock();
            let objects = Arc::make_mut(&mut view).objects.entry(kind.1).or_default();
            match event {
                Event::Init => listing.clear(),
                Event::InitApply(object) => {
                    drop(listing.insert(key(&object), json!(object).into()))
                }
                Event::InitDone => {
                    *objects = std::mem::take(&mut listing);
                    self.listed.add_permits(1);
                }
                Event::Apply(object) => drop(objects.insert(key(&object), json!(object).into())),
                Event::Delete(object) => drop(objects.remove(&key(&object))),
            }
        }
    }
}

impl View {
    pub(super) fn all(&self, kind: Kind) -> impl Iterator<Item = (&str, &Value)> {
        self.objects
            .get(kind.1)
            .into_iter()
            .flatten()
            .map(|(key, object)| (key.as_str(), &**object))
    }

    pub(super) fn get(&self, kind: Kind, key: &str) -> Option<&Value> {
        self.objects.get(kind.1)?.get(key).map(|object| &**object)
    }
}
