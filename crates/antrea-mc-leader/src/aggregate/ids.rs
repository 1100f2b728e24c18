//! Allocates IDs for label identities. Two labels with one ID would get each other's policies.
//!
//! A process reserves IDs in blocks, by advancing the mark, an annotation on the
//! ClusterSet. So no two processes hand out the same ID, and a freed ID returns only
//! after all sixteen million have been used. A restored backup has an older mark, so
//! each member reports its highest ID in its announce.

use std::ops::Range;

use antrea_mc_api::label::IDS;
use anyhow::{Context, bail};
use mc_runtime::cache::CacheError;
use mc_runtime::writer::Writer;
use serde_json::json;
use tokio::sync::Mutex;

use crate::watched::{Caches, Group, Index};

/// The annotation that holds the first ID of the next block. `v1` versions the value's format.
const MARK: &str = "v1.antrea-mc-leader/next-label-id";
const BLOCK: u32 = 256;

#[derive(Default)]
pub(super) struct Ids(Mutex<Range<u32>>);

impl Ids {
    pub(super) async fn next(&self, caches: &Caches, writer: &Writer) -> anyhow::Result<u32> {
        let mut block = self.0.lock().await;
        let announces = caches.announces.all()?;
        block.start = past(block.start, announces.iter().filter_map(|it| it.highest_label_id));
        for _ in 0..IDS.end() / BLOCK {
            if let Some(id) = block.find(|&id| !caches.imports.has(&Index::LabelId(id))) {
                return Ok(id);
            }
            let set = caches
                .sets
                .current()?
                .context("label identities need a ClusterSet in this namespace")?;
            let highest = caches
                .imports
                .all()?
                .iter()
                .filter_map(|import| Some(import.identity().ok()?.1))
                .max();
            // A member announces itself before it exports, but the two watches can deliver those in
            // either order, so read the announces live.
            let announces = caches.announces.fetch_in(&caches.namespace).await?;
            let reported = announces.iter().filter_map(|announce| announce.highest_label_id);
            let mark = set.annotations.get(MARK).and_then(|mark| mark.parse().ok());
            let next = next_block(mark, highest, reported.chain(block.end.checked_sub(1)));
            caches
                .sets
                .patch(
                    writer,
                    set,
                    json!({"metadata": {"annotations": {MARK: next.end.to_string()}}}),
                )
                .await?;
            *block = next;
        }
        bail!("every label identity number is in use")
    }
}

/// The ID that members last had for the label of the import `name`, unless it is now in use.
pub(super) fn last_of(caches: &Caches, name: &str) -> Result<Option<u32>, CacheError> {
    let exports = caches.exports.list(&Index::Group(Group(name.to_owned())))?;
    let is_free = |id: &u32| IDS.contains(id) && !caches.imports.has(&Index::LabelId(*id));
    Ok(exports.iter().filter_map(|export| export.last_id).find(is_free))
}

/// The next block to reserve. Without a mark, Antrea's controller allocated the
/// existing IDs, so the block also starts after the `highest` of those. `used` are IDs
/// known to have been handed out.
fn next_block(
    mark: Option<u32>,
    highest: Option<u32>,
    used: impl Iterator<Item = u32>,
) -> Range<u32> {
    let first = match mark {
        Some(mark) if IDS.contains(&mark) => past(mark, used),
        Some(_) => 0,
        None => used.chain(highest).filter(|id| IDS.contains(id)).max().map_or(0, |id| id + 1),
    };
    let first = if IDS.contains(&first) { first } else { *IDS.start() };
    first..(first + BLOCK).min(IDS.end() + 1)
}

/// Advances `next` past every `used` ID. An ID that is far ahead is ignored, since it dates from
/// before the IDs wrapped around.
fn past(next: u32, used: impl Iterator<Item = u32>) -> u32 {
    let is_ahead =
        |id: &u32| IDS.contains(id) && id.checked_sub(next).is_some_and(|by| by < IDS.end() / 2);
    used.filter(is_ahead).max().map_or(next, |id| id + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_from_a_backup_gives_way_to_what_the_members_have_seen() {
        let next = |mark, used: &[u32]| next_block(mark, Some(3), used.iter().copied()).start;
        assert_eq!(
            [next(Some(257), &[9, 600]), next(None, &[600]), next(Some(257), &[9])],
            [601, 601, 257]
        );
        assert_eq!(next(Some(257), &[*IDS.end() - 5, u32::MAX]), 257);
    }

    #[test]
    fn blocks_follow_one_another_and_wrap_around() {
        let next_block = |mark, highest| next_block(mark, highest, std::iter::empty());
        assert_eq!(
            [next_block(None, None), next_block(None, Some(7)), next_block(Some(257), Some(3))],
            [1..257, 8..264, 257..513]
        );
        let last = next_block(Some(*IDS.end()), None);
        assert_eq!((last.len(), next_block(Some(last.end), Some(last.start))), (1, 1..257));
    }
}
