//! Stands in a cache for content that is only ever compared.

use std::hash::{DefaultHasher, Hash, Hasher};

/// It never leaves the process.
pub(crate) fn digest(content: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    hasher.finish()
}
