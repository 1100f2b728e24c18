//! Keeps a pod and its copy alike while both exist.

use anyhow::{Result, bail};
use mc_core::{ObjectKey, patch};
use mc_runtime::queue::{Next, NotYet};
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::{PodCopy, create, ending, tokens};
use crate::conversion::{Refusal, pod};
use crate::held::{Object, Objects};
use crate::isolation;
use crate::json::Json;
use crate::key::Kind;
use crate::run::{Run, Side};

pub(super) async fn keep_up(
    run: &mut Run<'_>,
    mut original: Object,
    mut copy: Object,
    held: &PodCopy,
) -> Result<Next> {
    let conversion = &run.tenant.conversion;
    let mut reports = restrain(run, &mut original.json, Some(&copy))?;
    if held.has_super_token && conversion.settings.disables_token {
        reports.push(isolation::adopted(
            "it has a token of the super cluster; its successor will have one of this cluster"
                .to_owned(),
        ));
    }
    let mut wanted = copy.draft();
    pod::update(conversion, &original, &mut wanted);
    pod::resize(&original, &mut wanted);
    let is_sent =
        wanted["spec"] == copy["spec"] && !pod::lacks_ephemeral_containers(&original, &copy);

    // Neither direction may hold up the other, nor either the end of the pod or its tokens.
    let mut outcome = send_up(run, &mut original, &copy, is_sent).await;
    if original.is_terminating() || copy.is_terminating() {
        outcome = ending::follow(run, &original, &copy).await.and(outcome);
    } else {
        outcome = send_down(run, &original, &mut copy, is_sent).await.and(outcome);
    }
    run.report(&reports).await;
    let next = if held.has_tenant_tokens {
        tokens::maintain(run, &original, &copy).await?
    } else {
        Next::WhenWoken
    };
    outcome.map(|()| next)
}

/// [`isolation::pod::restrain`] with this super cluster's classes.
pub(super) fn restrain(
    run: &Run<'_>,
    original: &mut Value,
    copy: Option<&Value>,
) -> Result<Vec<Refusal>, Refusal> {
    let is_public =
        |name: &str| run.syncer.host.of(Kind::PriorityClass).has(&ObjectKey::cluster_scoped(name));
    isolation::pod::restrain(&run.syncer.policy, is_public, original, copy)
}

async fn send_up(
    run: &mut Run<'_>,
    original: &mut Object,
    copy: &Object,
    is_sent: bool,
) -> Result<()> {
    let (tenant, node) = (run.tenant, copy.text("spec.nodeName"));
    match original.text("spec.nodeName") {
        // Until the scheduler has a complaint there is nothing to tell. A restored copy of a
        // pod that is bound may yet get the same node.
        _ if node.is_empty() && !copy.has("status.conditions") => return Ok(()),
        "" if node.is_empty() => {}
        "" => return bind(run, original, node).await,
        bound if bound != node => {
            // The cache may be from before the copy was scheduled.
            let live = run.syncer.host.pods.find_live(&copy.target.key).await?;
            if live.is_none_or(|live| live.text("spec.nodeName") != node) {
                bail!(NotYet("its copy is changing".to_owned()));
            }
            return ending::evict(run, original).await;
        }
        _ => {}
    }
    let mut wanted = original.draft();
    tenant.conversion.copy_meta_up(copy, &mut wanted);
    wanted.set("status", pod::virtual_status(original, copy, is_sent));
    run.converge(Side::Tenant, &tenant.pods, original, wanted).await
}

/// The reply is not the pod, so the status follows when the watch has shown the binding.
async fn bind(run: &mut Run<'_>, original: &Object, node: &str) -> Result<()> {
    let (syncer, tenant, key) = (run.syncer, run.tenant, ObjectKey::cluster_scoped(node));
    if original.is_terminating() {
        return Ok(());
    }
    // The tenant's controllers delete a pod whose node they do not know.
    if !tenant.nodes.has(&key) && !syncer.writer.is_dry_run() {
        tenant.notes.wait(&run.key.object);
        run.hold(&format!("it waits for the virtual node {node}"));
        return Ok(());
    }
    let binding = json!({"metadata": {"name": original.name(), "uid": original.uid()}, "target": {"kind": "Node", "name": node}});
    run.bind(&original.target, binding).await
}

async fn send_down(
    run: &mut Run<'_>,
    original: &Object,
    copy: &mut Object,
    is_sent: bool,
) -> Result<()> {
    let (conversion, copies) = (&run.tenant.conversion, &run.syncer.host.pods);
    // A list is patched whole, and the cache has only part of each container.
    if !is_sent {
        *copy = copies.whole(copy).await?;
    }
    let mut wanted = copy.draft();
    pod::update(conversion, original, &mut wanted);
    if original.has("spec.readinessGates") {
        wanted.follow(copy, "status");
        pod::gate_conditions(original, &mut wanted);
    }
    run.converge(Side::Super, copies, copy, wanted).await?;
    if is_sent {
        return Ok(());
    }

    if pod::lacks_ephemeral_containers(original, copy) {
        let (whole, mut wanted) = (run.tenant.pods.whole(original).await?, copy.json.clone());
        pod::add_ephemeral_containers(&create::surroundings(run, &whole)?, &whole, &mut wanted)?;
        send_through(run, "ephemeralcontainers", copy, &wanted).await?;
    }
    let mut wanted = copy.json.clone();
    pod::resize(original, &mut wanted);
    if wanted != copy.json && !copies.has_subresource("resize").await? {
        bail!(Refusal::unsupported(
            "the super cluster cannot resize a running pod; replace the pod"
        ));
    }
    send_through(run, "resize", copy, &wanted).await
}

async fn send_through(
    run: &mut Run<'_>,
    subresource: &'static str,
    copy: &mut Object,
    wanted: &Value,
) -> Result<()> {
    let Some(patch) = patch::difference(copy, wanted) else { return Ok(()) };
    let change = Change::PatchThrough(subresource, copy.target.clone(), patch);
    run.patch(Side::Super, &run.syncer.host.pods, &mut copy.target, change).await
}
