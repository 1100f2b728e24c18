//! What the caches keep of a Node: not its lists of images and volumes, which are most of it.

use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use serde_json::Value;
use serde_json::value::to_raw_value;

use crate::object::{AsObject, CachedObject, Fields};

#[derive(Clone, PartialEq)]
pub(super) struct CachedNode(CachedObject);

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
        CachedObject::new(&meta, fields).map(Self)
    }

    fn weight(&self) -> usize {
        self.0.weight()
    }
}

impl AsObject for CachedNode {
    fn to_json(&self) -> Value {
        self.0.to_json()
    }
}
