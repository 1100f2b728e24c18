//! List calls. They have the lowest rate limits, so callers that want the same list share a call.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_sdk_servicediscovery::operation::RequestId;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Error;

pub(super) type Named<T> = Arc<BTreeMap<String, T>>;
type Answer<T> = Result<Named<T>, Error>;

/// The answers to one list call.
pub(super) struct Listing<T> {
    /// The latest answer, with the time at which its call began.
    latest: Mutex<Option<(Instant, Answer<T>)>>,
    /// The latest successful answer. Ids do not change, so its entries stay usable after an error.
    good: Mutex<Option<Named<T>>>,
    turn: tokio::sync::Mutex<()>,
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { latest: Mutex::default(), good: Mutex::default(), turn: Default::default() }
    }
}

impl<T: Clone> Listing<T> {
    /// What the last good answer has under `name`, however old it is. Only a hit can be trusted.
    pub(super) fn peek(&self, name: &str) -> Option<T> {
        self.good.lock().as_ref()?.get(name).cloned()
    }

    /// Whether a call has succeeded, however long ago.
    pub(super) fn is_known(&self) -> bool {
        self.good.lock().is_some()
    }

    /// Forgets one entry, which has turned out to be gone. The others are as good as before.
    pub(super) fn forget(&self, name: &str) {
        *self.latest.lock() = None;
        if let Some(good) = &mut *self.good.lock() {
            Arc::make_mut(good).remove(name);
        }
    }

    /// The answer to a call that began at `since` or later. Makes `call` only if there is none yet.
    pub(super) async fn newer_than(
        &self,
        since: Instant,
        call: impl Future<Output = Result<BTreeMap<String, T>, Error>>,
    ) -> Answer<T> {
        let _turn = self.turn.lock().await;
        let latest = self.latest.lock().clone();
        if let Some((_, answer)) = latest.filter(|(began, _)| *began >= since) {
            return answer;
        }
        let began = Instant::now();
        let answer = call.await.map(Arc::new);
        if let Ok(good) = &answer {
            *self.good.lock() = Some(Arc::clone(good));
        }
        *self.latest.lock() = Some((began, answer.clone()));
        answer
    }
}

/// The namespaces, by id, whose lists of services a write is waiting for. A new process lists every
/// namespace, which takes minutes in a large account.
#[derive(Default)]
pub(super) struct Priority(watch::Sender<Vec<String>>);

/// Ends a namespace's priority when it is dropped.
pub(super) struct Prioritised<'a>(&'a Priority, &'a str);

impl Priority {
    pub(super) fn give_to<'a>(&'a self, namespace: &'a str) -> Prioritised<'a> {
        self.0.send_modify(|first| first.push(namespace.to_owned()));
        Prioritised(self, namespace)
    }

    /// Waits while only other lists have priority. `None` stands for the whole account.
    pub(super) async fn turn_of(&self, namespace: Option<&str>) {
        let is_ours = |first: &Vec<String>| first.iter().any(|id| Some(&**id) == namespace);
        // `self` owns the sender, so this cannot fail.
        let _ = self.0.subscribe().wait_for(|first| first.is_empty() || is_ours(first)).await;
    }
}

impl Drop for Prioritised<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|first| {
            first.iter().position(|id| id == self.1).map(|at| first.swap_remove(at));
        });
    }
}

/// The entries of `page`. AWS may leave an empty list out, but never its request id as well.
pub(super) fn entries<T>(list: Option<Vec<T>>, page: &impl RequestId) -> Result<Vec<T>, Error> {
    list.or_else(|| page.request_id().map(|_| Vec::new())).ok_or_else(Error::empty_answer)
}

/// Follows a list to its end. `page` takes a token, and returns some entries and the next token.
/// Cloud Map filters after paging, so an empty page is not the end.
pub(super) async fn all_pages<T, Page>(
    page: impl Fn(Option<String>) -> Page,
) -> Result<Vec<T>, Error>
where
    Page: Future<Output = Result<(Vec<T>, Option<String>), Error>>,
{
    let (mut all, mut token) = (Vec::new(), None);
    loop {
        let (entries, next) = page(token).await?;
        all.extend(entries);
        token = next.filter(|next| !next.is_empty());
        if token.is_none() {
            return Ok(all);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn other_lists_wait_until_no_write_waits_for_one() {
        let priority = Priority::default();
        let may_go = || {
            [Some("a"), Some("b"), None].map(|list| priority.turn_of(list).now_or_never().is_some())
        };
        let mut writes = vec![priority.give_to("a"), priority.give_to("a")];
        while !writes.is_empty() {
            assert_eq!(may_go(), [true, false, false]);
            writes.pop();
        }
        assert_eq!(may_go(), [true; 3]);
    }

    #[tokio::test]
    async fn neither_a_failed_call_nor_one_lost_entry_costs_the_others() {
        let listing = Listing::default();
        let later = || Instant::now() + std::time::Duration::from_secs(1);
        let both = BTreeMap::from([("a".to_owned(), 1), ("b".to_owned(), 2)]);
        assert!(listing.newer_than(later(), async { Ok(both) }).await.is_ok());
        assert!(listing.newer_than(later(), async { Err(Error::Throttled) }).await.is_err());
        listing.forget("a");
        assert_eq!((listing.peek("a"), listing.peek("b")), (None, Some(2)));
    }
}
