//! Whether an optional kind is really there, or its cache only counts as empty.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

/// See [`Cache::availability`](super::Cache::availability).
#[derive(Clone, Default)]
pub struct Availability(Arc<Shared>);

#[derive(Default)]
struct Shared {
    is_available: AtomicBool,
    subscribers: Mutex<Vec<Box<dyn Fn() + Send>>>,
}

impl Availability {
    /// Whether the kind has been listed, and has not been found missing or forbidden since.
    pub fn is_available(&self) -> bool {
        self.0.is_available.load(Ordering::Relaxed)
    }

    /// Calls `enqueue` when that changes.
    pub fn on_change(&self, enqueue: impl Fn() + Send + 'static) {
        self.0.subscribers.lock().push(Box::new(enqueue));
    }

    pub(super) fn set(&self, is_available: bool) {
        if self.0.is_available.swap(is_available, Ordering::Relaxed) != is_available {
            self.0.subscribers.lock().iter().for_each(|enqueue| enqueue());
        }
    }
}
