//! Lets only one large Ingress be reconciled at a time, which bounds the memory of all workers. The
//! other large ones wait without a worker, so they do not delay small ones.

use std::collections::VecDeque;

use mc_core::ObjectKey;
use mc_runtime::queue::Queue;
use parking_lot::Mutex;

/// More bytes of JSON than this, in an Ingress or in its routes, make it large.
pub(super) const LARGE: usize = 16 << 10;

/// More bytes than this make a Secret large. The limit is higher, since a Secret is only copied.
pub(super) const LARGE_SECRET: usize = 64 << 10;

pub(super) struct Turns {
    queue: Queue<ObjectKey>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    current: Option<ObjectKey>,
    waiting: VecDeque<ObjectKey>,
}

/// A guard for one reconcile. Dropping it ends the key's turn, if it has taken one.
pub(super) struct Ticket<'a> {
    turns: &'a Turns,
    key: &'a ObjectKey,
}

impl Turns {
    pub(super) fn new(queue: Queue<ObjectKey>) -> Self {
        Self { queue, state: Mutex::default() }
    }

    pub(super) fn ticket<'a>(&'a self, key: &'a ObjectKey) -> Ticket<'a> {
        Ticket { turns: self, key }
    }
}

impl Ticket<'_> {
    /// Whether the reconcile may go on. If not, its key is enqueued again when its turn comes.
    pub(super) fn take_turn(&self) -> bool {
        let mut state = self.turns.state.lock();
        let has_turn = state.current.get_or_insert_with(|| self.key.clone()) == self.key;
        if !has_turn && !state.waiting.contains(self.key) {
            state.waiting.push_back(self.key.clone());
        }
        has_turn
    }
}

/// Every reconcile passes a free turn on, since the key that was enqueued for the turn may no
/// longer need it.
impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut state = self.turns.state.lock();
        state.current.take_if(|current| current == self.key);
        if state.current.is_none()
            && let Some(next) = state.waiting.pop_front()
        {
            self.turns.queue.enqueue(next);
        }
    }
}
