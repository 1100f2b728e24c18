//! What the caches keep of an Event. Each pod has several, so other fields are read on demand.

use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::json::Json;
use crate::kinds::event::subject_kind;
use crate::object::AsObject;
use crate::plan::Kind;

#[derive(Clone, PartialEq)]
pub(super) struct CachedEvent {
    /// The kind, name and uid of the involved object.
    about: Option<(Kind, Box<str>, Box<str>)>,
    count: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Body {
    involved_object: Value,
    count: Option<u64>,
    series: Value,
}

impl Projection for CachedEvent {
    type Body = Body;
    type Index = ObjectKey;

    fn project(
        _: Meta,
        Body { involved_object: about, count, series }: Body,
    ) -> anyhow::Result<Self> {
        let is_core = !about.text("apiVersion").contains('/');
        let kind = subject_kind(about.text("kind")).filter(|_| is_core);
        Ok(Self {
            about: kind.map(|kind| (kind, about.text("name").into(), about.text("uid").into())),
            count: count.max(series["count"].as_u64()).unwrap_or(0),
        })
    }

    fn index_by_body(&self, index: &mut Vec<ObjectKey>) {
        index.retain(|_| self.about.is_some());
    }

    /// An API server does not limit the length of the involved object's name and uid.
    fn weight(&self) -> usize {
        self.about.as_ref().map_or(0, |(_, name, uid)| name.len() + uid.len())
    }
}

impl AsObject for CachedEvent {
    fn to_json(&self) -> Value {
        let about = self
            .about
            .as_ref()
            .map(|(kind, name, uid)| json!({"kind": kind.name, "name": name, "uid": uid}));
        json!({"involvedObject": about, "count": self.count})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_counts_against_the_tenants_memory() {
        let involved_object = json!({"kind": "Pod", "name": "n".repeat(9000)});
        let event =
            CachedEvent::project(Meta::default(), Body { involved_object, ..Body::default() });
        assert_eq!(event.unwrap().weight(), 9000);
    }
}
