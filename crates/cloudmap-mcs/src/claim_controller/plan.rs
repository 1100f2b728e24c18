//! Decides who holds a cluster id. Time is an argument, and nothing here waits.

use std::time::Duration;

use crate::format::{Claim, ClaimState};

/// A claim cannot make others wait for longer than this.
const LONGEST_ANSWER_TIME: Duration = Duration::from_secs(60);

/// After this many answer times, another cluster's `Asking` claim is deregistered. A live cluster
/// registers it again.
const REQUEST_LIFETIME: u32 = 25;

/// The claim of another process that has our ids, or our cluster's uid.
pub(super) struct OtherClaim<'a> {
    pub claim: &'a Claim,
    /// How long reads have shown both this claim and ours, without a failure.
    pub waited: Duration,
    /// Whether its process is known to belong to this cluster and to have ended, or to be about to.
    pub has_ended: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step<'a> {
    /// A holder may still answer.
    Wait,
    /// Nobody holds the id.
    Begin,
    Hold {
        rank: i64,
    },
    /// The cluster with this claim keeps the id.
    Yield(&'a Claim),
}

impl OtherClaim<'_> {
    pub(super) fn answers(&self, own: &Claim) -> bool {
        self.claim.answers.contains(&own.process)
    }

    fn is_silent(&self, own: &Claim) -> bool {
        let in_time = self.waited < self.claim.answer_time.min(LONGEST_ANSWER_TIME);
        self.has_ended || !(in_time || self.answers(own))
    }

    /// Whether the holder, whose claim is `own`, should deregister this claim.
    pub(super) fn is_stale(&self, own: &Claim) -> bool {
        let is_predecessor =
            self.claim.owner == own.owner && self.claim.cluster_uid == own.cluster_uid;
        match self.claim.state {
            ClaimState::Left => true,
            ClaimState::Asking if !is_predecessor && !self.has_ended => {
                self.waited >= own.answer_time * REQUEST_LIFETIME
            }
            ClaimState::Asking | ClaimState::Holding { .. } => self.is_silent(own),
        }
    }

    /// Whether this claim is from another cluster that wants the id which `own` holds. A claim with
    /// our uid may be a late write by our predecessor; a clone takes a new uid once it is answered.
    pub(super) fn is_twin(&self, own: &Claim) -> bool {
        let is_alive = self.claim.state == ClaimState::Asking || self.answers(own);
        self.claim.owner == own.owner && self.claim.cluster_uid != own.cluster_uid && is_alive
    }
}

/// With `takes_over`, an administrator has said that the cluster which holds the id is gone.
pub(super) fn next_step<'a>(
    own: &Claim,
    other_claims: &[OtherClaim<'a>],
    takes_over: bool,
) -> Step<'a> {
    let holders = || other_claims.iter().filter(|other_claim| other_claim.claim.rank().is_some());
    let namesakes = || holders().filter(|other_claim| other_claim.claim.owner == own.owner);
    let prevails = |other_claim: &&OtherClaim| {
        let is_foreign = other_claim.claim.cluster_uid != own.cluster_uid;
        !other_claim.has_ended && (other_claim.answers(own) || (is_foreign && !takes_over))
    };
    if let Some(rank) = own.rank() {
        let is_senior = |other_claim: &&OtherClaim| {
            (other_claim.claim.rank(), &other_claim.claim.process) < (Some(rank), &own.process)
        };
        let senior = namesakes().filter(prevails).find(is_senior);
        return senior.map_or(Step::Hold { rank }, |other_claim| Step::Yield(other_claim.claim));
    }
    if let Some(other_claim) = namesakes().find(prevails) {
        return Step::Yield(other_claim.claim);
    }
    // A holder with our uid and another id is either this cluster before its id changed, or the
    // cluster that this one was cloned from.
    if holders().any(|other_claim| !other_claim.is_silent(own) && !other_claim.answers(own)) {
        return Step::Wait;
    }
    let ranks = || namesakes().filter_map(|other_claim| other_claim.claim.rank());
    // A holder that was only slow to answer gets the id back, unless it was declared gone.
    let rank = match (takes_over, namesakes().all(|other_claim| other_claim.has_ended)) {
        (true, _) => ranks().min().map(|rank| rank.saturating_sub(1)),
        (false, true) => ranks().min(),
        (false, false) => ranks().max().map(|rank| rank.saturating_add(1)),
    };
    rank.map_or(Step::Begin, |rank| Step::Hold { rank })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::claim;

    const ASKING: ClaimState = ClaimState::Asking;

    fn holding(rank: i64) -> ClaimState {
        ClaimState::Holding { rank }
    }

    /// We are `east`, with the uid `ours`. `traits` may have `answers`, `silent`, `ended` and
    /// `ordered`. The result ends in `stale` and `twin` where a holder takes `other` for those.
    fn decide(state: ClaimState, other: (&str, &str, ClaimState), traits: &str) -> String {
        let own = claim("east", "ours", "me", state);
        let mut other = claim(other.0, other.1, "other", other.2);
        other.answers.extend(traits.contains("answers").then(|| "me".to_owned()));
        let waited = Duration::from_secs(if traits.contains("silent") { 12 } else { 11 });
        let other_claims =
            [OtherClaim { claim: &other, waited, has_ended: traits.contains("ended") }];
        match next_step(&own, &other_claims, traits.contains("ordered")) {
            Step::Wait => "wait".into(),
            Step::Begin => "begin".into(),
            Step::Yield(_) => "yield".into(),
            Step::Hold { rank } => {
                let stale = if other_claims[0].is_stale(&own) { " stale" } else { "" };
                let twin = if other_claims[0].is_twin(&own) { " twin" } else { "" };
                format!("hold {rank}{stale}{twin}")
            }
        }
    }

    #[test]
    fn a_holder_with_our_uid_is_replaced_only_if_it_does_not_answer() {
        let after = |traits| decide(ASKING, ("east", "ours", holding(5)), traits);
        assert_eq!(after(""), "wait");
        assert_eq!(after("answers silent"), "yield");
        assert_eq!(after("silent"), "hold 6 stale");
        assert_eq!(after("ended"), "hold 5 stale");
    }

    #[test]
    fn a_holder_with_another_uid_is_replaced_only_by_order_and_if_it_is_gone() {
        let after = |traits| decide(ASKING, ("east", "theirs", holding(5)), traits);
        assert_eq!(after("silent"), "yield");
        assert_eq!(after("ordered"), "wait");
        assert_eq!(after("ordered answers"), "yield");
        assert_eq!(after("ordered silent"), "hold 4 stale");
    }

    #[test]
    fn of_two_holders_the_senior_stays_if_it_is_alive() {
        let against = |uid, rank, traits| decide(holding(5), ("east", uid, holding(rank)), traits);
        assert_eq!(against("theirs", 4, ""), "yield");
        assert_eq!(against("theirs", 6, "answers"), "hold 5 twin");
        assert_eq!(against("ours", 4, "answers"), "yield");
        assert_eq!(against("ours", 4, "silent"), "hold 5 stale");
    }

    #[test]
    fn a_request_blocks_nobody_and_is_a_twins_only_with_another_uid() {
        assert_eq!(decide(ASKING, ("east", "theirs", ASKING), ""), "begin");
        assert_eq!(decide(ASKING, ("east", "", ClaimState::Left), ""), "begin");
        assert_eq!(decide(holding(5), ("east", "theirs", ASKING), "silent"), "hold 5 twin");
        assert_eq!(decide(holding(5), ("east", "ours", ASKING), "silent"), "hold 5 stale");
    }

    #[test]
    fn our_uid_under_another_id_is_asked_whether_it_is_still_in_use() {
        let other = ("west", "ours", holding(5));
        assert_eq!(decide(ASKING, other, ""), "wait");
        assert_eq!(
            [decide(ASKING, other, "answers"), decide(ASKING, other, "silent")],
            ["begin"; 2]
        );
        assert_eq!(decide(holding(6), other, "answers silent"), "hold 6");
        assert_eq!(decide(holding(6), other, "silent"), "hold 6 stale");
    }
}
