//! Instances as the mirror keeps them. A cluster's endpoints on one port differ only in their
//! backend, which is a third of their size.

use mc_core::slices::Backend;

use crate::format::{Instance, InstanceId, Instances};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Packed {
    shapes: Box<[Instance]>,
    /// Each instance's id, its index in `shapes`, and its backend if it is an endpoint.
    entries: Box<[(InstanceId, usize, Option<Backend>)]>,
}

impl Packed {
    pub(super) fn new(instances: Instances) -> Self {
        let mut shapes: Vec<Instance> = Vec::new();
        let mut any_backend: Option<Backend> = None;
        let mut pack = |(id, mut instance)| {
            let backend = backend_of(&mut instance).map(|own| {
                let stand_in = any_backend.get_or_insert_with(|| own.clone()).clone();
                std::mem::replace(own, stand_in)
            });
            let shape = shapes.iter().position(|shape| *shape == instance).unwrap_or_else(|| {
                // A clone has no spare capacity.
                shapes.push(instance.clone());
                shapes.len() - 1
            });
            (id, shape, backend)
        };
        let entries = instances.into_iter().map(&mut pack).collect();
        Self { shapes: shapes.into(), entries }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn unpack(&self) -> impl Iterator<Item = (InstanceId, Instance)> {
        self.entries.iter().map(|(id, shape, backend)| {
            let mut instance = self.shapes[*shape].clone();
            if let Some((stand_in, own)) = backend_of(&mut instance).zip(backend.as_ref()) {
                stand_in.clone_from(own);
            }
            (id.clone(), instance)
        })
    }
}

fn backend_of(instance: &mut Instance) -> Option<&mut Backend> {
    match instance {
        Instance::Endpoint(endpoint, _) => Some(&mut endpoint.backend),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::*;

    #[test]
    fn endpoints_share_a_shape_and_come_back_whole() {
        let pods = [("east", "10.0.0.1"), ("west", "10.0.0.2"), ("east", "10.0.0.3")];
        let mut instances =
            Instances::from(pods.map(|(cluster, ip)| endpoint_instance(endpoint(cluster, ip))));
        instances.extend([record_instance(record("east", &[]))]);
        let packed = Packed::new(instances.clone());
        assert_eq!(packed.shapes.len(), 3);
        assert_eq!(Instances::from_iter(packed.unpack()), instances);
    }
}
