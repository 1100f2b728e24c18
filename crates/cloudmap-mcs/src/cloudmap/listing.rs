//! List calls. They are the scarcest, so those who want the same one share it.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_sdk_servicediscovery::operation::RequestId;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Error;

pub(super) type Named<T> = Arc<BTreeMap<String, T>>;
type Answer<T> = Result<Named<T>, Error>;

/// The latest answer to one list call.
pub(super) struct Listing<T> {
    /// With the time at which the call began.
    latest: Mutex<Option<(Instant, Answer<T>)>>,
    turn: tokio::sync::Mutex<()>,
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { latest: Mutex::default(), turn: tokio::sync::Mutex::default() }
    }
}

impl<T: Clone> Listing<T> {
    /// What the latest answer has under `name`, however old it is. Only a hit can be trusted.
    pub(super) fn peek(&self, name: &str) -> Option<T> {
        self.latest.lock().as_ref()?.1.as_ref().ok()?.get(name).cloned()
    }

    /// Whether the latest call succeeded, however long ago.
    pub(super) fn is_known(&self) -> bool {
        matches!(*self.latest.lock(), Some((_, Ok(_))))
    }

    pub(super) fn forget(&self) {
        *self.latest.lock() = None;
    }

    /// The answer to a call that began after `since`: somebody else's, or else `call`.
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
        *self.latest.lock() = Some((began, answer.clone()));
        answer
    }
}

/// The entries of `page`. AWS may leave an empty list out, but never its request id as well.
pub(super) fn entries<T>(list: Option<Vec<T>>, page: &impl RequestId) -> Result<Vec<T>, Error> {
    list.or_else(|| page.request_id().map(|_| Vec::new())).ok_or_else(Error::empty_answer)
}

/// Follows a list to its end. Cloud Map filters after paging, so an empty page is not the end.
pub(super) struct Pages(Option<Option<String>>);

impl Default for Pages {
    fn default() -> Self {
        Self(Some(None))
    }
}

impl Pages {
    /// The token to send, which is none for the first page; `None` after the last.
    pub(super) fn next_token(&mut self) -> Option<Option<String>> {
        self.0.take()
    }

    pub(super) fn follow(&mut self, token: Option<String>) {
        self.0 = token.filter(|token| !token.is_empty()).map(Some);
    }
}
