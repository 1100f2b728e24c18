//! Knative's two kinds of Ingress, and the names that other programs rely on.

mod accessor;
mod check;
mod class;
mod hosts;
pub(crate) mod limits;
mod path_regex;
mod spec;
mod status;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use mc_core::ObjectKey;
use mc_core::derived::controller_reference;
use mc_runtime::Kind;
use mc_runtime::cache::Watch;

pub(crate) use self::accessor::{Accessor, accessor_of};
pub(crate) use self::class::{Class, Classes};
pub(crate) use self::hosts::Hosts;
pub(crate) use self::spec::{ClusterIngress, HttpOption, Path, Rule, Spec, Split, Tls, Visibility};
pub(crate) use self::status::{Address, Condition, ConditionStatus, LoadBalancer, Status};
use crate::names;

pub(crate) const KNATIVE_GROUP: &str = "networking.internal.knative.dev";
pub(crate) const KNATIVE_VERSION: &str = "networking.internal.knative.dev/v1alpha1";
pub(crate) const GATEWAY_API_GROUP: &str = "gateway.networking.k8s.io";
pub(crate) const ISTIO_VERSION: &str = "networking.istio.io/v1beta1";

pub(crate) const CLASS_ANNOTATION: &str = "networking.knative.dev/ingress.class";

/// Names the Ingress of a child that is in another namespace, and so cannot have it as its owner.
pub(crate) const INGRESS_ANNOTATION: &str = "v1.ingress-controller/ingress";

/// The field managers of this operator and of the two that it replaces. The API server derives each
/// from the name of the binary.
pub(crate) const MANAGERS: [&str; 4] =
    ["ingress-controller", "controller", "net-istio-controller", "net-gateway-api-controller"];

/// An Ingress passes these on to its VirtualServices.
pub(crate) const ROUTE_LABELS: [&str; 2] =
    ["serving.knative.dev/route", "serving.knative.dev/routeNamespace"];

pub(crate) const ORIGIN_NAMESPACE_LABEL: &str =
    "networking.internal.knative.dev/originSecretNamespace";
/// Also an annotation, where the name is too long for a label.
pub(crate) const ORIGIN_NAME_LABEL: &str = "networking.internal.knative.dev/originSecretName";
pub(crate) const CERTIFICATE_LABEL: &str = "networking.internal.knative.dev/certificate-uid";

/// A probe sends [`HASH_WANTED`] in this header. The route replaces that with the Ingress's hash,
/// and the backend echoes it.
pub(crate) const HASH_HEADER: &str = "K-Network-Hash";
pub(crate) const HASH_WANTED: &str = "override";

/// Labels, annotations, headers.
pub(crate) type Strings = BTreeMap<String, String>;

/// An Ingress or a ClusterIngress that has been checked, with its defaults filled in.
#[derive(Clone, Debug)]
pub(crate) struct Ingress {
    pub key: ObjectKey,
    pub uid: String,
    pub labels: Strings,
    pub annotations: Strings,
    pub spec: Spec,
}

/// What is wrong with an object, for its author to mend.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub(crate) struct Invalid {
    /// Such as `spec.rules[0].http`.
    pub field: String,
    pub problem: String,
}

impl Ingress {
    /// Fills in the defaults, and checks that it can be routed.
    pub(crate) fn completed(mut self) -> Result<Self, Invalid> {
        limits::check_hosts(&self.spec)?;
        self.accessor().adapt(&mut self.spec);
        self.spec.fill_defaults();
        check::spec(&self.spec).map(|()| self)
    }

    pub(crate) fn accessor(&self) -> &'static dyn Accessor {
        accessor_of(&self.key)
    }

    pub(crate) fn as_owner(&self) -> OwnerReference {
        controller_reference(KNATIVE_VERSION, self.accessor().kind(), &self.key.name, &self.uid)
    }

    /// The label that names it on its children.
    pub(crate) fn own_labels(&self) -> Strings {
        [(self.accessor().label().to_owned(), names::label_value(&self.key.name))].into()
    }

    pub(crate) fn rules(&self, visibility: Visibility) -> impl Iterator<Item = &Rule> {
        self.spec.rules.iter().filter(move |rule| rule.visibility == visibility)
    }
}

impl Invalid {
    pub(crate) fn new(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { field: field.into(), problem: problem.into() }
    }

    /// A failure to decode the field `root`, which is empty for a whole object.
    pub(crate) fn undecodable(
        root: &str,
        error: serde_path_to_error::Error<serde_json::Error>,
    ) -> Self {
        let field = format!("{root}.{}", error.path());
        let problem = error.into_inner().to_string();
        // Drop the line and column: they refer to JSON that the author never saw.
        let problem = problem.rsplit_once(" at line ").map_or(&*problem, |(words, _)| words);
        Self::new(field.trim_matches('.'), problem)
    }
}

/// A watch of one of Knative's kinds. Its CRD need not be installed.
pub(crate) fn knative(cache: &'static str, kind: &str) -> Watch {
    Watch::all(cache, Kind::foreign("Knative Serving", KNATIVE_GROUP, kind, &["v1alpha1"]))
        .optional()
}

/// A watch of one of Istio's kinds. The two versions have the same schema.
pub(crate) fn istio(cache: &'static str, kind: &str) -> Watch {
    Watch::all(cache, Kind::foreign("Istio", "networking.istio.io", kind, &["v1beta1", "v1"]))
}

/// A watch of one of the Gateway API's kinds. The two versions have the same schema.
pub(crate) fn gateway_api(cache: &'static str, kind: &str) -> Watch {
    Watch::all(cache, Kind::foreign("the Gateway API", GATEWAY_API_GROUP, kind, &["v1", "v1beta1"]))
}
