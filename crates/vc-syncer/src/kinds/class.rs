//! Public classes and CRDs, which every tenant is shown, and the CRDs of shared custom resources.

use anyhow::Result;
use k8s_openapi::api::networking::v1::IngressClass;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use mc_core::ObjectKey;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::claim::CLAIM;
use crate::conversion::keys;
use crate::conversion::upward::{shared_crd, virtual_class, virtual_crd};
use crate::json::Json;
use crate::plan::upward::{self, Upward};
use crate::plan::{Input, Kind, KindSpec, LiveRead, Lookup, Plan, Side, public};

pub(crate) static STORAGE_CLASS: KindSpec = KindSpec {
    metric_name: Some("StorageClasses"),
    // The default class matters to claims even if it is not public.
    super_watch: |watch| watch,
    related: claims,
    ..KindSpec::upward::<StorageClass>("storageclasses", |input, plan| {
        upward::plan(&Rule::Class, input, plan)
    })
};

/// Either cluster may lack this API, which is off by default before Kubernetes 1.34.
pub(crate) static ATTRIBUTES_CLASS: KindSpec = KindSpec {
    name: "VolumeAttributesClass",
    api: || {
        let (group, versions) = ("storage.k8s.io", &["v1", "v1beta1"]);
        mc_runtime::Kind::foreign("Kubernetes 1.34", group, ATTRIBUTES_CLASS.name, versions)
    },
    metric_name: Some("VolumeAttributesClasses"),
    super_watch: |watch| public(watch).optional(),
    tenant_watch: |watch| watch.optional(),
    related: claims,
    ..KindSpec::upward::<StorageClass>("volumeattributesclasses", plan_attributes_class)
};

pub(crate) static PRIORITY_CLASS: KindSpec = KindSpec {
    metric_name: Some("PriorityClasses"),
    flag: Some("priorityclass"),
    ..KindSpec::upward::<PriorityClass>("priorityclasses", |input, plan| {
        upward::plan(&Rule::Class, input, plan)
    })
};

pub(crate) static INGRESS_CLASS: KindSpec = KindSpec {
    metric_name: Some("IngressClasses"),
    flag: Some("ingress"),
    super_watch: |watch| public(watch).if_permitted(),
    ..KindSpec::upward::<IngressClass>("ingressclasses", |input, plan| {
        upward::plan(&Rule::Class, input, plan)
    })
};

pub(crate) static CRD: KindSpec = KindSpec {
    metric_name: Some("CRD"),
    flag: Some("crd"),
    tenant_watch: public,
    ..KindSpec::upward::<CustomResourceDefinition>("crds", |input, plan| {
        if is_shared(input) { Ok(()) } else { upward::plan(&Rule::Crd, input, plan) }
    })
};

pub(crate) static SHARED_CRD: KindSpec = KindSpec {
    metric_name: Some("SharedCRD"),
    super_watch: |watch| watch,
    tenant_watch: |watch| watch.label_selector(keys::SHARED),
    ..KindSpec::upward::<CustomResourceDefinition>("shared-crds", plan_shared_crd)
};

fn is_shared(input: &Input<'_>) -> bool {
    input.config.sharing.custom_resource(&input.key.name).is_some()
}

fn plan_shared_crd(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    // The tenant has it already, since it was published before it was shared.
    if input.state.may_have_conflict()
        && is_shared(input)
        && let Some(view) = input.get_live(Side::Tenant, input.kind, input.key)?
        && Rule::Crd.is_ours(&view)
    {
        let patch = json!({"metadata": {"labels": {keys::PUBLIC: null, keys::SHARED: "true"}}});
        plan.write(Side::Tenant, input.kind, Change::Patch(view.target, patch));
        return Ok(());
    }
    upward::plan(&Rule::SharedCrd, input, plan)
}

/// Any claim may be waiting for a class to be published, or to become the default.
fn claims(caches: &dyn Lookup, side: Side, _: &ObjectKey, _: &ObjectKey) -> Vec<(Kind, ObjectKey)> {
    match side {
        Side::Tenant => Vec::new(),
        Side::Super => {
            caches.names(Side::Tenant, &CLAIM, None).into_iter().map(|key| (&CLAIM, key)).collect()
        }
    }
}

fn plan_attributes_class(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    for side in [Side::Tenant, Side::Super] {
        let is_cached = input.caches.has(side, input.kind, input.key);
        if !is_cached && !input.ask(LiveRead::IsServed(side, input.kind))? {
            return Ok(());
        }
    }
    upward::plan(&Rule::Class, input, plan)
}

#[derive(PartialEq)]
enum Rule {
    Class,
    Crd,
    SharedCrd,
}

impl Upward for Rule {
    fn desired(&self, input: &Input<'_>, source: &Value) -> Result<Option<Value>> {
        Ok(match self {
            Self::Class => self.is_ours(source).then(|| virtual_class(source)),
            Self::Crd => self.is_ours(source).then(|| virtual_crd(input.conversion(), source)),
            Self::SharedCrd => (is_shared(input) && source.text("spec.scope") == "Namespaced")
                .then(|| shared_crd(source)),
        })
    }

    /// The view of what is public keeps the labels of its source.
    fn is_ours(&self, object: &Value) -> bool {
        object.label(if *self == Self::SharedCrd { keys::SHARED } else { keys::PUBLIC }) == "true"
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
        let may_have_objects = *self != Self::Class && served.map_or(Ok(true), has_objects)?;
        Ok(may_have_objects.then(|| format!(
            "it is no longer published or shared, and stays while this cluster may have objects of it; delete those, or run `kubectl delete crd {}` in the tenant",
            view.name()
        )))
    }
}
