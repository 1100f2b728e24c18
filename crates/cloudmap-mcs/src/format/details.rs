//! The part of a record that can be long: ports and settings, as JSON.

use std::collections::BTreeMap;
use std::fmt::Write;

use mc_core::model::{Affinity, InvalidValue, Port, Settings, TrafficPolicy};
use mc_core::{labels, names};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::labels::{EXPORTED_KEYS, RELEASE, SOURCES};

/// The longest attribute value that Cloud Map takes.
pub(super) const VALUE_LIMIT: usize = 1024;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Details {
    ports: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    affinity_seconds: Option<i32>,
    internal_traffic_policy: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic_distribution: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    annotations: BTreeMap<String, String>,
}

/// Encodes the details as printable ASCII. Cut into attribute values, no piece begins or ends with
/// a space.
pub(super) fn write(ports: &[Port], settings: &Settings) -> String {
    let Settings { affinity, traffic_policy, traffic_distribution, labels, annotations } =
        settings.clone();
    let details = Details {
        ports: ports.iter().map(write_port).collect(),
        affinity_seconds: affinity.timeout(),
        internal_traffic_policy: traffic_policy.as_str().to_owned(),
        traffic_distribution,
        labels,
        annotations,
    };
    let mut ascii = String::new();
    for character in json!(details).to_string().chars() {
        let is_inner = (1..VALUE_LIMIT - 1).contains(&(ascii.len() % VALUE_LIMIT));
        if character.is_ascii_graphic() || (character == ' ' && is_inner) {
            ascii.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(ascii, "\\u{unit:04x}");
            }
        }
    }
    ascii
}

/// Refuses whatever the API server would, since one such value would block the whole import.
pub(super) fn read(text: &str) -> Result<(Vec<Port>, Settings), Box<dyn std::error::Error>> {
    let details: Details = serde_json::from_str(text)?;
    details.labels.iter().try_for_each(|(key, value)| check_label(key, value))?;
    details.annotations.keys().try_for_each(|key| check_annotation(key))?;
    let ports = details.ports.iter().map(|port| read_port(port)).collect::<Result<_, _>>()?;
    let settings = Settings {
        affinity: details.affinity_seconds.map_or(Ok(Affinity::None), Affinity::client_ip)?,
        traffic_policy: TrafficPolicy::of(Some(&details.internal_traffic_policy)),
        traffic_distribution: details.traffic_distribution,
        labels: details.labels,
        annotations: details.annotations,
    };
    Ok((ports, settings))
}

/// The CRD takes any text as an exported label; a ServiceImport does not.
pub(crate) fn check_label(key: &str, value: &str) -> Result<(), InvalidValue> {
    if !names::is_qualified_name(key) {
        return Err(InvalidValue::new(key, "a legal label key"));
    }
    if !value.is_empty() && !names::is_label_value(value) {
        return Err(InvalidValue::new(value, "a legal label value"));
    }
    Ok(())
}

pub(crate) fn check_annotation(key: &str) -> Result<(), InvalidValue> {
    if [
        labels::DERIVED_SERVICE_ANNOTATION,
        labels::DERIVED_SERVICE,
        EXPORTED_KEYS,
        RELEASE,
        SOURCES,
    ]
    .contains(&key)
    {
        return Err(InvalidValue::new(key, "free: the importer sets it"));
    }
    if !names::is_qualified_name(&key.to_ascii_lowercase()) {
        return Err(InvalidValue::new(key, "a legal annotation key"));
    }
    Ok(())
}

fn write_port(port: &Port) -> String {
    let target = port.target.as_ref().map_or(port.number.to_string(), ToString::to_string);
    let app_protocol = port.app_protocol.as_deref().unwrap_or_default();
    format!("{}:{}:{}:{target}:{app_protocol}", port.name, port.protocol, port.number)
}

fn read_port(text: &str) -> Result<Port, InvalidValue> {
    let malformed = || InvalidValue::new(text, "name:protocol:port:target:appProtocol");
    let [name, protocol, number, target, app] = text.split(':').collect::<Vec<_>>()[..] else {
        return Err(malformed());
    };
    let app_protocol = Some(app).filter(|app| !app.is_empty());
    if app_protocol.is_some_and(|app| !names::is_qualified_name(app)) {
        return Err(malformed());
    }
    let port = Port::new(name, protocol.parse()?, number.parse().map_err(|_| malformed())?)?;
    Ok(port.with_target(Some(target.parse()?)).with_app_protocol(app_protocol))
}
