//! Creates a pod's copy once all of its dependencies exist, since a pod spec is mostly immutable.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::dependencies::{self, control_plane, dns, own_service};
use super::{POD, daemon, metadata, tokens, update};
use crate::conversion::pod::{self, CONTAINERS, PodContext, hosts};
use crate::conversion::secret::{is_legacy_token, legacy_name};
use crate::conversion::service::cluster_ip;
use crate::conversion::{keys, unsupported};
use crate::json::Json;
use crate::kinds::config_map::CONFIG_MAP;
use crate::kinds::namespace::NAMESPACE;
use crate::kinds::secret::SECRET;
use crate::object::Object;
use crate::plan::{FailureReport, Input, Plan, Side, Step, name_taken};

pub(super) fn plan(
    input: &Input<'_>,
    plan: &mut Plan,
    original: &Object,
    is_name_taken: bool,
) -> Result<()> {
    // The owner gets the Event too, since a controller may replace its pod before anybody looks.
    let owner = original.items("metadata.ownerReferences").first().cloned();
    plan.report_failure(FailureReport::AtOnce { owner });
    ensure!(
        !original.has("spec.nodeName"),
        unsupported("a pod cannot choose its node with spec.nodeName")
    );
    ensure!(
        !original.has("spec.resourceClaims"),
        unsupported("resource claims are not synced; request an extended resource instead")
    );
    ensure!(!is_name_taken, name_taken());
    let mut allowed = original.json.clone();
    let mut reports = update::apply_policy(input, &mut allowed, None)?;
    input.config.policy.quota.iter().try_for_each(|limit| limit.check_is_specified(original))?;
    if let Some(missing) = dependencies::missing(input, original)? {
        let what = format!("{missing} in the super cluster");
        plan.push(Step::WaitFor { what, timeout: Some(dependencies::TIMEOUT) });
    }
    let mut copy = pod::convert(&pod_context(input, original)?, &allowed, &pod::STEPS)?;
    input.config.sharing.node_pool.apply(&mut copy)?;
    daemon::tolerate_cordon(input, original, &mut copy)?;
    reports.extend(metadata::apply(input, original, &Value::Null, &mut copy)?);
    plan.report(reports);
    if hosts::has_full_name(original) && input.conversion().settings.hosts_image.is_none() {
        let why = "`hostname -f` gives only its short name; the full one needs the syncer's --hosts-image";
        plan.push(Step::Warn(unsupported(why)));
    }
    // A LimitRange's minimum may reject the smaller container.
    let is_shrunk = input.rejections.is_empty() && hosts::shrink_init_container(&mut copy);
    plan.check_quota(input, &Value::Null, &copy);
    let store_tokens = tokens::request(input, plan, original, &copy)?;
    // The create is strict, since an older cluster would silently drop fields that it does not
    // know.
    plan.attempt_if(is_shrunk, |plan| {
        plan.write(Side::Super, &POD, Change::CreateStrict(copy));
        Ok(())
    })?;
    store_tokens.into_iter().for_each(|step| plan.push(step));
    Ok(())
}

pub(super) fn pod_context<'a>(input: &Input<'a>, original: &Value) -> Result<PodContext<'a>> {
    let (conversion, copy_key) = (input.conversion(), input.copy_key());
    let mut legacy_secrets = BTreeMap::new();
    for name in pod::secrets_named(original) {
        let secret = input.caches.get(Side::Tenant, &SECRET, &input.key.sibling(&name))?;
        let Some(secret) = secret.filter(|secret| is_legacy_token(secret)) else { continue };
        let copies = input.caches.list(Side::Super, &SECRET, &copy_key.sibling(&name))?;
        let copy = copies.into_iter().find(|copy| copy.label(keys::SECRET_UID) == secret.uid());
        let copy_name = copy.map_or_else(|| legacy_name(&secret), |copy| copy.target.key.name);
        legacy_secrets.insert(name, copy_name);
    }
    let namespaces = pod::selects_namespaces(original)
        .then(|| input.caches.each(Side::Tenant, &NAMESPACE, None));
    let namespaces = namespaces.into_iter().flatten();
    Ok(PodContext {
        conversion,
        control_plane: control_plane(input)?.map_or(json!({}), |service| service.json),
        from_sources: variables_from_sources(input, original)?,
        nameserver: own_service(input, &dns())?.as_deref().and_then(cluster_ip).map(str::to_owned),
        namespaces: namespaces.map(|it| it.map(|it| it.json)).collect::<Result<_, _>>()?,
        legacy_secrets,
    })
}

/// For [`PodContext::from_sources`]. The caches have only a hash of each source's data.
fn variables_from_sources(
    input: &Input<'_>,
    original: &Value,
) -> Result<BTreeSet<(String, String)>> {
    let mut variables = BTreeSet::new();
    for container in CONTAINERS.iter().flat_map(|list| original.items(list)) {
        for source in container.items("envFrom") {
            for (kind, field) in [(&CONFIG_MAP, "configMapRef.name"), (&SECRET, "secretRef.name")] {
                let Some(name) = source.at(field).as_str() else { continue };
                let found = input.get_full(Side::Tenant, kind, &input.key.sibling(name))?;
                for (key, _) in found.iter().flat_map(|found| found.entries("data")) {
                    let variable = format!("{}{key}", source.text("prefix"));
                    variables.insert((container.text("name").to_owned(), variable));
                }
            }
        }
    }
    Ok(variables)
}
