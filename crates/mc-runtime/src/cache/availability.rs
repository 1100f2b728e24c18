//! Whether something that comes and goes is there: an optional kind, or a group of Leases.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

/// See [`Cache::availability`](super::Cache::availability) and
/// [`Runtime::hold_leases`](crate::Runtime::hold_leases).
#[derive(Clone, Default)]
pub struct Availability(Arc<Shared>);

#[derive(Default)]
struct Shared {
    is_available: AtomicBool,
    subscribers: Mutex<Vec<Box<dyn Fn() + Send>>>,
}

impl Availability {
    /// A kind is available once it has been listed, until it is found missing or forbidden.
    pub fn is_available(&self) -> bool {
        self.0.is_available.load(Ordering::Relaxed)
    }

    /// Calls `enqueue` when that changes.
    pub fn on_change(&self, enqueue: impl Fn() + Send + 'static) {
        self.0.subscribers.lock().push(Box::new(enqueue));
    }

    pub(crate) fn set(&self, is_available: bool) {
        if self.0.is_available.swap(is_available, Ordering::Relaxed) != is_available {
            self.0.subscribers.lock().iter().for_each(|enqueue| enqueue());
        }
    }
}
