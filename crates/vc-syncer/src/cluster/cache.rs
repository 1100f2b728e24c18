//! One interface to the caches of all kinds, whatever each keeps of its objects.

use anyhow::Result;
use futures::FutureExt;
use futures::future::BoxFuture;
use mc_core::{ObjectKey, Warning};
use mc_runtime::cache::{Cache, CacheError, IndexKey, ObjectVersion};
use mc_runtime::writer::{Change, Writer};
use serde_json::Value;

use crate::object::{AsObject, Object};
use crate::plan::{Answer, LiveRead};

pub(crate) trait ObjectCache: Send + Sync {
    /// `list`, `has` and `names` are described in [`Lookup`](crate::plan::Lookup).
    fn list(&self, key: &ObjectKey) -> Result<Vec<Object>, CacheError>;
    fn has(&self, key: &ObjectKey) -> bool;
    fn names(&self, namespace: Option<&str>) -> Vec<ObjectKey>;

    /// The version of the object `key`, without parsing the object.
    fn version(&self, key: &ObjectKey) -> Option<ObjectVersion>;

    /// The object `key`, if it is terminating.
    fn terminating(&self, key: &ObjectKey) -> Option<Object>;

    /// The size of the largest data among the objects that are indexed by `key`.
    fn data_len(&self, key: &ObjectKey) -> usize;

    fn weight(&self) -> usize;

    /// Calls `notify` with each name under which something has changed.
    fn on_change(&self, notify: Box<dyn Fn(&ObjectKey) + Send + Sync>);

    /// Answers a live read of this kind from the API server.
    fn read<'a>(&'a self, read: &'a LiveRead) -> BoxFuture<'a, Result<Answer, CacheError>>;

    /// Calls [`Writer::apply`], and returns the version of the written object.
    fn apply<'a>(
        &'a self,
        writer: &'a Writer,
        change: Change,
    ) -> BoxFuture<'a, Result<Option<ObjectVersion>>>;

    /// [`Writer::post`].
    fn post<'a>(
        &'a self,
        writer: &'a Writer,
        key: &'a ObjectKey,
        subresource: &'static str,
        body: Value,
    ) -> BoxFuture<'a, Result<Option<Value>>>;

    /// [`Writer::raise_event_on`].
    fn raise_event<'a>(
        &'a self,
        writer: &'a Writer,
        kind: Option<(&'a str, &'a str)>,
        target: &'a ObjectVersion,
        warning: &'a Warning,
    ) -> BoxFuture<'a, bool>;
}

impl<P: AsObject> ObjectCache for Cache<P> {
    fn list(&self, key: &ObjectKey) -> Result<Vec<Object>, CacheError> {
        let Some(index) = P::Index::of_name(key.clone()) else { return Ok(Vec::new()) };
        Ok(Cache::list(self, &index)?.iter().map(|cached| Object::of(cached)).collect())
    }

    fn has(&self, key: &ObjectKey) -> bool {
        P::Index::of_name(key.clone()).is_some_and(|index| Cache::has(self, &index))
    }

    fn names(&self, namespace: Option<&str>) -> Vec<ObjectKey> {
        match namespace {
            Some(namespace) => self.keys_in(namespace),
            None => self.keys().iter().filter_map(IndexKey::as_name).cloned().collect(),
        }
    }

    fn version(&self, key: &ObjectKey) -> Option<ObjectVersion> {
        Some(self.named(key).ok()??.target.clone())
    }

    fn terminating(&self, key: &ObjectKey) -> Option<Object> {
        let cached = self.named(key).ok()??;
        cached.is_terminating().then(|| Object::of(&cached))
    }

    fn data_len(&self, key: &ObjectKey) -> usize {
        let indexed =
            P::Index::of_name(key.clone()).and_then(|index| Cache::list(self, &index).ok());
        indexed.iter().flatten().map(|cached| cached.data_len()).max().unwrap_or(0)
    }

    fn weight(&self) -> usize {
        Cache::weight(self)
    }

    fn on_change(&self, notify: Box<dyn Fn(&ObjectKey) + Send + Sync>) {
        Cache::on_change(self, move |index| index.as_name().into_iter().for_each(&notify));
    }

    fn read<'a>(&'a self, read: &'a LiveRead) -> BoxFuture<'a, Result<Answer, CacheError>> {
        let answer = async move {
            let objects = match read {
                LiveRead::Get(_, _, key) => self.fetch(key).await?.iter().map(Object::of).collect(),
                LiveRead::GetFull(_, _, key) => {
                    let full = self.fetch_as::<Value>(key).await?;
                    full.into_iter().map(Object::of_full).collect()
                }
                LiveRead::List(_, namespace) => {
                    self.fetch_in(namespace).await?.iter().map(Object::of).collect()
                }
                LiveRead::HasSubresource(_, name) => {
                    return self.has_subresource(name).await.map(Answer::Whether);
                }
                LiveRead::HasStatus(_) => {
                    return self.has_status_subresource().await.map(Answer::Whether);
                }
                LiveRead::IsServed(..) => return self.is_served().await.map(Answer::Whether),
                LiveRead::HasObjects { .. } | LiveRead::Identity => {
                    return Err(CacheError::NotSynced);
                }
            };
            Ok(Answer::Objects(objects))
        };
        answer.boxed()
    }

    fn apply<'a>(
        &'a self,
        writer: &'a Writer,
        change: Change,
    ) -> BoxFuture<'a, Result<Option<ObjectVersion>>> {
        async move { Ok(writer.apply(self, change).await?.map(|written| written.target)) }.boxed()
    }

    fn post<'a>(
        &'a self,
        writer: &'a Writer,
        key: &'a ObjectKey,
        subresource: &'static str,
        body: Value,
    ) -> BoxFuture<'a, Result<Option<Value>>> {
        writer.post(self, key, subresource, body).boxed()
    }

    fn raise_event<'a>(
        &'a self,
        writer: &'a Writer,
        kind: Option<(&'a str, &'a str)>,
        target: &'a ObjectVersion,
        warning: &'a Warning,
    ) -> BoxFuture<'a, bool> {
        writer.raise_event_on(self, kind, target, warning).boxed()
    }
}
