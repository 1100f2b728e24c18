//! What one run of the importer is about. The leader's imports and the objects made from them
//! are filed under the same one, so a change on either side wakes it.

use std::fmt;

use mc_core::ObjectKey;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// By the exported Service's key.
    Service(ObjectKey),
    /// These two by the import's name.
    Cluster(String),
    Label(String),
    /// By the name without its prefix.
    Policy(String),
    /// A label's number. It is only looked up, to see who has it.
    Id(String),
}

impl Topic {
    pub(crate) fn key(&self) -> ObjectKey {
        let (namespace, sort, name) = match self {
            Self::Service(key) => (&*key.namespace, "service", &key.name),
            Self::Cluster(name) => ("", "cluster", name),
            Self::Label(name) => ("", "label", name),
            Self::Policy(name) => ("", "policy", name),
            Self::Id(id) => ("", "id", id),
        };
        ObjectKey::new(namespace, format!("{sort}/{name}"))
    }

    pub(crate) fn of(key: &ObjectKey) -> Option<Self> {
        let (sort, name) = key.name.split_once('/')?;
        let topic = match sort {
            "service" => return Some(Self::Service(key.sibling(name))),
            "cluster" => Self::Cluster,
            "label" => Self::Label,
            "policy" => Self::Policy,
            _ => Self::Id,
        };
        Some(topic(name.to_owned()))
    }
}

impl mc_runtime::queue::Key for Topic {
    /// So a thousand labels do not hold up a Service.
    fn group(&self) -> &str {
        if let Self::Service(key) = self { &key.namespace } else { "" }
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key().fmt(f)
    }
}
