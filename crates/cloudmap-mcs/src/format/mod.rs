//! What the instances in Cloud Map mean.
//!
//! An exported service has two kinds. Its *endpoints* are in the Cloud Map service of its own
//! name, in the format of AWS's controller. Each exporting cluster also keeps one *record* in
//! the namespace's [`RECORDS_SERVICE`], which says what endpoints cannot. Apart from these, a
//! cluster keeps a [`Claim`] to its id, and a [`Heartbeat`].

mod attributes;
mod claim;
mod details;
mod endpoint;
mod heartbeat;
mod ownership;
mod record;

use std::collections::BTreeMap;

use mc_core::model::{ClusterSetId, Endpoint, Identity, Service};
use mc_core::{ObjectKey, names};

pub(crate) use self::attributes::{Attributes, ToAttributes};
pub(crate) use self::claim::{Claim, ClaimState, ExportList};
pub(crate) use self::details::{check_annotation, check_label};
pub(crate) use self::endpoint::{Audience, additions_digest, endpoint_id, endpoints_digest};
pub(crate) use self::heartbeat::Heartbeat;
pub(crate) use self::ownership::{CLUSTER_ID, owner};
pub(crate) use self::record::{RECORDS_SERVICE, Record, SERVICE as RECORD_SERVICE};

/// The most instances that a Cloud Map service holds. AWS does not raise it.
pub(crate) const SERVICE_LIMIT: usize = 1000;

/// The instances that make up one exported service, records first.
pub(crate) type Instances = BTreeMap<InstanceId, Instance>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum InstanceId {
    Record(String),
    Endpoint(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Instance {
    Endpoint(Endpoint, Audience),
    Record(Record),
    /// An instance that cannot be parsed. Importers skip it, and its owner, if it names one,
    /// replaces or removes it. If it names no clusterset, it belongs to another program.
    Unreadable {
        owner: Option<Identity>,
        clusterset: Option<ClusterSetId>,
        problem: String,
    },
    /// An instance of ours whose last write has an unknown outcome, and so is written again. The
    /// audience is the one it had before that write.
    InDoubt(Identity, Audience),
}

/// The exported service that an instance of the Cloud Map service `service` is about.
pub(crate) fn exported_name<'a>(service: &'a str, attributes: &'a Attributes) -> Option<&'a str> {
    let name = if service == RECORDS_SERVICE { attributes.get(RECORD_SERVICE)? } else { service };
    names::is_dns_label(name).then_some(name)
}

/// Other programs keep services in the same namespaces, under names that no Service can have.
pub(crate) fn may_be_ours(service: &str) -> bool {
    service == RECORDS_SERVICE || names::is_dns_label(service)
}

/// What the readable `instances` of `clusterset` say about the service `key`.
pub(crate) fn exported(
    key: &ObjectKey,
    clusterset: &ClusterSetId,
    instances: Instances,
) -> Service {
    let mut service = Service { key: key.clone(), endpoints: Vec::new(), exports: Vec::new() };
    for instance in instances.into_values().filter(|one| one.clusterset() == Some(clusterset)) {
        match instance {
            Instance::Endpoint(endpoint, _) => service.endpoints.push(endpoint),
            Instance::Record(record) => service.exports.push(record.export),
            Instance::Unreadable { .. } | Instance::InDoubt(..) => {}
        }
    }
    service
}

impl InstanceId {
    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::Record(id) | Self::Endpoint(id) => id,
        }
    }

    pub(crate) fn is_record(&self) -> bool {
        matches!(self, Self::Record(_))
    }
}

impl Instance {
    /// Whether this is a record that [disowns](Record::has_no_heartbeat) its cluster's heartbeat.
    pub(crate) fn has_no_heartbeat(&self) -> bool {
        matches!(self, Self::Record(record) if record.has_no_heartbeat)
    }

    /// Reads an instance of the Cloud Map service `service`.
    pub(crate) fn read(service: &str, id: String, attributes: &Attributes) -> (InstanceId, Self) {
        let (id, read) = if service == RECORDS_SERVICE {
            (InstanceId::Record(id), record::read(attributes).map(Self::Record))
        } else {
            let read = endpoint::read(attributes);
            (
                InstanceId::Endpoint(id),
                read.map(|one| Self::Endpoint(one, Audience::of(attributes))),
            )
        };
        let unreadable = |problem| Self::Unreadable {
            owner: owner(attributes).ok(),
            clusterset: ownership::clusterset(attributes).ok(),
            problem,
        };
        (id, read.unwrap_or_else(unreadable))
    }

    pub(crate) fn owner(&self) -> Option<&Identity> {
        match self {
            Self::Endpoint(endpoint, _) => Some(&endpoint.owner),
            Self::Record(record) => Some(&record.export.owner),
            Self::Unreadable { owner, .. } => owner.as_ref(),
            Self::InDoubt(owner, _) => Some(owner),
        }
    }

    pub(crate) fn audience(&self) -> Audience {
        match self {
            Self::Endpoint(_, audience) | Self::InDoubt(_, audience) => *audience,
            Self::Record(_) | Self::Unreadable { .. } => Audience::OnlyUs,
        }
    }

    pub(crate) fn clusterset(&self) -> Option<&ClusterSetId> {
        match self {
            Self::Unreadable { clusterset, .. } => clusterset.as_ref(),
            readable => readable.owner().map(|owner| &owner.clusterset),
        }
    }
}

impl ToAttributes for Instance {
    fn to_attributes(&self) -> Attributes {
        match self {
            Self::Endpoint(endpoint, audience) => endpoint::write(endpoint, *audience),
            Self::Record(record) => record::write(record),
            Self::InDoubt(..) => Attributes::new(),
            Self::Unreadable { problem, .. } => {
                [("(unreadable)".to_owned(), problem.clone())].into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use std::time::Duration;

    use serde_json::{Value, json};

    use crate::fixtures::{endpoint, identity, key, record};

    #[test]
    fn fuzz_attributes() {
        let mut full = record("east", &[]);
        full.export.settings.labels.insert("team".into(), "x".into());
        let samples = [
            Instance::Endpoint(endpoint("east", "10.0.0.1"), Audience::Everyone).to_attributes(),
            Instance::Endpoint(endpoint("east", "fd00::1"), Audience::OnlyUs).to_attributes(),
            Instance::Record(full).to_attributes(),
            Heartbeat { owner: identity("east"), at: 7, timeout: Duration::from_secs(2) }
                .to_attributes(),
            Claim::left(&identity("east")).to_attributes(),
        ];
        mc_fuzz::json(&samples.map(|sample| json!(sample)), |damaged| {
            let text =
                |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let fields = damaged.as_object().into_iter().flatten();
            let attributes =
                Attributes::from_iter(fields.map(|(key, value)| (key.clone(), text(value))));
            let mut read = ["web", RECORDS_SERVICE]
                .map(|service| Instance::read(service, "id".into(), &attributes))
                .to_vec();
            read.retain(|(_, instance)| !matches!(instance, Instance::Unreadable { .. }));
            for (id, instance) in &read {
                let service = if id.is_record() { RECORDS_SERVICE } else { "web" };
                assert_eq!(
                    Instance::read(service, "id".into(), &instance.to_attributes()).1,
                    *instance
                );
            }
            let service =
                exported(&key(), &identity("east").clusterset, read.into_iter().collect());
            let lists = |claim: Claim| claim.exports.is_some_and(|list| !list.contains(&key()));
            mc_core::conflict::resolve(&service).is_some()
                | Heartbeat::read(&attributes).is_ok()
                | Claim::read(&attributes).is_ok_and(lists)
        });
    }
}
