//! All that differs between Ingress and ClusterIngress.

use std::time::Duration;

use mc_core::ObjectKey;
use serde_json::{Value, json};

use super::{CLASS_ANNOTATION, Class, HttpOption, Spec, Status, Strings, Visibility};
use crate::names;

/// A kind of Ingress.
pub(crate) trait Accessor: Sync {
    fn kind(&self) -> &'static str;

    fn finalizer(&self) -> &'static str;

    /// The label that names the Ingress on its children.
    fn label(&self) -> &'static str;

    /// The class of an object with these annotations, if it is one of ours.
    fn class(&self, annotations: &Strings) -> Option<Class>;

    /// Drops the fields that only the other kind has, and gives its own their defaults.
    fn adapt(&self, spec: &mut Spec);

    /// The names of the VirtualServices for the gateways and for the mesh.
    fn virtual_service_names(&self, name: &str) -> [String; 2];

    /// The part of a port name before `:<index>`, in the servers that old releases of Knative added
    /// to the configured Gateways.
    fn old_server_prefix(&self, key: &ObjectKey) -> String;

    /// How Istio is to match `path`.
    fn uri_match(&self, path: &str) -> Value;

    /// A request path that matches `path`, if one can be derived.
    fn example_of(&self, path: &str) -> Option<String>;

    /// Fills in what only this kind's status has.
    fn complete_status(&self, status: &mut Status, spec: &Spec);
}

/// The kind of the Ingress named `key`. Only one of the two has namespaces.
pub(crate) fn accessor_of(key: &ObjectKey) -> &'static dyn Accessor {
    if key.namespace.is_empty() { &ClusterScoped } else { &Namespaced }
}

struct Namespaced;

impl Accessor for Namespaced {
    fn kind(&self) -> &'static str {
        "Ingress"
    }

    fn finalizer(&self) -> &'static str {
        "ingresses.networking.internal.knative.dev"
    }

    fn label(&self) -> &'static str {
        "networking.internal.knative.dev/ingress"
    }

    fn class(&self, annotations: &Strings) -> Option<Class> {
        let named = annotations.get(CLASS_ANNOTATION)?;
        Class::ALL.into_iter().find(|class| class.annotation() == named)
    }

    fn adapt(&self, spec: &mut Spec) {
        spec.visibility = Visibility::Unset;
        for path in spec.paths_mut() {
            (path.timeout, path.retries) = (None, None);
        }
    }

    fn virtual_service_names(&self, name: &str) -> [String; 2] {
        [names::child(name, "-ingress"), names::child(name, "-mesh")]
    }

    fn old_server_prefix(&self, key: &ObjectKey) -> String {
        names::server_prefix(&key.namespace, &key.name)
    }

    fn uri_match(&self, path: &str) -> Value {
        json!({"prefix": path})
    }

    fn example_of(&self, path: &str) -> Option<String> {
        Some(format!("{}/healthz", path.strip_suffix('/').unwrap_or(path)))
    }

    fn complete_status(&self, _: &mut Status, _: &Spec) {}
}

/// ClusterIngress, as Knative Serving 0.8 defined it.
struct ClusterScoped;

impl Accessor for ClusterScoped {
    fn kind(&self) -> &'static str {
        "ClusterIngress"
    }

    fn finalizer(&self) -> &'static str {
        "clusteringresses.networking.internal.knative.dev"
    }

    fn label(&self) -> &'static str {
        "networking.internal.knative.dev/clusteringress"
    }

    fn class(&self, annotations: &Strings) -> Option<Class> {
        let named = annotations.get(CLASS_ANNOTATION);
        Some(Class::Istio).filter(|class| named.is_none_or(|named| class.annotation() == named))
    }

    fn adapt(&self, spec: &mut Spec) {
        let ten_minutes = Duration::from_secs(600).into();
        spec.http_option = HttpOption::Unset;
        for path in spec.paths_mut() {
            path.rewrite_host.clear();
            path.headers.clear();
            path.timeout.get_or_insert(ten_minutes);
            let retries = path.retries.get_or_insert_default();
            retries.attempts.get_or_insert(3);
            retries.per_try_timeout.get_or_insert(ten_minutes);
        }
    }

    fn virtual_service_names(&self, name: &str) -> [String; 2] {
        [name.to_owned(), format!("{name}-mesh")]
    }

    fn old_server_prefix(&self, key: &ObjectKey) -> String {
        key.name.clone()
    }

    fn uri_match(&self, path: &str) -> Value {
        json!({"regex": path})
    }

    fn example_of(&self, path: &str) -> Option<String> {
        match path {
            "" | ".*" | "/.*" => Some("/healthz".to_owned()),
            _ => super::path_regex::example_of(path),
        }
    }

    fn complete_status(&self, status: &mut Status, spec: &Spec) {
        status.load_balancer = match spec.visibility {
            Visibility::ClusterLocal => status.private_load_balancer.clone(),
            _ => status.public_load_balancer.clone(),
        };
    }
}
