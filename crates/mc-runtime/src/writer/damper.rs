//! Detects writes that are dropped or reverted, so that we never fight a webhook or another
//! controller in a hot loop.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use mc_core::ObjectKey;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Change;
use crate::cache::{Epoch, ObjectVersion};

/// The reason of the Event on an object whose writes do not last.
pub(super) const REVERTED: &str = "Reverted";

/// This many repeats of a write are sent without delay, since a person may undo it by mistake.
const FREE_REPEATS: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// A write is forgotten this long after it could have been sent again.
const MEMORY: Duration = Duration::from_secs(600);

/// The length of the suffix that the API server appends to a `generateName`.
const GENERATED_SUFFIX: usize = 5;

/// The API server truncates a `generateName` to this length.
const LONGEST_PREFIX: usize = 58;

const STATUS: &str = "status";

/// The last write of each verb to each object. It keeps only hashes.
#[derive(Default)]
pub(super) struct Damper {
    objects: Mutex<HashMap<u64, Vec<Sent>>>,
    /// When an ineffective write to each kind was last logged.
    logged: Mutex<HashMap<String, Instant>>,
}

/// A write that is about to be sent.
pub(super) struct Attempt {
    object: u64,
    effect: Effect,
}

enum Effect {
    Write {
        verb: u64,
        content: u64,
        /// The version that it patches.
        version: Option<u64>,
    },
    /// A delete is never damped. `by_prefix` identifies the object by its `generateName`, under
    /// which its create may have been recorded.
    Delete { by_prefix: u64 },
}

struct Sent {
    verb: u64,
    content: u64,
    /// The version that this write produced, advanced by our own later writes to the object.
    left: u64,
    /// How often somebody else has undone it.
    repeats: u32,
    at: Instant,
}

/// Why the same write is wanted again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Repeat {
    /// Nobody else has written since, so the API server or a webhook has dropped or altered it.
    Ineffective,
    /// Somebody else keeps undoing it.
    Undone { is_paused: bool },
}

impl Attempt {
    /// `cluster` tells apart clusters whose objects may have the same keys. Writes of different
    /// epochs never count as repeats, since a restored server hands out the same versions again.
    pub(super) fn new(cluster: Option<&str>, epoch: Epoch, kind: &str, change: &Change) -> Self {
        let (mut key, object) = (change.key(), |key: &ObjectKey| hash((cluster, kind, key)));
        if let Some(prefix) =
            key.name.strip_suffix('*').and_then(|prefix| prefix.get(..LONGEST_PREFIX))
        {
            key.name = format!("{prefix}*");
        }
        let write = |verb: &str, body, target: Option<&ObjectVersion>| Effect::Write {
            verb: hash(verb),
            // The uid is hashed too, so a write to a recreated object is not a repeat.
            content: hash((epoch, body, target.map(|target| &target.uid))),
            version: target.map(version),
        };
        let effect = match change {
            Change::Create(body) | Change::CreateStrict(body) => write("create", body, None),
            Change::Patch(target, body) => write("patch", body, Some(target)),
            Change::PatchStatus(target, body) => write(STATUS, body, Some(target)),
            Change::PatchSubresource(part, target, body) => write(part, body, Some(target)),
            Change::Delete(_) | Change::DeleteWithGracePeriod(..) => {
                let prefix = key.name.get(..key.name.len().saturating_sub(GENERATED_SUFFIX));
                let name = format!("{}*", prefix.unwrap_or_default());
                Effect::Delete { by_prefix: object(&ObjectKey::new(&key.namespace, name)) }
            }
        };
        Self { object: object(&key), effect }
    }
}

impl Damper {
    /// Whether `attempt` repeats an earlier write. `None` if it can be sent without a warning.
    pub(super) fn check(&self, attempt: &Attempt) -> Option<Repeat> {
        let Effect::Write { verb, content, version } = attempt.effect else { return None };
        let objects = self.objects.lock();
        let sent = objects.get(&attempt.object)?.iter().find(|sent| sent.is(verb, content))?;
        if version == Some(sent.left) {
            return Some(Repeat::Ineffective);
        }
        let is_paused = Instant::now() < sent.resumes();
        (sent.repeats >= FREE_REPEATS).then_some(Repeat::Undone { is_paused })
    }

    /// Records that `attempt` succeeded, and that `left` is the version that it produced.
    pub(super) fn record(&self, attempt: &Attempt, left: Option<&ObjectVersion>) {
        let mut objects = self.objects.lock();
        let (verb, content, patched) = match attempt.effect {
            Effect::Write { verb, content, version } => (verb, content, version),
            Effect::Delete { by_prefix } => {
                // We deleted the object ourselves, so creating it again is not a repeat.
                objects.remove(&attempt.object);
                objects.remove(&by_prefix);
                return;
            }
        };
        let Some(left) = left.map(version) else { return };
        // Prune only when the map is full, so that a flood of writes does not take quadratic time.
        if objects.len() == objects.capacity() {
            objects.retain(|_, writes| writes.iter().any(Sent::is_remembered));
            let remembered = objects.len();
            objects.reserve(remembered / 4);
        }
        let writes = objects.entry(attempt.object).or_default();
        let repeats = match writes.iter().find(|sent| sent.is(verb, content)) {
            // A write that changes nothing enqueues no key, and so cannot keep a fight going.
            Some(sent) if patched != Some(left) => sent.repeats.saturating_add(1),
            _ => 0,
        };
        writes.retain(|sent| sent.verb != verb);
        // Advance our earlier writes to the new version, except a status write: a change of the
        // spec can clear the status, as a change of a Service's type does.
        for sent in
            writes.iter_mut().filter(|sent| Some(sent.left) == patched && sent.verb != hash(STATUS))
        {
            sent.left = left;
        }
        writes.reserve_exact(1);
        writes.push(Sent { verb, content, left, repeats, at: Instant::now() });
    }

    /// Whether to log an ineffective write to `kind`. It is logged once in a while for each kind,
    /// since the cause usually affects all of its objects.
    pub(super) fn should_log(&self, kind: &str) -> bool {
        let mut logged = self.logged.lock();
        let should_log = logged.get(kind).is_none_or(|at| at.elapsed() >= MEMORY);
        if should_log {
            logged.insert(kind.to_owned(), Instant::now());
        }
        should_log
    }
}

impl Sent {
    fn is(&self, verb: u64, content: u64) -> bool {
        (self.verb, self.content) == (verb, content) && self.is_remembered()
    }

    fn is_remembered(&self) -> bool {
        Instant::now() < self.resumes() + MEMORY
    }

    fn resumes(&self) -> Instant {
        let pause =
            self.repeats.checked_sub(FREE_REPEATS).map(|over| FIRST_PAUSE * (1 << over.min(10)));
        self.at + pause.unwrap_or_default().min(LONGEST_PAUSE)
    }
}

impl Repeat {
    /// What to tell the object's owner.
    pub(super) fn note(self, change: &Change) -> String {
        let part = if matches!(change, Change::PatchStatus(..)) { "its status" } else { "it" };
        match self {
            Self::Ineffective => format!(
                "the API server does not store a write to {part} as it was sent, so that is not \
                 repeated; look for a mutating admission webhook, or an older CRD or Kubernetes"
            ),
            Self::Undone { .. } if change.patched().is_none() => {
                "something keeps deleting it, so it is made again only after a pause".to_owned()
            }
            Self::Undone { .. } => format!(
                "something keeps undoing our writes to {part}, so they are slowed down; \
                 `kubectl get --show-managed-fields -o yaml` shows who else writes there"
            ),
        }
    }
}

fn version(target: &ObjectVersion) -> u64 {
    hash((&target.uid, &target.resource_version))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::time::advance;

    use super::*;

    const PAUSED: Option<Repeat> = Some(Repeat::Undone { is_paused: true });

    fn at(version: u32) -> ObjectVersion {
        ObjectVersion {
            key: ObjectKey::new("demo", "web-x7k2p"),
            uid: "1".into(),
            resource_version: version.to_string(),
        }
    }

    fn attempt(change: &Change) -> Attempt {
        Attempt::new(None, Epoch::default(), "Service", change)
    }

    fn patch(version: u32, value: u32) -> Attempt {
        attempt(&Change::Patch(at(version), json!({"spec": value})))
    }

    #[tokio::test(start_paused = true)]
    async fn a_patch_that_did_not_take_is_not_repeated_until_somebody_else_writes() {
        let damper = Damper::default();
        damper.record(&patch(1, 7), Some(&at(2)));
        assert_eq!(damper.check(&patch(2, 7)), Some(Repeat::Ineffective));
        damper.record(&attempt(&Change::PatchStatus(at(2), json!({}))), Some(&at(3)));
        assert_eq!(damper.check(&patch(3, 7)), Some(Repeat::Ineffective));
        assert_eq!([damper.check(&patch(3, 8)), damper.check(&patch(4, 7))], [None, None]);
        advance(MEMORY).await;
        assert_eq!(damper.check(&patch(3, 7)), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_patch_that_keeps_being_undone_waits_ever_longer() {
        let (damper, mut pauses) = (Damper::default(), Vec::new());
        for version in (0..22).step_by(2) {
            let began = Instant::now();
            while damper.check(&patch(version, 7)) == PAUSED {
                advance(Duration::from_secs(1)).await;
            }
            pauses.push(began.elapsed().as_secs());
            damper.record(&patch(version, 7), Some(&at(version + 1)));
        }
        assert_eq!(pauses, [0, 0, 0, 5, 10, 20, 40, 80, 160, 300, 300]);
        assert_eq!(damper.check(&patch(99, 8)), None, "another patch does not wait");
        advance(LONGEST_PAUSE + MEMORY).await;
        damper.record(&patch(100, 7), Some(&at(101)));
        assert_eq!(damper.check(&patch(102, 7)), None, "it starts over");
    }

    #[test]
    fn a_source_that_flaps_and_a_field_that_is_dropped_never_wait() {
        let (flapping, dropped) = (Damper::default(), Damper::default());
        for version in 0..10 {
            assert_eq!(flapping.check(&patch(version, version % 2)), None);
            flapping.record(&patch(version, version % 2), Some(&at(version + 1)));
            assert_eq!(dropped.check(&patch(version, 7)), None);
            dropped.record(&patch(version, 7), Some(&at(version)));
        }
    }

    #[test]
    fn after_a_new_list_the_same_version_proves_nothing() {
        let damper = Damper::default();
        damper.record(&patch(1, 7), Some(&at(2)));
        let change = Change::Patch(at(2), json!({"spec": 7}));
        assert_eq!(damper.check(&attempt(&change)), Some(Repeat::Ineffective));
        assert_eq!(damper.check(&Attempt::new(None, Epoch::next(), "Service", &change)), None);
    }

    #[test]
    fn a_status_is_sent_again_after_our_own_change_of_the_spec() {
        let damper = Damper::default();
        let status = |version| attempt(&Change::PatchStatus(at(version), json!({"ip": 1})));
        damper.record(&status(1), Some(&at(2)));
        assert_eq!(damper.check(&status(2)), Some(Repeat::Ineffective));
        damper.record(&patch(2, 7), Some(&at(3)));
        assert_eq!(damper.check(&status(3)), None);
    }

    #[test]
    fn our_delete_is_matched_to_a_create_whose_prefix_was_cut() {
        let (damper, prefix) = (Damper::default(), "a".repeat(62));
        let create =
            Change::Create(json!({"metadata": {"namespace": "demo", "generateName": prefix}}));
        let made = ObjectVersion {
            key: ObjectKey::new("demo", format!("{}x7k2p", &prefix[..58])),
            ..at(1)
        };
        (0..3).for_each(|_| damper.record(&attempt(&create), Some(&made)));
        assert_eq!(damper.check(&attempt(&create)), PAUSED);
        damper.record(&attempt(&Change::Delete(made)), None);
        assert_eq!(damper.check(&attempt(&create)), None);
    }

    #[test]
    fn a_create_waits_only_if_others_keep_deleting_the_object() {
        for name in [
            json!({"namespace": "demo", "name": "web-x7k2p"}),
            json!({"namespace": "demo", "generateName": "web-"}),
        ] {
            let create = Change::Create(json!({"metadata": name}));
            let damper = Damper::default();
            (0..3).for_each(|version| damper.record(&attempt(&create), Some(&at(version))));
            assert_eq!(damper.check(&attempt(&create)), PAUSED);
            assert_eq!(
                damper.check(&Attempt::new(Some("tenant"), Epoch::default(), "Service", &create)),
                None
            );
            damper.record(&attempt(&Change::Delete(at(3))), None);
            assert_eq!(damper.check(&attempt(&create)), None);
        }
    }
}
