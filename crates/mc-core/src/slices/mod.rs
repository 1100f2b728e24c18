//! EndpointSlices as plain data, and the plan that packs endpoints into them.

mod content;
mod groups;
mod plan;
#[cfg(test)]
mod tests;

pub use crate::model::Backend;
pub use content::{SliceContent, SliceFields};
pub use plan::{EndpointSliceChanges, EndpointSlicePlan};
