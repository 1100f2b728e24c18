//! A cache without its projection's type. Code that takes this is in the binary once, and not once
//! for each projection.

use super::{Cache, Epoch, ObjectVersion, Projection, RawObject, Source};

pub(crate) trait AnyCache: Sync {
    fn source(&self) -> &Source;

    fn epoch(&self) -> Epoch;

    /// Whether just this version is cached.
    fn has_version(&self, target: &ObjectVersion) -> bool;

    fn remember_write(&self, sent_in: Epoch, object: RawObject);

    fn remember_delete(&self, target: &ObjectVersion);
}

impl<P: Projection> AnyCache for Cache<P> {
    fn source(&self) -> &Source {
        &self.0.source
    }

    fn epoch(&self) -> Epoch {
        self.0.store.lock().epoch()
    }

    fn has_version(&self, target: &ObjectVersion) -> bool {
        self.0.store.lock().version(target).is_some()
    }

    fn remember_write(&self, sent_in: Epoch, object: RawObject) {
        self.update(|store| store.on_written(sent_in, object));
    }

    fn remember_delete(&self, target: &ObjectVersion) {
        self.update(|store| store.on_deleted(target));
    }
}
