//! Bounds the total memory that concurrent writes of endpoints take.

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::subsets::Subsets;

/// The size of the budget. As JSON an address takes some kilobytes until its write ends.
const ADDRESSES: u32 = 10_000;

/// A write with at most this many addresses never waits, so large Services do not delay small ones.
const FEW: u32 = 200;

/// Limits how many addresses are being written to an API server at one time.
pub struct Budget(Semaphore);

impl Default for Budget {
    fn default() -> Self {
        Self(Semaphore::new(ADDRESSES as usize))
    }
}

impl Budget {
    /// Waits until there is room for `subsets`. A write that exceeds the whole budget
    /// takes all of it.
    pub async fn reserve(&self, subsets: &Subsets) -> Option<SemaphorePermit<'_>> {
        let count = u32::try_from(subsets.addresses().count()).unwrap_or(u32::MAX);
        if count <= FEW {
            return None;
        }
        self.0.acquire_many(count.min(ADDRESSES)).await.ok()
    }
}
