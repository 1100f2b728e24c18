//! What a tenant sees of the super cluster's classes, volumes and Events.

use kube::core::Version;
use serde_json::{Value, json};

use super::{Conversion, Gate, keys, reset_metadata};
use crate::json::{ANNOTATIONS, Json, LABELS};

/// The tenant's StorageClass or PriorityClass for a public one.
pub fn virtual_class(source: &Value) -> Value {
    let mut class = source.clone();
    reset_metadata(&mut class);
    class.clear("", &["status"]);
    class
}

/// The tenant's CRD for a public one.
pub fn virtual_crd(conversion: &Conversion, source: &Value) -> Value {
    let mut crd = virtual_class(source);
    if conversion.has(Gate::DisableCRDPreserveUnknownFields) {
        crd.clear("spec", &["preserveUnknownFields"]);
    }
    crd
}

/// The tenant's CRD for one whose objects are synced. A tenant cannot call the conversion webhook of
/// the super cluster, so with one it gets only the version in which objects are synced.
pub fn shared_crd(source: &Value) -> Value {
    let mut crd = virtual_class(source);
    crd.put(LABELS, keys::PUBLIC, Value::Null);
    crd.put(LABELS, keys::SHARED, "true");
    if crd.text("spec.conversion.strategy") == "Webhook" {
        let served = source.items("spec.versions").iter().filter(|it| it["served"] == true);
        let best = served.max_by_key(|it| Version::parse(it.text("name")).priority());
        crd.set_items("spec.versions", best.cloned());
        crd.items_mut("spec.versions").iter_mut().for_each(|it| it.set("storage", true));
        crd.set("spec.conversion", json!({"strategy": "None"}));
    }
    crd
}

/// The tenant's PersistentVolume for one that the copy of its `claim` is bound to.
pub fn virtual_volume(source: &Value, claim: &Value) -> Value {
    let mut volume = virtual_class(source);
    volume.put(ANNOTATIONS, keys::UID, source.uid());
    volume.set("spec.claimRef.namespace", claim.namespace());
    volume.set("spec.claimRef.uid", claim.uid());
    volume.clear("spec.claimRef", &["resourceVersion"]);
    volume
}

/// The tenant's Event for one about the copy of `subject`.
pub fn virtual_event(conversion: &Conversion, source: &Value, subject: &Value) -> Value {
    let (mut event, namespace) = (source.clone(), subject.namespace());
    event.set("metadata", json!({"namespace": namespace, "name": source.name()}));
    event.set("involvedObject.namespace", namespace);
    event.set("involvedObject.uid", subject.uid());
    event.clear("involvedObject", &["resourceVersion"]);
    // `related` names an object that the tenant cannot see, and that may be another tenant's.
    event.clear("", &["related"]);
    event.set("message", conversion.tenant_message(source.text("message"), namespace));
    event
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::conversion;

    #[test]
    fn an_event_speaks_in_the_tenants_terms_even_of_a_shortened_namespace() {
        for namespace in ["web".to_owned(), "n".repeat(63)] {
            let super_namespace = conversion().super_namespace(&namespace);
            let source = json!({
                "metadata": {"namespace": super_namespace, "name": "a.1", "uid": "e"},
                "involvedObject": {"kind": "Pod", "namespace": super_namespace, "name": "a", "uid": "p", "resourceVersion": "3"},
                "message": format!("assigned {super_namespace}/a, beside team-db/b and team-c"),
            });
            let subject = json!({"metadata": {"namespace": namespace, "uid": "v"}});
            let expected = json!({
                "metadata": {"namespace": namespace, "name": "a.1"},
                "involvedObject": {"kind": "Pod", "namespace": namespace, "name": "a", "uid": "v"},
                "message": format!("assigned {namespace}/a, beside db/b and team-c"),
            });
            assert_eq!(virtual_event(&conversion(), &source, &subject), expected);
        }
    }
}
