//! The value of `K-Network-Hash`. Knative's conformance tests compute it too, and every route
//! holds it, so it has to be Knative's to the byte.

use data_encoding::HEXLOWER;
use mc_core::ObjectKey;
use sha2::{Digest, Sha256};

use crate::api::Spec;

/// What Go's encoder escapes and serde's does not. In JSON these stand only inside strings.
const GO_ESCAPES: [char; 5] = ['<', '>', '&', '\u{2028}', '\u{2029}'];

pub(crate) fn of(spec: &Spec, key: &ObjectKey) -> String {
    let mut json = serde_json::to_string(spec).unwrap_or_default();
    for character in GO_ESCAPES {
        if json.contains(character) {
            json = json.replace(character, &format!("\\u{:04x}", u32::from(character)));
        }
    }
    HEXLOWER.encode(&Sha256::digest(json + &key.namespace + &key.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_are_knatives() {
        let hash = |json: &str, namespace: &str, name: &str| {
            of(&serde_json::from_str(json).unwrap(), &ObjectKey::new(namespace, name))
        };
        let bare = r#"{"rules":[{"hosts":["example.com"],"http":{"paths":[{"splits":[{"serviceNamespace":"","serviceName":"blah","servicePort":0}]}]}}]}"#;
        assert_eq!(
            hash(bare, "", ""),
            "a25000a350642c8abef53078b329bd043e18758f6063c1172d53b04e14fcf5c1"
        );
        let shuffled = r#"{"httpOption":"Enabled","tls":[],"rules":[{"visibility":"ClusterLocal","hosts":["hello.default.svc.cluster.local"],"http":{"paths":[{"path":"","splits":[{"appendHeaders":{"X":"a&b"},"percent":100,"serviceName":"hello-00001","serviceNamespace":"default","servicePort":80}]}]}}]}"#;
        let expected = "111b3c1a37527025dac370dbe27402145a68ca6967b9a33f228579072f915598";
        assert_eq!(hash(shuffled, "default", "hello"), expected);
    }
}
