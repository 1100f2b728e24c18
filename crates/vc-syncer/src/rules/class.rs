//! Public StorageClasses, PriorityClasses and CRDs, which every tenant is shown.

use anyhow::Result;
use serde_json::Value;

use super::{Scene, Upward};
use crate::conversion::{keys, upward};
use crate::json::Json;

#[derive(PartialEq)]
pub(super) enum Rule {
    Class,
    Crd,
}

impl Upward for Rule {
    fn show(&self, scene: &Scene<'_>, source: &Value) -> Result<Option<Value>> {
        Ok(self.is_ours(source).then(|| match self {
            Self::Class => upward::virtual_class(source),
            Self::Crd => upward::virtual_crd(scene.conversion, source),
        }))
    }

    /// A view keeps the labels of its source.
    fn is_ours(&self, object: &Value) -> bool {
        object.label(keys::PUBLIC) == "true"
    }

    fn update(&self, wanted: &Value, view: &mut Value) {
        let held = std::mem::replace(view, wanted.clone());
        ["metadata", "status"].iter().for_each(|field| view.follow(&held, field));
    }

    /// Most of a class cannot change, so its source has been replaced too. A CRD would take the
    /// tenant's objects with it.
    fn is_replaceable(&self) -> bool {
        *self == Self::Class
    }
}
