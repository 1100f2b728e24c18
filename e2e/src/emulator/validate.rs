//! Cloud Map's rules for input.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde_json::Value;

use super::Attributes;
use super::error::{ApiError, Reply};

pub(super) fn text<'a>(input: &'a Value, field: &str) -> Reply<&'a str> {
    let text = input[field].as_str().filter(|text| !text.is_empty());
    text.ok_or_else(|| ApiError::invalid(format!("{field} is required")))
}

/// `MaxResults`, which is 100 unless given.
pub(super) fn max_results(input: &Value, most: usize) -> Reply<usize> {
    let Some(given) = input.get("MaxResults") else { return Ok(100) };
    let given = given.as_u64().and_then(|count| usize::try_from(count).ok());
    let given = given.filter(|count| (1..=most).contains(count));
    given.ok_or_else(|| ApiError::invalid(format!("MaxResults must be from 1 to {most}")))
}

pub(super) fn namespace_name(name: &str) -> Reply<()> {
    let legal = name.len() <= 1024 && name.bytes().all(|byte| byte.is_ascii_graphic());
    require(legal, "a namespace name is up to 1024 printable characters")
}

pub(super) fn service_name(name: &str) -> Reply<()> {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    require(name.len() <= 127 && name.split('.').all(is_label), "the service name is not legal")
}

pub(super) fn instance_id(id: &str) -> Reply<()> {
    let legal =
        id.len() <= 64 && id.chars().all(|c| c.is_ascii_alphanumeric() || "_/:.@-".contains(c));
    require(legal, "an instance id is up to 64 characters of 0-9a-zA-Z_/:.@-")
}

pub(super) fn attributes(input: &Value, has_srv_record: bool) -> Reply<Attributes> {
    let attributes: Attributes = serde_json::from_value(input["Attributes"].clone())
        .map_err(|_| ApiError::invalid("Attributes must be a map of strings"))?;
    let custom = attributes.keys().filter(|key| !key.starts_with("AWS_"));
    require(custom.count() <= 30, "an instance has at most 30 custom attributes")?;
    let size: usize = attributes.iter().map(|(key, value)| key.len() + value.len()).sum();
    require(size <= 5000, "the attributes exceed 5,000 characters")?;
    for (key, value) in &attributes {
        require(is_legal_attribute(key, value), &format!("the attribute {key} is not legal"))?;
    }
    let has = |key| attributes.contains_key(key);
    let located =
        has("AWS_INSTANCE_PORT") && (has("AWS_INSTANCE_IPV4") || has("AWS_INSTANCE_IPV6"));
    require(located || !has_srv_record, "an SRV record needs an address and AWS_INSTANCE_PORT")?;
    Ok(attributes)
}

fn is_legal_attribute(key: &str, value: &str) -> bool {
    let well_formed = match key {
        "AWS_INSTANCE_IPV4" => value.parse::<Ipv4Addr>().is_ok(),
        "AWS_INSTANCE_IPV6" => value.parse::<Ipv6Addr>().is_ok(),
        "AWS_INSTANCE_PORT" => value.parse::<u16>().is_ok(),
        _ => (1..=255).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_graphic()),
    };
    well_formed
        && value.len() <= 1024
        && !value.starts_with([' ', '\t'])
        && value.bytes().all(|byte| byte.is_ascii_graphic() || b" \t".contains(&byte))
}

fn require(holds: bool, rule: &str) -> Reply<()> {
    if holds { Ok(()) } else { Err(ApiError::invalid(rule)) }
}
