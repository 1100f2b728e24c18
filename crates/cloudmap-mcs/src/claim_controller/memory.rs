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
    /// Whether an administrator has ordered this cluster to take the id over.
    pub takes_over: bool,
    /// Whether a controller had worked in this cluster before this process did.
    pub has_history: bool,
    /// The process ids of this process's earlier claims.
    pub former: BTreeSet<String>,
    /// Whether this process has had to wait for a holder to answer.
    pub has_asked: bool,
    /// The claim that was last registered, and when. It is cleared once a read shows it.
    pub unconfirmed: Option<(Claim, Instant)>,
    /// By claim id, since when reads have shown each rival claim together with ours.
    pub shown_since: BTreeMap<String, Instant>,
    /// Whether the last read showed our current claim and no rival, so that a revision poll will
    /// do.
    pub is_settled: bool,
    pub twin_seen_at: Instant,
    /// When Cloud Map last refused to create the service of claims.
    pub refused_at: Option<Instant>,
    /// The clusters whose claims list their exports.
    pub listing: Option<BTreeSet<Identity>>,
}

impl Memory {
    /// Updates this memory from `annotations`, and returns the stored state that still applies.
    pub(super) fn update_from(&mut self, annotations: &Annotations) -> Stored {
        let mut stored = annotations.stored_for(&self.own.owner);
        // If the stored twin is this very process, then the process that we answered stored it, and
        // so runs in this cluster too.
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
            // A clone that runs without a Lease names the leader term from its snapshot. Its claim
            // never holds the id, so only a holder's term counts.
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
