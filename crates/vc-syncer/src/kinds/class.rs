//! Public StorageClasses, PriorityClasses and CRDs, which every tenant is shown.

use anyhow::Result;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::Value;

use crate::conversion::keys;
use crate::conversion::upward::{virtual_class, virtual_crd};
use crate::json::Json;
use crate::plan::upward::{self, Upward};
use crate::plan::{Input, KindSpec, LiveRead, public};

pub(crate) static STORAGE_CLASS: KindSpec = KindSpec {
    metric_name: Some("StorageClasses"),
    ..KindSpec::upward::<StorageClass>("storageclasses", |input, plan| {
        upward::plan(&Rule::Class, input, plan)
    })
};

pub(crate) static PRIORITY_CLASS: KindSpec = KindSpec {
    metric_name: Some("PriorityClasses"),
    flag: Some("priorityclass"),
    ..KindSpec::upward::<PriorityClass>("priorityclasses", |input, plan| {
        upward::plan(&Rule::Class, input, plan)
    })
};

pub(crate) static CRD: KindSpec = KindSpec {
    metric_name: Some("CRD"),
    flag: Some("crd"),
    tenant_watch: public,
    ..KindSpec::upward::<CustomResourceDefinition>("crds", |input, plan| {
        upward::plan(&Rule::Crd, input, plan)
    })
};

#[derive(PartialEq)]
enum Rule {
    Class,
    Crd,
}

impl Upward for Rule {
    fn desired(&self, input: &Input<'_>, source: &Value) -> Result<Option<Value>> {
        Ok(self.is_ours(source).then(|| match self {
            Self::Class => virtual_class(source),
            Self::Crd => virtual_crd(input.conversion(), source),
        }))
    }

    /// A view keeps the labels of its source.
    fn is_ours(&self, object: &Value) -> bool {
        object.label(keys::PUBLIC) == "true"
    }

    fn update(&self, desired: &Value, view: &mut Value) {
        let current = std::mem::replace(view, desired.clone());
        ["metadata", "status"].iter().for_each(|field| view.copy_from(&current, field));
    }

    /// Most fields of a class are immutable, so its source has been replaced too. Replacing a CRD
    /// would delete the tenant's custom resources.
    fn is_replaceable(&self) -> bool {
        *self == Self::Class
    }

    /// Deleting a CRD would delete the tenant's objects of it.
    fn reason_to_hold(&self, input: &Input<'_>, view: &Value) -> Result<Option<String>> {
        let served = view.items("spec.versions").iter().find(|version| version["served"] == true);
        let has_objects = |version: &Value| {
            input.ask(LiveRead::HasObjects {
                group: view.text("spec.group").to_owned(),
                version: version.text("name").to_owned(),
                plural: view.text("spec.names.plural").to_owned(),
            })
        };
        // Without a served version the objects cannot be listed, so assume that there are some.
        let may_have_objects = *self == Self::Crd && served.map_or(Ok(true), has_objects)?;
        Ok(may_have_objects.then(|| format!(
            "it is no longer published, and stays while this cluster may have objects of it; delete those, or run `kubectl delete crd {}` in the tenant",
            view.name()
        )))
    }
}
