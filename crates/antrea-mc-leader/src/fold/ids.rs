//! Numbers for label identities. Two labels with one number would get each other's policies.
//!
//! A process takes them in blocks, by moving a mark on the ClusterSet. So no two processes hand
//! out the same one, and a freed one comes again only when all sixteen million have had a turn.

use std::ops::Range;

use antrea_mc_api::label::IDS;
use anyhow::{Context, bail};
use mc_runtime::writer::Writer;
use serde_json::json;
use tokio::sync::Mutex;

use crate::watched::{Caches, with_id};

/// The first number of the next block. The version is that of this format.
const MARK: &str = "v1.antrea-mc-leader/next-label-id";
const BLOCK: u32 = 256;

#[derive(Default)]
pub(super) struct Ids(Mutex<Range<u32>>);

impl Ids {
    pub(super) async fn next(&self, caches: &Caches, writer: &Writer) -> anyhow::Result<u32> {
        let mut block = self.0.lock().await;
        for _ in 0..IDS.end() / BLOCK {
            if let Some(id) = block.find(|&id| !caches.imports.has(&with_id(id))) {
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
            let next =
                next_block(set.annotations.get(MARK).and_then(|mark| mark.parse().ok()), highest);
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

/// Without a mark, the numbers so far are those of Antrea's controller.
fn next_block(mark: Option<u32>, highest: Option<u32>) -> Range<u32> {
    let first =
        mark.or(highest.map(|id| id + 1)).filter(|id| IDS.contains(id)).unwrap_or(*IDS.start());
    first..(first + BLOCK).min(IDS.end() + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_follow_one_another_and_wrap_around() {
        assert_eq!(
            [next_block(None, None), next_block(None, Some(7)), next_block(Some(257), Some(3))],
            [1..257, 8..264, 257..513]
        );
        let last = next_block(Some(*IDS.end()), None);
        assert_eq!((last.len(), next_block(Some(last.end), Some(last.start))), (1, 1..257));
    }
}
