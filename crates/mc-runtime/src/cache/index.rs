//! The keys by which a cache finds objects, and announces their changes.

use std::hash::Hash;
use std::sync::Arc;

use mc_core::ObjectKey;

/// The type of a [`Projection::Index`](super::Projection::Index).
pub trait IndexKey: Clone + Ord + Hash + Send + Sync + 'static {
    /// The key that stands for the name of an object, if this type has such keys.
    fn of_name(_: ObjectKey) -> Option<Self> {
        None
    }

    /// The reverse of [`IndexKey::of_name`].
    fn as_name(&self) -> Option<&ObjectKey> {
        None
    }

    /// Returns `own`, the object's key, if this index key equals it, so both share one allocation.
    #[doc(hidden)]
    fn share(&self, _own: &Arc<ObjectKey>) -> Option<Arc<Self>> {
        None
    }
}

/// Most caches are indexed by the name of the object, or of the one that it belongs to.
impl IndexKey for ObjectKey {
    fn of_name(key: ObjectKey) -> Option<Self> {
        Some(key)
    }

    fn as_name(&self) -> Option<&ObjectKey> {
        Some(self)
    }

    fn share(&self, own: &Arc<ObjectKey>) -> Option<Arc<Self>> {
        (**own == *self).then(|| Arc::clone(own))
    }
}

/// For a cache that is indexed by name and by a `K` too.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum NameOr<K> {
    /// An object's namespace and name.
    Name(ObjectKey),
    /// The other index.
    Key(K),
}

impl<K> NameOr<K> {
    /// The `K`, or `None` if this key is a name.
    pub fn as_key(&self) -> Option<&K> {
        match self {
            Self::Name(_) => None,
            Self::Key(key) => Some(key),
        }
    }
}

impl<K: Clone + Ord + Hash + Send + Sync + 'static> IndexKey for NameOr<K> {
    fn of_name(key: ObjectKey) -> Option<Self> {
        Some(Self::Name(key))
    }

    fn as_name(&self) -> Option<&ObjectKey> {
        match self {
            Self::Name(key) => Some(key),
            Self::Key(_) => None,
        }
    }
}
