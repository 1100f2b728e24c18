//! `config-network`. Its other keys act through Knative Serving, which also checks them.

use super::{ClusterSettings, Settings, bad_key};
use crate::api::{Invalid, Strings};

#[derive(Debug)]
pub(crate) struct Network {
    pub cluster_local_tls: bool,
    pub pod_addressability: bool,
}

impl Network {
    pub(crate) const NAME: &str = "config-network";
}

impl Settings for Network {
    fn parse(data: &Strings, _: &ClusterSettings) -> Result<Self, Invalid> {
        let switch = |key: &str, on: &[&str], off: &[&str]| {
            let value = data.get(key).map_or("", |value| value.trim());
            let is_among =
                |words: &[&str]| words.iter().any(|word| value.eq_ignore_ascii_case(word));
            if is_among(on) || is_among(off) || value.is_empty() {
                return Ok(is_among(on));
            }
            Err(bad_key(key, format!("expected {} or {}, not {value:?}", on[0], off[0])))
        };
        Ok(Self {
            cluster_local_tls: switch("cluster-local-domain-tls", &["enabled"], &["disabled"])?,
            pod_addressability: switch(
                "enable-mesh-pod-addressability",
                &["true", "t", "1"],
                &["false", "f", "0"],
            )?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::parse;

    #[test]
    fn switches_take_any_case_and_name_a_wrong_value() {
        let on = [("cluster-local-domain-tls", "Enabled"), ("enable-mesh-pod-addressability", "T")];
        let (on, off) = (parse::<Network>(&on).unwrap(), parse::<Network>(&[]).unwrap());
        assert!(on.cluster_local_tls && on.pod_addressability);
        assert!(!off.cluster_local_tls && !off.pod_addressability);
        let error = parse::<Network>(&[("cluster-local-domain-tls", "true")]).unwrap_err();
        let expected = r#"data.cluster-local-domain-tls: expected enabled or disabled, not "true""#;
        assert_eq!(error.to_string(), expected);
    }
}
