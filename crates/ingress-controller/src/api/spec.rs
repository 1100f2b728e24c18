//! One spec for both kinds; each [accessor](super::Accessor) drops what its kind lacks.
//!
//! Serialising it gives the input of the [hash](crate::translate::hash), so the order of the
//! fields and what is skipped are a wire format. The doc comments are ClusterIngress's schema.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use kube::core::Duration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Accessor, Status, Strings};

/// The hosts to serve, and where their requests go.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "networking.internal.knative.dev",
    version = "v1alpha1",
    kind = "ClusterIngress",
    doc = "Routes from hosts to Services in any namespace.",
    status = "Status",
    category = "knative-internal",
    category = "networking",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].reason"}"#
)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Spec {
    /// Certificates for the hosts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tls: Vec<Tls>,
    /// A request goes by the first rule that has its host and a path for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Rule>,
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(skip)]
    pub http_option: HttpOption,
    /// The visibility of the rules that have none. The default is ExternalIP.
    #[serde(default, skip_serializing_if = "is_unhashed")]
    pub visibility: Visibility,
    /// Has no effect.
    #[serde(default, skip_serializing_if = "is_unhashed")]
    generation: Option<i64>,
}

/// What plain HTTP gets where there is TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum HttpOption {
    Enabled,
    Redirected,
    #[default]
    #[serde(rename = "")]
    Unset,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum Visibility {
    #[serde(rename = "ExternalIP")]
    Public,
    ClusterLocal,
    #[default]
    #[serde(rename = "")]
    Unset,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Tls {
    /// The hosts to present the certificate for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    /// The Secret that has tls.crt and tls.key.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub secret_name: String,
    /// That Secret's namespace.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub secret_namespace: String,
    /// Has no effect: Istio reads tls.crt.
    #[serde(default, skip_serializing_if = "is_unhashed")]
    server_certificate: Option<String>,
    /// Has no effect: Istio reads tls.key.
    #[serde(default, skip_serializing_if = "is_unhashed")]
    private_key: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Rule {
    /// The hosts that the rule serves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    /// ExternalIP for the external gateways, ClusterLocal for the local ones.
    #[serde(default, skip_serializing_if = "is_default")]
    pub visibility: Visibility,
    pub http: Http,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Http {
    /// The first that matches is taken.
    pub paths: Vec<Path>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Path {
    /// A regular expression for the whole path. Empty matches any.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(skip)]
    pub rewrite_host: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(skip)]
    pub headers: BTreeMap<String, HeaderMatch>,
    /// The backends, each with its share of the requests.
    pub splits: Vec<Split>,
    /// Headers to set on each request.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub append_headers: Strings,
    /// How long a request may take. The default is 10m.
    #[serde(default, skip_serializing_if = "is_unhashed")]
    pub timeout: Option<Duration>,
    #[serde(default, skip_serializing_if = "is_unhashed")]
    pub retries: Option<Retries>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HeaderMatch {
    pub exact: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Split {
    pub service_namespace: String,
    pub service_name: String,
    /// A number, or the name of one of the Service's ports.
    pub service_port: IntOrString,
    /// A lone split may leave it out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub percent: i64,
    /// Headers to set on the requests to this backend.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub append_headers: Strings,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Retries {
    /// How often to retry. The default is 3.
    pub attempts: Option<i32>,
    /// How long each try may take. The default is 10m.
    pub per_try_timeout: Option<Duration>,
}

impl Spec {
    /// The visibility of a rule that has none, in a spec that has `visibility`.
    pub(super) fn default_visibility(
        visibility: Visibility,
        accessor: &dyn Accessor,
    ) -> Visibility {
        let mut spec = Self { visibility, ..Self::default() };
        accessor.adapt(&mut spec);
        spec.visibility.or(Visibility::Public)
    }

    pub(super) fn fill_defaults(&mut self) {
        let inherited = self.visibility.or(Visibility::Public);
        for rule in &mut self.rules {
            rule.visibility = rule.visibility.or(inherited);
        }
        for path in self.paths_mut() {
            if let [Split { percent: percent @ 0, .. }] = &mut path.splits[..] {
                *percent = 100;
            }
        }
    }

    pub(super) fn paths_mut(&mut self) -> impl Iterator<Item = &mut Path> {
        self.rules.iter_mut().flat_map(|rule| &mut rule.http.paths)
    }

    /// Every split, with a function that returns its field path.
    pub(crate) fn splits(&self) -> impl Iterator<Item = (&Split, impl Fn() -> String)> {
        self.paths().flat_map(|(path, field)| {
            let splits = path.splits.iter().enumerate();
            splits.map(move |(at, split)| (split, move || format!("{}.splits[{at}]", field())))
        })
    }

    /// Every path, with a function that returns its field path.
    pub(super) fn paths(&self) -> impl Iterator<Item = (&Path, impl Fn() -> String + Copy)> {
        self.rules.iter().enumerate().flat_map(|(r, rule)| {
            let paths = rule.http.paths.iter().enumerate();
            paths.map(move |(p, path)| (path, move || format!("spec.rules[{r}].http.paths[{p}]")))
        })
    }
}

impl Visibility {
    fn or(self, other: Self) -> Self {
        if self == Self::Unset { other } else { self }
    }
}

impl Path {
    /// The headers that a request must have.
    pub(crate) fn exact_headers(&self) -> Strings {
        self.headers.iter().map(|(name, value)| (name.clone(), value.exact.clone())).collect()
    }
}

impl Split {
    /// The port's number, or as `Err` its name. A quoted number counts as a number.
    pub(crate) fn port(&self) -> Result<i32, &str> {
        match &self.service_port {
            IntOrString::Int(number) => Ok(*number),
            IntOrString::String(text) => text.parse().map_err(|_| text.as_str()),
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Unlike `skip_serializing`, this leaves the field as it is in the schema.
fn is_unhashed<T>(_: &T) -> bool {
    true
}
