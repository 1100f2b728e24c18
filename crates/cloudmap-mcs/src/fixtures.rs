//! Plain data for the tests of plans: the service `demo/web` in the clusterset `set`.

use mc_core::ObjectKey;
use mc_core::model::*;
use mc_core::slices::Backend;
use mc_runtime::cache::{Cached, ObjectVersion};

use crate::format::*;

pub(crate) fn key() -> ObjectKey {
    ObjectKey::new("demo", "web")
}

pub(crate) fn identity(cluster: &str) -> Identity {
    Identity { cluster: cluster.parse().unwrap(), clusterset: "set".parse().unwrap() }
}

pub(crate) fn port(name: &str, number: i32) -> Port {
    Port::new(name, Protocol::Tcp, number).unwrap()
}

pub(crate) fn service_port(name: &str, number: i32, target: u16) -> Port {
    port(name, number).with_target(Some(TargetPort::Number(target)))
}

pub(crate) fn endpoint(cluster: &str, address: &str) -> Endpoint {
    Endpoint {
        owner: identity(cluster),
        backend: Backend::ready(address.parse().unwrap()),
        endpoint_port: port("http", 8080),
        service_port: service_port("http", 80, 8080),
        service_type: ServiceType::ClusterSetIP,
        exported_at: 1000,
    }
}

/// The record of `cluster` while it has the [`endpoint`]s at `addresses`.
pub(crate) fn record(cluster: &str, addresses: &[&str]) -> Record {
    let export = Export {
        owner: identity(cluster),
        service_type: ServiceType::ClusterSetIP,
        families: vec![IpFamily::V4],
        ports: vec![service_port("http", 80, 8080)],
        settings: Settings::default(),
        exported_at: 1000,
    };
    let endpoints: Vec<_> = addresses.iter().map(|address| endpoint(cluster, address)).collect();
    let ids: Vec<_> = endpoints.iter().map(|one| endpoint_instance(one.clone()).0).collect();
    let endpoints = endpoints_digest(ids.iter().zip(&endpoints));
    Record {
        service: "web".into(),
        export_uid: format!("uid-{cluster}"),
        endpoints,
        additions: None,
        wanted: None,
        has_no_heartbeat: false,
        export,
    }
}

pub(crate) fn endpoint_instance(endpoint: Endpoint) -> (InstanceId, Instance) {
    let id = endpoint_id(&endpoint.backend.address, &endpoint.endpoint_port);
    (InstanceId::Endpoint(id), Instance::Endpoint(endpoint, Audience::Everyone))
}

pub(crate) fn claim(cluster: &str, uid: &str, process: &str, state: ClaimState) -> Claim {
    Claim {
        cluster_uid: uid.into(),
        process: process.into(),
        state,
        answer_time: std::time::Duration::from_secs(12),
        ..Claim::left(&identity(cluster))
    }
}

pub(crate) fn attributes(pairs: &[(&str, &str)]) -> Attributes {
    pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}

pub(crate) fn record_instance(record: Record) -> (InstanceId, Instance) {
    (InstanceId::Record(record.id()), Instance::Record(record))
}

/// An object in `demo` whose uid is `uid-` and its name.
pub(crate) fn cached<P>(name: &str, value: P) -> Cached<P> {
    let (key, uid) = (key().sibling(name), format!("uid-{name}"));
    Cached { target: ObjectVersion { key, uid, resource_version: "1".into() }, value }
}
