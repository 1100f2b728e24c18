//! The importer's queue key. The leader's imports and the objects made from them are indexed by the
//! same key, so a change on either side enqueues it.

use std::fmt;

use mc_core::ObjectKey;
use mc_runtime::cache::IndexKey;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum ImportKey {
    /// A Service, by the exported Service's key.
    Service(ObjectKey),
    /// `Cluster` and `Label` hold the import's name.
    Cluster(String),
    Label(String),
    /// A policy, by its name without the import prefix.
    Policy(String),
    /// A label's number. It is only looked up, to see who has it.
    LabelId(i64),
}

impl IndexKey for ImportKey {}

impl mc_runtime::queue::Key for ImportKey {
    /// Services are grouped by namespace, so that a thousand labels do not delay one.
    fn group(&self) -> &str {
        if let Self::Service(key) = self { &key.namespace } else { "" }
    }
}

impl fmt::Display for ImportKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(key) => write!(f, "service {key}"),
            Self::Cluster(name) => write!(f, "cluster {name}"),
            Self::Label(name) => write!(f, "label {name}"),
            Self::Policy(name) => write!(f, "policy {name}"),
            Self::LabelId(id) => write!(f, "label ID {id}"),
        }
    }
}
