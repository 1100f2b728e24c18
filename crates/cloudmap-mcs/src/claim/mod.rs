//! Lets only one cluster write under a cluster id.
//!
//! A clone of a cluster's etcd shares all that the cluster stores, and so does the cluster itself
//! after a restore. Only whether the earlier process still runs tells the two apart. So each
//! leading process registers a [`Claim`](crate::format::Claim), and one that finds a holder with
//! its own cluster's uid waits for that to answer. A holder with another uid is never replaced
//! unless an administrator says so.

mod annotations;
mod directory;
mod id_ownership;

pub(crate) use self::annotations::{Annotations, Stored, Twin};
pub(crate) use self::directory::{Directory, ExportState};
pub(crate) use self::id_ownership::{IdOwnership, LIFETIME, NotHolder, OwnershipDecision, Role};
