//! Sends a heartbeat, unless the announce is another cluster's.

use std::sync::Arc;

use antrea_mc_api::cluster_set::ClusterSet;
use antrea_mc_api::{
    ENDPOINT_IP_TYPE, HIGHEST_LABEL_ID, TOUCHED, TWIN_SAW, announce_name, is_twin_active,
};
use anyhow::{Result, bail, ensure};
use k8s_openapi::jiff::Timestamp;
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::record::Draft;
use super::{FormerLeader, Membership, State, was_connected};
use crate::leader::claim::{Announce, CLAIM, Claim, Observation, Owner, Receipt, Record, SILENCE};
use crate::leader::heartbeats::Heartbeat;
use crate::leader::{Leader, Route};
use crate::member::MembershipState;

/// With this annotation on the ClusterSet an administrator says that the other cluster is gone.
const TAKE_OVER: &str = "v1.antrea-mc-member/take-over";

/// Another cluster has this one's ID.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Duplicate(String);

impl Membership {
    /// `is_new` says that the connection `leader` has just been opened, so its lists are current.
    pub(super) async fn send_heartbeat(
        &self,
        state: &mut State,
        set: &Cached<ClusterSet>,
        mut leader: Arc<Leader>,
        is_new: bool,
    ) -> Result<()> {
        let (member, is_dry_run) = (&*self.member, self.member.writer.is_dry_run());
        // An early error drops the observation: silence counts only while we can read the announce.
        let observation = state.observation.take();
        if !member.has_joined(&leader) {
            leader.remote.synced().await?;
        }
        // A heartbeat is recorded before it is sent. Reading the announce first means that the
        // record is never the older of the two.
        let live = leader.heartbeats.fetch_announce().await?;
        let announce = live.as_deref();
        let mut draft =
            self.records.read(member, &leader.route.cluster, state.record.as_ref()).await?;
        let was_connected = was_connected(set) || member.has_joined(&leader);
        let owner = draft.record.owner_of(announce, was_connected);
        if owner != Owner::Us {
            leader.heartbeats.retire();
            member.stand_by();
            let observation = Observation::next(observation, announce, Instant::now());
            let may_take_over = owner == Owner::Unknown || wants_to_take_over(set);
            if !(may_take_over && (is_dry_run || observation.is_silent(Instant::now()))) {
                draft.record.is_twin |= observation.shows_life();
                let is_alive = observation.shows_life() && !observation.is_silent(Instant::now());
                state.observation = Some(observation);
                self.save(state, &mut draft).await?;
                if let Some(live) = live.as_ref().filter(|_| is_alive) {
                    self.report_duplicate_id(&leader, live).await?;
                }
                return Err(refusal(set, may_take_over && !is_alive));
            }
            member.writer.print_note(&format!(
                "The ID {} may be another cluster's. The operator would do the rest only after {}s \
                 without a heartbeat under that ID.",
                leader.route.cluster,
                SILENCE.as_secs()
            ));
        }
        ensure!(
            announce.is_none_or(|announce| !announce.is_deleting),
            "the leader is removing this member, which joins again afterwards"
        );
        if draft.record.is_forgotten(announce, was_connected) && !(is_dry_run && state.is_holding) {
            leader.heartbeats.retire();
            member.stand_by();
            (draft.record.must_hold, state.is_holding) = (true, false);
        }

        // Imports wait for this heartbeat, so a restart must know that it has arrived.
        let is_awaited = leader.heartbeats.take_request();
        let last_receipt = draft.record.receipt.announce.clone();
        draft.record.advance(announce, &self.process);
        self.save(state, &mut draft).await?;
        let heartbeat = self.send(&leader, live.as_ref(), &draft.record).await?;
        if let Some(heartbeat) = &heartbeat {
            draft.record.receipt = heartbeat.receipt.clone();
            state.record = Some(draft.record.clone());
        }
        if draft.record.must_hold && !state.is_holding {
            // The old watches may know nothing of the restore yet.
            if !is_new {
                state.leader = None;
                leader = self.connect(state, set).await?;
                leader.remote.synced().await?;
            }
            member.held_imports.begin(&member.imported, &leader)?;
            state.is_holding = true;
        }
        let must_hold = member.held_imports.has_unmarked();
        let must_save = is_awaited
            || last_receipt != draft.record.receipt.announce
            || must_hold != draft.record.must_hold;
        draft.record.must_hold = must_hold;
        if must_save {
            self.save(state, &mut draft).await?;
        }
        leader.heartbeats.note(heartbeat);
        // Join only now: a leader that rejects us may be the wrong one, and its imports would
        // replace ours.
        if !member.has_joined(&leader) {
            member.set_membership_state(MembershipState::Joined(leader));
        }
        if wants_to_take_over(set) {
            let patch = json!({"metadata": {"annotations": {TAKE_OVER: null}}});
            member.sets.patch(&member.writer, Arc::new(set.clone()), patch).await?;
        }
        Ok(())
    }

    async fn save(&self, state: &mut State, draft: &mut Draft) -> Result<()> {
        self.records.write(&self.member, draft).await?;
        if !self.member.writer.is_dry_run() {
            state.record = Some(draft.record.clone());
        }
        Ok(())
    }

    /// Returns nothing in a dry run.
    async fn send(
        &self,
        leader: &Leader,
        live: Option<&Cached<Announce>>,
        record: &Record,
    ) -> Result<Option<Heartbeat>> {
        let (writer, now) = (&self.member.writer, Timestamp::now());
        let (at, sent) = (format!("{now:.0}"), Instant::now());
        let Record { origin, process, count, .. } = record.clone();
        let claim = Claim { origin, process, count, at: at.clone() };
        let mut annotations = json!({TOUCHED: at, CLAIM: json!(claim).to_string()});
        if let Some(id) = self.member.imported.highest_label_id() {
            annotations[HIGHEST_LABEL_ID] = id.to_string().into();
        }
        let labels = json!({ENDPOINT_IP_TYPE: self.member.options.endpoint_ip_type.as_str()});
        let change = match live {
            Some(_) if writer.is_dry_run() => return Ok(None),
            Some(live) => {
                let follows_ours = live.claim.as_ref().is_some_and(|it| it.process == self.process);
                if follows_ours && live.current_claim().is_none() {
                    // A controller that writes no claims has sent a heartbeat under our ID.
                    annotations[TWIN_SAW] = at.into();
                } else if live.twin_saw.as_deref().is_some_and(|saw| !is_twin_active(saw, &at)) {
                    annotations[TWIN_SAW] = Value::Null;
                }
                Change::Patch(
                    live.target.clone(),
                    json!({"metadata": {"labels": labels, "annotations": annotations}}),
                )
            }
            None => {
                let Route { namespace, cluster, set, leader, .. } = &leader.route;
                let metadata = json!({"namespace": namespace, "name": announce_name(cluster), "labels": labels, "annotations": annotations});
                Change::Create(
                    json!({"kind": "MemberClusterAnnounce", "metadata": metadata, "clusterID": cluster, "clusterSetID": set, "leaderClusterID": leader}),
                )
            }
        };
        let written = writer.apply(&leader.heartbeats.announces, change).await?;
        Ok(written.filter(|_| !writer.is_dry_run()).map(|written| Heartbeat {
            receipt: Receipt { announce: written.target.uid.clone(), count },
            process: self.process.clone(),
            version: written.target.resource_version.parse().unwrap_or(0),
            sent,
        }))
    }

    /// Tells the cluster that has our ID of the clash. A twin writes nothing else to the leader.
    async fn report_duplicate_id(&self, leader: &Leader, live: &Cached<Announce>) -> Result<()> {
        if live.twin_saw.as_ref() != Some(&live.touched) {
            let patch = json!({"metadata": {"annotations": {TWIN_SAW: live.touched}}});
            let change = Change::Patch(live.target.clone(), patch);
            self.member.writer.apply(&leader.heartbeats.announces, change).await?;
        }
        Ok(())
    }

    /// Deletes our announce, upon which the leader deletes our exports. Another cluster's announce
    /// stays.
    pub(super) async fn withdraw_announce(
        &self,
        left: &mut FormerLeader,
        remembered: Option<&Record>,
    ) -> Result<()> {
        let (leader, was_connected) = (&left.leader, left.was_connected);
        let observation = left.observation.take();
        let Some(live) = leader.heartbeats.fetch_announce().await?.filter(|live| !live.is_deleting)
        else {
            return Ok(());
        };
        let id = &leader.route.cluster;
        let Draft { record, .. } = self.records.read(&self.member, id, remembered).await?;
        let observation = Observation::next(observation, Some(&live), Instant::now());
        match record.owner_of(Some(&live), was_connected) {
            Owner::Another => return Ok(()),
            Owner::Unknown if observation.shows_life() || !was_connected => return Ok(()),
            Owner::Unknown if !observation.is_silent(Instant::now()) => {
                left.observation = Some(observation);
                bail!("the announce may be another cluster's");
            }
            Owner::Unknown | Owner::Us => {}
        }
        let change = Change::Delete(live.target.clone());
        self.member.writer.apply(&leader.heartbeats.announces, change).await.map(drop)
    }
}

fn wants_to_take_over(set: &ClusterSet) -> bool {
    set.annotations.get(TAKE_OVER).is_some_and(|wish| wish == "true")
}

fn refusal(set: &Cached<ClusterSet>, is_only_waiting: bool) -> anyhow::Error {
    let (id, key) = (&set.spec.cluster, &set.target.key);
    if is_only_waiting {
        return anyhow::anyhow!(
            "the last heartbeat of {id} is not known to be this cluster's, so it joins once there \
             has been none for {}s",
            SILENCE.as_secs()
        );
    }
    anyhow::Error::new(Duplicate(format!(
        "another cluster has the ID {id}, so this one exports and imports nothing; give it an ID of \
         its own, or if the other is gone for good, run: kubectl -n {} annotate clusterset {} \
         {TAKE_OVER}=true",
        key.namespace, key.name
    )))
}
