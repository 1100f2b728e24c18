//! Digests, which the caches keep in place of content that is only compared.

use std::hash::{DefaultHasher, Hash, Hasher};

/// The hash is not stable across releases, so it must never leave the process.
pub(crate) fn digest(content: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    hasher.finish()
}
