//! EndpointSlices as plain data, and the plan that packs endpoints into them.

mod content;
mod groups;
mod plan;
#[cfg(test)]
mod tests;

pub use content::{Backend, SliceContent, SliceFields};
pub use plan::{EndpointSliceChanges, EndpointSlicePlan};
