//! Watches the state directly, bypassing the proxies, and records each fact that vanishes, however
//! briefly.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use kube::core::DynamicObject;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::facts::{self, Fact, State};
use super::script::Scenario;
use super::{labeller, replacement};
use crate::emulator::Emulator;
use crate::{kinds, until_eq};

/// How many times each subject has vanished.
pub(super) type Losses = BTreeMap<String, u32>;

pub(super) struct Observer {
    seen: Arc<Mutex<Seen>>,
    watches: JoinSet<()>,
}

#[derive(Default)]
struct Seen {
    /// By watch, and then by uid.
    objects: BTreeMap<Source, HashMap<String, (Value, Vec<Fact>)>>,
    instances: Vec<Fact>,
    /// How many facts each subject has.
    counts: HashMap<String, u32>,
    losses: Losses,
    /// The watches that have yet to finish their first list.
    unlisted: BTreeSet<Source>,
    offences: Vec<String>,
    /// The cached result of `state()`, cleared on any change.
    state: Option<Arc<State>>,
}

/// A cluster and a kind.
type Source = (usize, &'static str);

impl Observer {
    pub(super) fn start(scenario: &Scenario) -> Self {
        let mut observer = Self { seen: Arc::default(), watches: JoinSet::new() };
        observer.watch(scenario);
        observer
    }

    /// Starts over, as a watch must after a restore, and waits until all is listed.
    pub(super) async fn list_again(&mut self, scenario: &Scenario) -> Result<()> {
        self.watches.shutdown().await;
        self.watch(scenario);
        until_eq("the observer's lists", 0, async || Ok(self.seen.lock().unlisted.len())).await
    }

    fn watch(&mut self, scenario: &Scenario) {
        for (number, (cluster, kinds)) in
            scenario.clusters.iter().zip(&scenario.observed).enumerate()
        {
            for &kind in kinds {
                let (name, normalize) = (cluster.name.clone(), scenario.normalize);
                let describe = move |object: &Value| {
                    let mut object = object.clone();
                    labeller::normalize(&mut object);
                    normalize(&mut object);
                    facts::of_object(&name, kind.1, object)
                };
                let api = Api::all_with(cluster.client.clone(), &kind.resource());
                self.seen.lock().unlisted.insert((number, kind.1));
                self.watches.spawn(follow(api, Arc::clone(&self.seen), (number, kind), describe));
            }
        }
    }

    /// Polls Cloud Map, which has no watch. Each change takes several polls, so none is missed.
    pub(super) fn look_at(&self, cloud_map: &Emulator) {
        let describe = |(service, id, attributes): (String, String, _)| {
            facts::of_instance(&service, &id, attributes)
        };
        let new = Vec::from_iter(cloud_map.all_instances().into_iter().map(describe));
        let mut seen = self.seen.lock();
        if new != seen.instances {
            let old = std::mem::replace(&mut seen.instances, new.clone());
            seen.count(&old, &new);
        }
    }

    pub(super) fn state(&self) -> Arc<State> {
        let mut seen = self.seen.lock();
        let state = seen.state.take().unwrap_or_else(|| {
            let objects = seen.objects.values().flat_map(HashMap::values);
            let allocated = objects
                .flat_map(|(object, _)| [&object["metadata"]["uid"], &object["spec"]["clusterIP"]]);
            let in_use = BTreeSet::from_iter(allocated.filter_map(Value::as_str));
            Arc::new(facts::state(seen.facts(), &in_use))
        });
        Arc::clone(seen.state.insert(state))
    }

    /// Whether one fact has all of `words`.
    pub(super) fn has(&self, words: &str) -> bool {
        self.seen.lock().facts().any(|fact| fact.says(words))
    }

    /// What `react` makes of each object, given with its cluster.
    pub(super) fn each<All: IntoIterator>(
        &self,
        react: impl Fn(usize, &Value) -> All,
    ) -> Vec<All::Item> {
        let seen = self.seen.lock();
        let all = seen.objects.iter().flat_map(|(&(cluster, _), objects)| {
            objects.values().map(move |(object, _)| (cluster, object))
        });
        all.flat_map(|(cluster, object)| react(cluster, object)).collect()
    }

    /// Takes a violation of an invariant, if one has been seen.
    pub(super) fn take_offence(&self) -> Option<String> {
        self.seen.lock().offences.pop()
    }

    /// Takes the losses since the last call.
    pub(super) fn take_losses(&self) -> Losses {
        std::mem::take(&mut self.seen.lock().losses)
    }
}

async fn follow(
    api: Api<DynamicObject>,
    seen: Arc<Mutex<Seen>>,
    (cluster, kind): (usize, crate::Kind<'static>),
    describe: impl Fn(&Value) -> Vec<Fact>,
) {
    let (source, mut listed) = ((cluster, kind.1), HashMap::new());
    let hold = |object: DynamicObject| {
        // The items of a list have no `apiVersion` or `kind`.
        let mut object = json!(object);
        (object["apiVersion"], object["kind"]) = (kind.0.into(), kind.1.into());
        (!replacement::is_one(&object)).then(|| describe(&object)).map(|facts| (object, facts))
    };
    let uid = |object: &DynamicObject| object.uid().unwrap_or_default();
    let mut events = watcher::watcher(api, watcher::Config::default()).boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Apply(object)) => {
                let (mut seen, uid, new) = (seen.lock(), uid(&object), hold(object));
                let old = seen.objects.get(&source).and_then(|objects| objects.get(&uid));
                let violation = old
                    .zip(new.as_ref())
                    .and_then(|(old, new)| labeller::violation(&old.0, &new.0));
                seen.offences.extend(violation);
                seen.set(source, &uid, new);
            }
            Ok(Event::Delete(object)) => seen.lock().set(source, &uid(&object), None),
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => drop(listed.insert(uid(&object), hold(object))),
            Ok(Event::InitDone) => {
                let mut seen = seen.lock();
                for uid in seen.objects.entry(source).or_default().keys() {
                    listed.entry(uid.clone()).or_default();
                }
                // Apply deletions first, so that a recreated object counts as a loss. For slices
                // apply them last, since an endpoint that moved to another slice was not lost.
                let mut changes = Vec::from_iter(listed.drain());
                changes.sort_by_key(|(_, new)| new.is_some() != (kind.1 == kinds::SLICE.1));
                changes.into_iter().for_each(|(uid, new)| seen.set(source, &uid, new));
                seen.unlisted.remove(&source);
            }
            // The API server is being restarted.
            Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
        }
    }
}

impl Seen {
    fn facts(&self) -> impl Iterator<Item = &Fact> {
        let objects = self.objects.values().flat_map(HashMap::values);
        objects.flat_map(|(_, facts)| facts).chain(&self.instances)
    }

    fn set(&mut self, source: Source, uid: &str, new: Option<(Value, Vec<Fact>)>) {
        let (objects, facts) = (self.objects.entry(source).or_default(), |held: (_, _)| held.1);
        let added = new.as_ref().map(|(_, facts)| facts.clone());
        let old = match new {
            Some(new) => objects.insert(uid.to_owned(), new),
            None => objects.remove(uid),
        };
        self.count(&old.map(facts).unwrap_or_default(), &added.unwrap_or_default());
    }

    fn count(&mut self, old: &[Fact], new: &[Fact]) {
        self.state = None;
        for fact in new {
            *self.counts.entry(fact.subject.clone()).or_default() += 1;
        }
        for Fact { subject, .. } in old {
            let count = self.counts.entry(subject.clone()).or_default();
            *count -= 1;
            if *count == 0 {
                self.counts.remove(subject);
                *self.losses.entry(subject.clone()).or_default() += 1;
            }
        }
    }
}
