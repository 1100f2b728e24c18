//! What becomes of each kind of import. Nothing here makes a call.

pub(super) mod cluster;
pub(super) mod endpoints;
pub(super) mod identity;
pub(super) mod policy;
pub(super) mod service;
pub(super) mod service_import;
pub(super) mod slices;
#[cfg(test)]
mod tests;

use antrea_mc_api::exchange::{Payload, ResourceKind};
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;

pub(super) enum Step {
    /// Waits for a heartbeat that is newer than the import. It comes before anything is made of an
    /// import, so that a leader which later loses that import loses a heartbeat with it.
    AwaitHeartbeat,
    Write(Kind, Change),
    /// Tells the owner of the import of this kind why it is not imported. What was made from it
    /// earlier stays.
    Skip(ResourceKind, String),
    /// Ends the plan if a LabelIdentity still has this number. Its deletion enqueues the key again.
    RequireFreeId(u32),
}

/// A kind of object that is made from imports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Service,
    ServiceImport,
    Slice,
    Endpoints,
    ClusterInfoImport,
    LabelIdentity,
    Policy,
}

impl Kind {
    fn delete<P>(self, object: &Cached<P>) -> Step {
        Step::Write(self, Change::delete(object))
    }
}

/// The plan for an import of `kind` whose `payload` is not of that kind.
fn malformed(kind: ResourceKind, payload: &Result<Payload, String>) -> Vec<Step> {
    vec![Step::Skip(kind, payload.as_ref().err().cloned().unwrap_or_default())]
}
