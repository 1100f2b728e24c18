//! A process's claim to its cluster's id, stored as an instance in a format of our own.

use std::collections::BTreeSet;
use std::time::Duration;

use mc_core::model::{Identity, InvalidValue};
use mc_core::{ObjectKey, names};

use super::attributes::{Attributes, ToAttributes, blame, from_pairs, number, text};
use super::details::VALUE_LIMIT;
use super::heartbeat::Heartbeat;
use super::ownership::{check_version, our_header, owner};

const CLUSTER_UID: &str = "MCS_CLUSTER_UID";
const PROCESS: &str = "MCS_PROCESS";
const TERM: &str = "MCS_TERM";
const STATE: &str = "MCS_STATE";
const RANK: &str = "MCS_RANK";
const ANSWERS: &str = "MCS_ANSWERS";
const ANSWER_TIME: &str = "MCS_ANSWER_TIME";
/// A key prefix. The export list is split over keys numbered from 0.
const EXPORTS: &str = "MCS_EXPORTS_";

/// How many characters of its digest stand for an export.
const WIDTH: usize = 6;
/// The most exports that fit into one instance, even with the longest ids.
const MOST_EXPORTS: usize = 560;

/// A claim to a cluster id. Each leading process has its own, so none overwrites another's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub owner: Identity,
    /// Tells apart clusters that have the same id, unless one is a clone of the other.
    pub cluster_uid: String,
    /// A random id of the process, which not even a clone shares.
    pub process: String,
    /// When the process acquired its cluster's Lease, if it did.
    pub term: String,
    pub state: ClaimState,
    /// The processes whose claims this one has seen. Listing them proves that it is alive.
    pub answers: BTreeSet<String>,
    /// How long this process may take to answer another's claim.
    pub answer_time: Duration,
    /// `None` if the cluster has too many exports to list, or is only asking for the id.
    pub exports: Option<ExportList>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClaimState {
    /// The process wants the id, and writes nothing but its claim under it.
    Asking,
    /// Of two live holders, the one with the lower rank keeps the id.
    Holding { rank: i64 },
    /// The cluster has left, or has another id now.
    Left,
}

/// What a cluster exports. Importers use it to tell a withdrawn export from one that Cloud Map has
/// lost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ExportList(String);

impl ExportList {
    /// `None` if there are too many `keys` for one instance.
    pub(crate) fn of(keys: &[ObjectKey]) -> Option<Self> {
        let entries = || BTreeSet::from_iter(keys.iter().map(Self::entry));
        (keys.len() <= MOST_EXPORTS).then(|| Self(String::from_iter(entries())))
    }

    pub(crate) fn contains(&self, key: &ObjectKey) -> bool {
        let entry = Self::entry(key);
        self.0.as_bytes().chunks(WIDTH).any(|listed| listed == entry.as_bytes())
    }

    fn entry(key: &ObjectKey) -> String {
        names::digest(&key.to_string())[..WIDTH].to_owned()
    }
}

impl Claim {
    /// The Cloud Map service of all claims.
    pub(crate) fn service() -> ObjectKey {
        Heartbeat::service().sibling("claims")
    }

    /// The claim that remains of a cluster that has left. It says that the cluster exports nothing.
    pub(crate) fn left(owner: &Identity) -> Self {
        Self {
            owner: owner.clone(),
            cluster_uid: String::new(),
            process: String::new(),
            term: String::new(),
            state: ClaimState::Left,
            answers: BTreeSet::new(),
            answer_time: Duration::ZERO,
            exports: Some(ExportList::default()),
        }
    }

    pub(crate) fn id(&self) -> String {
        let Identity { cluster, clusterset } = &self.owner;
        names::digest(&format!("{clusterset}\n{cluster}\n{}", self.process))
    }

    /// `None` unless it holds the id.
    pub(crate) fn rank(&self) -> Option<i64> {
        match self.state {
            ClaimState::Holding { rank } => Some(rank),
            ClaimState::Asking | ClaimState::Left => None,
        }
    }

    pub(crate) fn read(attributes: &Attributes) -> Result<Self, String> {
        check_version(attributes)?;
        let state = match text(attributes, STATE)? {
            "asking" => ClaimState::Asking,
            "holding" => ClaimState::Holding { rank: number(attributes, RANK)? },
            "left" => ClaimState::Left,
            other => return Err(blame(STATE)(InvalidValue::new(other, "a state of a claim"))),
        };
        let pieces = (0..).map_while(|at| attributes.get(&format!("{EXPORTS}{at}")));
        let pieces: Vec<_> = pieces.map(String::as_str).collect();
        let answers = text(attributes, ANSWERS)?.split(',').filter(|process| !process.is_empty());
        Ok(Self {
            owner: owner(attributes)?,
            cluster_uid: text(attributes, CLUSTER_UID)?.to_owned(),
            process: text(attributes, PROCESS)?.to_owned(),
            term: text(attributes, TERM)?.to_owned(),
            state,
            answers: answers.map(str::to_owned).collect(),
            answer_time: Duration::from_millis(number(attributes, ANSWER_TIME)?),
            exports: (!pieces.is_empty()).then(|| ExportList(pieces.concat())),
        })
    }
}

impl ToAttributes for Claim {
    fn to_attributes(&self) -> Attributes {
        let state = match self.state {
            ClaimState::Asking => "asking",
            ClaimState::Holding { .. } => "holding",
            ClaimState::Left => "left",
        };
        let fields = [
            (CLUSTER_UID, self.cluster_uid.clone()),
            (PROCESS, self.process.clone()),
            (TERM, self.term.clone()),
            (STATE, state.to_owned()),
            (ANSWERS, Vec::from_iter(self.answers.iter().map(String::as_str)).join(",")),
            (ANSWER_TIME, self.answer_time.as_millis().to_string()),
        ];
        let rank = self.rank().map(|rank| (RANK, rank.to_string()));
        let mut attributes =
            from_pairs(our_header(&self.owner).into_iter().chain(fields).chain(rank));
        if let Some(ExportList(list)) = &self.exports {
            attributes.insert(format!("{EXPORTS}0"), String::new());
            for (at, piece) in list.as_bytes().chunks(VALUE_LIMIT).enumerate() {
                attributes.insert(format!("{EXPORTS}{at}"), String::from_utf8_lossy(piece).into());
            }
        }
        attributes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{attributes, claim, identity, key};

    #[test]
    fn version_1_is_written_and_read() {
        let claim = Claim {
            answers: ["q".into(), "r".into()].into(),
            exports: ExportList::of(&[key()]),
            ..claim("east", "uid", "p", ClaimState::Holding { rank: 7 })
        };
        let wire = attributes(&[
            ("MCS_FORMAT", "1"),
            ("CLUSTER_ID", "east"),
            ("MCS_CLUSTERSET", "set"),
            ("MCS_CLUSTER_UID", "uid"),
            ("MCS_PROCESS", "p"),
            ("MCS_TERM", ""),
            ("MCS_STATE", "holding"),
            ("MCS_RANK", "7"),
            ("MCS_ANSWERS", "q,r"),
            ("MCS_ANSWER_TIME", "12000"),
            ("MCS_EXPORTS_0", &names::digest("demo/web")[..6]),
        ]);
        assert_eq!(claim.to_attributes(), wire);
        assert_eq!(Claim::read(&wire), Ok(claim));
    }

    #[test]
    fn an_empty_list_is_not_a_missing_one() {
        let left = Claim::left(&identity("east"));
        for claim in [Claim { exports: None, ..left.clone() }, left] {
            assert_eq!(Claim::read(&claim.to_attributes()), Ok(claim));
        }
    }

    #[test]
    fn the_longest_list_fits_into_an_instance() {
        let keys = Vec::from_iter((0..=MOST_EXPORTS).map(|n| key().sibling(format!("web-{n}"))));
        assert_eq!(ExportList::of(&keys), None);
        let mut full = claim(
            &"c".repeat(63),
            &"u".repeat(36),
            &"p".repeat(12),
            ClaimState::Holding { rank: i64::MIN },
        );
        full.owner.clusterset = "s".repeat(1024).parse().unwrap();
        full.term = i64::MAX.to_string();
        full.answers = (0..16).map(|n| format!("{n:012}")).collect();
        full.exports = ExportList::of(&keys[1..]);
        let written = full.to_attributes();
        assert!(written.iter().map(|(k, v)| k.len() + v.len()).sum::<usize>() <= 5000);
        let list = Claim::read(&written).unwrap().exports.unwrap();
        assert!(keys[1..].iter().all(|key| list.contains(key)) && !list.contains(&keys[0]));
    }
}
