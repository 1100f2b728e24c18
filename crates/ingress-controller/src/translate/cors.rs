//! Istio's `corsPolicy` and the Gateway API's CORS filter, from annotations.

use serde_json::{Value, json};

use super::routes::seconds;
use crate::api::{Invalid, Strings};

/// The version is that of the annotations' format.
const PREFIX: &str = "cors.v1.ingress-controller/";

/// The longest annotation value, in bytes. Each item of a list is repeated in every public route.
const LONGEST: usize = 16 << 10;

const METHODS: [&str; 9] =
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "CONNECT", "OPTIONS", "TRACE"];

pub(super) fn policy(annotations: &Strings) -> Result<Option<Value>, Invalid> {
    let invalid = |name: &str, problem: String| {
        Invalid::new(format!("metadata.annotations.{PREFIX}{name}"), problem)
    };
    let mut policy = Value::Null;
    for (key, text) in annotations {
        let Some(name) = key.strip_prefix(PREFIX) else { continue };
        let (field, value) =
            setting(name, text.trim()).map_err(|problem| invalid(name, problem))?;
        policy[field] = value;
    }
    let origins = policy["allowOrigins"].as_array();
    if !policy.is_null() && origins.is_none() {
        return Err(invalid(
            "allow-origins",
            "the other CORS annotations need this one".to_owned(),
        ));
    }
    if policy["allowCredentials"] == true && origins.is_some_and(|all| all.contains(&any_origin()))
    {
        let problem = "with * as an origin, any site could act for your users; list the origins";
        return Err(invalid("allow-credentials", problem.to_owned()));
    }
    Ok(Some(policy).filter(|policy| !policy.is_null()))
}

/// The Gateway API has the same fields, with plain origins and a number of seconds.
pub(crate) fn filter(annotations: &Strings) -> Result<Option<Value>, Invalid> {
    let Some(mut filter) = policy(annotations)? else { return Ok(None) };
    let origins = annotations.get(&format!("{PREFIX}allow-origins")).map_or("", String::as_str);
    let origins =
        origins.split(',').map(|origin| origin.trim().trim_end_matches('/').to_ascii_lowercase());
    filter["allowOrigins"] = origins.filter(|origin| !origin.is_empty()).collect();
    let seconds =
        filter["maxAge"].as_str().and_then(|time| time.trim_end_matches('s').parse().ok());
    // An API server would add this default, and the route would never look as we wrote it.
    filter["maxAge"] = seconds.unwrap_or(5_u64).into();
    Ok(Some(filter))
}

fn setting(name: &str, text: &str) -> Result<(&'static str, Value), String> {
    if text.len() > LONGEST {
        return Err(format!("is longer than {} KiB", LONGEST >> 10));
    }
    let list = |what: &str, read: fn(&str) -> Option<Value>| {
        let item = |item: &str| read(item).ok_or(format!("expected {what}, not {item:?}"));
        text.trim_end_matches(',').split(',').map(str::trim).map(item).collect::<Result<Value, _>>()
    };
    Ok(match name {
        "allow-origins" => ("allowOrigins", list("origins such as https://example.com", origin)?),
        "allow-methods" => ("allowMethods", list("HTTP methods", method)?),
        "allow-headers" => ("allowHeaders", list("header names", header)?),
        "expose-headers" => ("exposeHeaders", list("header names", header)?),
        "allow-credentials" => {
            let allowed = text.to_lowercase().parse::<bool>();
            (
                "allowCredentials",
                allowed.map_err(|_| format!("expected true or false, not {text:?}"))?.into(),
            )
        }
        "max-age" => {
            // The header itself is a bare number of seconds.
            let time =
                text.parse().or_else(|_| format!("{text}s").parse()).ok().filter(is_whole_seconds);
            let time =
                time.ok_or(format!("expected whole seconds, such as 600 or 24h, not {text:?}"))?;
            ("maxAge", seconds(time).into())
        }
        _ => {
            return Err("expected allow-origins, allow-methods, allow-headers, expose-headers, \
                        allow-credentials or max-age"
                .to_owned());
        }
    })
}

fn any_origin() -> Value {
    json!({"regex": ".*"})
}

fn origin(text: &str) -> Option<Value> {
    if text == "*" {
        return Some(any_origin());
    }
    // Browsers send an origin in lower case, and without a path.
    let origin = text.trim_end_matches('/').to_ascii_lowercase();
    let (scheme, host) = origin.split_once("://")?;
    let is_plain = |text: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.:".contains(c))
    };
    let parent = host.strip_prefix("*.");
    (is_plain(scheme) && is_plain(parent.unwrap_or(host))).then(|| match parent {
        Some(parent) => {
            json!({"regex": format!("{scheme}://[-.a-z0-9]+\\.{}", parent.replace('.', "\\."))})
        }
        None => json!({"exact": origin}),
    })
}

fn method(text: &str) -> Option<Value> {
    METHODS.into_iter().find(|method| method.eq_ignore_ascii_case(text)).map(Value::from)
}

fn header(text: &str) -> Option<Value> {
    http::HeaderName::try_from(text).is_ok().then(|| text.into())
}

fn is_whole_seconds(time: &kube::core::Duration) -> bool {
    let whole = std::time::Duration::from(*time);
    !time.is_negative() && whole.as_secs() > 0 && whole.subsec_nanos() == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(settings: &[(&str, &str)]) -> Result<Option<Value>, Invalid> {
        policy(
            &settings
                .iter()
                .map(|(name, text)| (format!("{PREFIX}{name}"), (*text).to_owned()))
                .collect(),
        )
    }

    #[test]
    fn annotations_become_a_policy() {
        assert_eq!(read(&[]), Ok(None));
        let policy = read(&[
            ("allow-origins", "https://A.test/, https://*.b.test:8443,"),
            ("allow-methods", "get,PUT"),
            ("allow-headers", "Authorization"),
            ("expose-headers", "X-Id"),
            ("allow-credentials", "True"),
            ("max-age", "1h"),
        ]);
        let expected = json!({
            "allowOrigins": [{"exact": "https://a.test"}, {"regex": r"https://[-.a-z0-9]+\.b\.test:8443"}],
            "allowMethods": ["GET", "PUT"],
            "allowHeaders": ["Authorization"],
            "exposeHeaders": ["X-Id"],
            "allowCredentials": true,
            "maxAge": "3600s",
        });
        assert_eq!(policy, Ok(Some(expected)));
    }

    #[test]
    fn a_mistake_names_its_annotation() {
        for (name, text) in [
            ("allow-origins", "example.com"),
            ("allow-origins", "https://a.test/path"),
            ("allow-origin", "*"),
            ("allow-methods", "FETCH"),
            ("allow-headers", "a b"),
            ("allow-credentials", "true"),
            ("max-age", "1.5s"),
            ("allow-origins", &"*,".repeat(LONGEST)),
        ] {
            let error = read(&[("allow-origins", "*"), (name, text)]).unwrap_err();
            assert!(error.field.ends_with(name), "{error}");
        }
        assert!(read(&[("max-age", "600")]).unwrap_err().field.ends_with("allow-origins"));
    }
}
