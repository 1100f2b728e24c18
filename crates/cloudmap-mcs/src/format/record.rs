//! An export's record, stored as an instance in a format of our own.

use std::collections::BTreeMap;

use mc_core::model::{Export, InvalidValue};
use mc_core::names;

use super::attributes::{Attributes, blame, from_pairs, number, text};
use super::details::{self, VALUE_LIMIT};
use super::ownership::{check_version, our_header, owner};

/// The API-only Cloud Map service that holds a namespace's records. No Kubernetes Service
/// can have this name.
pub(crate) const RECORDS_SERVICE: &str = "_mcs-exports";

pub(crate) const SERVICE: &str = "MCS_SERVICE";
const EXPORT_UID: &str = "MCS_EXPORT_UID";
const EXPORTED_AT: &str = "MCS_EXPORTED_AT";
const TYPE: &str = "MCS_TYPE";
const FAMILIES: &str = "MCS_FAMILIES";
const ENDPOINTS: &str = "MCS_ENDPOINTS";
const ADDITIONS: &str = "MCS_V2_ENDPOINTS";
const WANTED: &str = "MCS_V2_WANTED";
const NO_HEARTBEAT: &str = "MCS_V2_NO_HEARTBEAT";
/// A key prefix. The details are split over keys numbered from 0.
const DETAILS: &str = "MCS_DETAILS_";

/// Cloud Map's limit on an instance's keys and values together.
const TOTAL_LIMIT: usize = 5000;

/// Says that a cluster exports a service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub service: String,
    /// The uid of the ServiceExport. A cluster whose id has changed uses it to find what it
    /// registered under the old id.
    pub export_uid: String,
    /// The [digest](super::endpoints_digest) of the cluster's endpoints.
    pub endpoints: String,
    /// The [digest](super::additions_digest) of their zones and draining.
    pub additions: Option<String>,
    /// How many endpoints the cluster has, if the service lacks room for them all.
    pub wanted: Option<usize>,
    /// The cluster may not write its heartbeat, so an old one that is left says nothing.
    pub has_no_heartbeat: bool,
    pub export: Export,
}

impl Record {
    /// The instance id: a hash of the whole record. Cloud Map's revision is only known to change
    /// when an id comes or goes, so every change needs a new id.
    pub(crate) fn id(&self) -> String {
        let sorted = BTreeMap::from_iter(write(self));
        names::digest(&String::from_iter(sorted.iter().map(|(k, v)| format!("{k}={v}\n"))))
    }

    pub(crate) fn fits(&self) -> bool {
        write(self).iter().map(|(k, v)| k.len() + v.len()).sum::<usize>() <= TOTAL_LIMIT
    }

    /// Leaves out what Cloud Map has no room for, and says what that was. Endpoints carry their
    /// own port, so importers miss a port only while there are no pods.
    pub(crate) fn cut_to_fit(&mut self) -> Vec<&'static str> {
        let mut cut = Vec::new();
        while !self.fits() {
            let Export { ports, settings, .. } = &mut self.export;
            let size = |all: &BTreeMap<String, String>| {
                all.iter().map(|(k, v)| k.len() + v.len()).sum::<usize>()
            };
            cut.push(if size(&settings.annotations) > size(&settings.labels) {
                settings.annotations.clear();
                "exportedAnnotations"
            } else if !std::mem::take(&mut settings.labels).is_empty() {
                "exportedLabels"
            } else if ports.pop().is_some() {
                "some ports"
            } else {
                break;
            });
        }
        cut.dedup();
        cut
    }
}

pub(super) fn write(record: &Record) -> Attributes {
    let export = &record.export;
    let families: Vec<_> = export.families.iter().map(|family| family.as_str()).collect();
    let mut attributes = from_pairs(our_header(&export.owner).into_iter().chain([
        (SERVICE, record.service.clone()),
        (EXPORT_UID, record.export_uid.clone()),
        (EXPORTED_AT, export.exported_at.to_string()),
        (TYPE, export.service_type.as_str().to_owned()),
        (FAMILIES, families.join(",")),
        (ENDPOINTS, record.endpoints.clone()),
    ]));
    attributes.extend(record.additions.clone().map(|digest| (ADDITIONS.to_owned(), digest)));
    attributes.extend(record.wanted.map(|count| (WANTED.to_owned(), count.to_string())));
    attributes.extend(record.has_no_heartbeat.then(|| (NO_HEARTBEAT.to_owned(), "true".into())));
    let details = details::write(&export.ports, &export.settings);
    for (at, piece) in details.as_bytes().chunks(VALUE_LIMIT).enumerate() {
        attributes.insert(format!("{DETAILS}{at}"), String::from_utf8_lossy(piece).into_owned());
    }
    attributes
}

pub(super) fn read(attributes: &Attributes) -> Result<Record, String> {
    check_version(attributes)?;
    let pieces = (0..).map_while(|at| attributes.get(&format!("{DETAILS}{at}")));
    let details: String = pieces.map(String::as_str).collect();
    let (ports, settings) = details::read(&details).map_err(blame(&format!("{DETAILS}0")))?;
    let families = text(attributes, FAMILIES)?.split(',').map(str::parse);
    let export = Export {
        owner: owner(attributes)?,
        service_type: text(attributes, TYPE)?.into(),
        families: families.collect::<Result<_, InvalidValue>>().map_err(blame(FAMILIES))?,
        ports,
        settings,
        exported_at: number(attributes, EXPORTED_AT)?,
    };
    Ok(Record {
        service: text(attributes, SERVICE)?.to_owned(),
        export_uid: text(attributes, EXPORT_UID)?.to_owned(),
        endpoints: text(attributes, ENDPOINTS)?.to_owned(),
        additions: attributes.get(ADDITIONS).cloned(),
        wanted: attributes.get(WANTED).and_then(|count| count.parse().ok()),
        has_no_heartbeat: attributes.contains_key(NO_HEARTBEAT),
        export,
    })
}

#[cfg(test)]
mod tests {
    use mc_core::model::{Affinity, IpFamily, Settings, TrafficPolicy};

    use super::*;
    use crate::fixtures::{attributes, record, service_port};

    const ALL_DETAILS: &str = concat!(
        r#"{"affinitySeconds":10,"annotations":{"note":"a \u00e9\n\ud83d\ude00"},"#,
        r#""internalTrafficPolicy":"Local","labels":{"team":"x"},"#,
        r#""ports":["http:TCP:80:8080:kubernetes.io/h2c"],"trafficDistribution":"PreferClose"}"#,
    );

    fn version_1(changes: &[(&str, &str)]) -> Attributes {
        let usual = [
            ("MCS_FORMAT", "1"),
            ("CLUSTER_ID", "east"),
            ("MCS_CLUSTERSET", "set"),
            ("MCS_SERVICE", "web"),
            ("MCS_EXPORT_UID", "uid-east"),
            ("MCS_EXPORTED_AT", "1000"),
            ("MCS_TYPE", "ClusterSetIP"),
            ("MCS_FAMILIES", "IPv6,IPv4"),
            ("MCS_ENDPOINTS", "digest"),
            ("MCS_DETAILS_0", ALL_DETAILS),
        ];
        attributes(&[&usual, changes].concat())
    }

    fn full() -> Record {
        let mut record = Record { endpoints: "digest".into(), ..record("east", &[]) };
        record.export.families = vec![IpFamily::V6, IpFamily::V4];
        record.export.ports[0].app_protocol = Some("kubernetes.io/h2c".into());
        record.export.settings = Settings {
            affinity: Affinity::ClientIp { timeout: 10 },
            traffic_policy: TrafficPolicy::Local,
            traffic_distribution: Some("PreferClose".into()),
            labels: [("team".into(), "x".into())].into(),
            annotations: [("note".into(), "a é\n😀".into())].into(),
        };
        record
    }

    #[test]
    fn version_1_is_written_and_read() {
        assert_eq!(write(&full()), version_1(&[]));
        assert_eq!(read(&version_1(&[])), Ok(full()));
        assert_eq!(full().id(), "hmd705kvlur3ed6i7m4bsponl4a67ppdve967lppgag255b0fkvg");
    }

    #[test]
    fn any_change_is_another_id() {
        let mut relabelled = full();
        relabelled.export.settings.labels.clear();
        assert_ne!(relabelled.id(), full().id());
        assert_ne!(Record { endpoints: "other".into(), ..full() }.id(), full().id());
    }

    #[test]
    fn unknown_keys_pass_and_unknown_versions_do_not() {
        let later = ALL_DETAILS.replacen('{', r#"{"later":1,"#, 1);
        assert_eq!(read(&version_1(&[("MCS_LATER", "x"), ("MCS_DETAILS_0", &later)])), Ok(full()));
        assert!(read(&version_1(&[("MCS_FORMAT", "2")])).unwrap_err().starts_with("MCS_FORMAT"));
    }

    #[test]
    fn details_that_the_api_server_would_refuse_are_unreadable() {
        for (details, named) in [
            (r#"{"labels":{"a b":""}}"#, "label key"),
            (r#"{"labels":{"a":"b c"}}"#, "label value"),
            (r#"{"annotations":{"multicluster.k8s.aws/derived-service":""}}"#, "importer sets"),
            (r#"{"affinitySeconds":0}"#, "timeout"),
            (r#"{"ports":["http:TCP:80:80:a b"]}"#, "appProtocol"),
            ("{", "EOF"),
        ] {
            let problem = read(&version_1(&[("MCS_DETAILS_0", details)])).unwrap_err();
            assert!(problem.starts_with("MCS_DETAILS_0") && problem.contains(named), "{problem}");
        }
    }

    #[test]
    fn what_does_not_fit_is_cut_and_named_and_the_rest_reads_back() {
        let check = |note: usize, ports: i32, expected: &[&str]| {
            let mut record = full();
            record.export.settings.annotations.insert("long".into(), "x ".repeat(note));
            record.export.ports =
                (1..=ports).map(|n| service_port(&format!("port-{n}"), n, 8080)).collect();
            assert_eq!(record.cut_to_fit(), expected);
            let written = write(&record);
            assert!(written.values().all(|value| value.len() <= 1024 && value.trim() == value));
            assert!(written.iter().map(|(k, v)| k.len() + v.len()).sum::<usize>() <= 5000);
            assert_eq!(read(&written), Ok(record));
        };
        check(0, 0, &[]);
        check(2000, 10, &[]);
        check(2500, 10, &["exportedAnnotations"]);
        check(0, 300, &["exportedAnnotations", "exportedLabels", "some ports"]);
    }
}
