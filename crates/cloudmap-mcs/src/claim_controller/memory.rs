//! What a process knows of its own claim, and has seen of the others.

use std::collections::{BTreeMap, BTreeSet};

use mc_core::model::Identity;
use tokio::time::Instant;

use super::plan::OtherClaim;
use crate::claim::{Annotations, Stored};
use crate::format::Claim;

/// What one round leaves to the next.
pub(super) struct Memory {
    pub own: Claim,
    pub system_uid: String,
    /// Whether this claim was made on an order to take over.
    pub takes_over: bool,
    /// Whether a controller had worked in this cluster before this process did.
    pub has_history: bool,
    /// The processes that this one has been before.
    pub former: BTreeSet<String>,
    /// Whether it has had to wait for a holder.
    pub has_asked: bool,
    /// What was last registered, and when, until a read shows it.
    pub unconfirmed: Option<(Claim, Instant)>,
    /// Since when each rival's claim has been shown together with ours, by its id.
    pub shown_since: BTreeMap<String, Instant>,
    /// Whether the last read had nothing to wait for.
    pub is_at_rest: bool,
    pub twin_seen_at: Instant,
    /// When the service of claims was last refused.
    pub refused_at: Option<Instant>,
    /// The clusters whose claims list their exports.
    pub listing: Option<BTreeSet<Identity>>,
}

impl Memory {
    /// What the cluster has stored, less what does not hold.
    pub(super) fn take_in(&mut self, annotations: &Annotations) -> Stored {
        let mut stored = annotations.stored_for(&self.own.owner);
        // A process that we answered has stored that here, so it runs in this very cluster.
        if let Some(twin) = stored.twin.take_if(|twin| twin.processes[0] == self.own.process) {
            stored.local_processes = twin.processes.into();
            stored.cluster_uid = Some(twin.cluster_uid).filter(|uid| *uid != self.system_uid);
        }
        self.has_history |= stored.local_processes.contains(&self.own.process);
        self.own.cluster_uid = stored.cluster_uid.clone().unwrap_or(self.system_uid.clone());
        stored
    }

    /// The `claims` of other processes that have our ids or our uid.
    pub(super) fn other_claims<'a>(
        &mut self,
        claims: &'a [Claim],
        stored: &Stored,
        term_has_ended: impl Fn(&str) -> bool,
    ) -> Vec<OtherClaim<'a>> {
        let (own, now) = (&self.own, Instant::now());
        let is_rival = |claim: &&Claim| {
            (claim.owner == own.owner || claim.cluster_uid == own.cluster_uid)
                && claim.process != own.process
        };
        let is_local = |claim: &Claim| stored.local_processes.contains(&claim.process);
        let has_ended = |claim: &Claim| {
            // A clone that takes no lease names the term in its snapshot, but it only asks.
            self.former.contains(&claim.process)
                || (is_local(own) && is_local(claim))
                || (claim.rank().is_some() && term_has_ended(&claim.term))
        };
        let is_shown = claims.iter().any(|claim| claim.process == own.process);
        let before = std::mem::take(&mut self.shown_since);
        let mut other_claims = Vec::new();
        for claim in claims.iter().filter(is_rival) {
            let since = before.get(&claim.id()).copied().unwrap_or(now);
            self.shown_since.extend(is_shown.then(|| (claim.id(), since)));
            other_claims.push(OtherClaim {
                claim,
                waited: now - since,
                has_ended: has_ended(claim),
            });
        }
        other_claims
    }
}
