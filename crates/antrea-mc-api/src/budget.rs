//! Bounds the memory that writes of endpoints take between them.

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::subsets::Subsets;

/// As JSON an address takes some kilobytes, for as long as its write lasts.
const ADDRESSES: u32 = 10_000;

/// A write of no more than this never waits, so small Services are not held up by large ones.
const FEW: u32 = 200;

/// The addresses that may be on their way to an API server at one time.
pub struct Budget(Semaphore);

impl Default for Budget {
    fn default() -> Self {
        Self(Semaphore::new(ADDRESSES as usize))
    }
}

impl Budget {
    /// Waits until there is room for `subsets`. What is larger than the whole budget goes alone.
    pub async fn reserve(&self, subsets: &Subsets) -> Option<SemaphorePermit<'_>> {
        let count = u32::try_from(subsets.addresses().count()).unwrap_or(u32::MAX);
        if count <= FEW {
            return None;
        }
        self.0.acquire_many(count.min(ADDRESSES)).await.ok()
    }
}
