//! What the caches keep of a Node: not its lists of images and volumes, which are most of it.

use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use serde_json::Value;
use serde_json::value::to_raw_value;

use crate::conversion::node::UNSCHEDULABLE;
use crate::json::Json;
use crate::object::{AsObject, CachedObject, Fields};

#[derive(Clone, PartialEq)]
pub(crate) struct CachedNode {
    object: CachedObject,
    pub cordoned_since: Option<Timestamp>,
}

impl Projection for CachedNode {
    type Body = Fields;
    type Index = ObjectKey;

    fn project(mut meta: Meta, mut fields: Fields) -> anyhow::Result<Self> {
        if let Some(status) = fields.get_mut("status") {
            let mut parts: Fields = serde_json::from_str(status.get())?;
            parts.retain(|name, _| {
                !["images", "volumesInUse", "volumesAttached"].contains(&name.as_str())
            });
            *status = to_raw_value(&parts)?;
        }
        meta.annotations.clear();
        let spec: Value = serde_json::from_str(fields.get("spec").map_or("{}", |spec| spec.get()))?;
        // The node controller dates this taint when it adds it to a cordoned node.
        let cordon = spec.item("taints", "key", UNSCHEDULABLE);
        let cordoned_since = cordon.and_then(|taint| taint.text("timeAdded").parse().ok());
        Ok(Self { object: CachedObject::new(&meta, fields)?, cordoned_since })
    }

    fn weight(&self) -> usize {
        self.object.weight()
    }
}

impl AsObject for CachedNode {
    fn to_json(&self) -> Value {
        self.object.to_json()
    }
}
