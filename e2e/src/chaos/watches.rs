//! Relays a watch, which faults can hold up, break or expire.

use std::io;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use futures::stream;
use http_body_util::BodyExt;
use tokio::sync::watch;

use super::faults::{Fault, Stall};
use super::network::{Caller, Network};

struct Relay {
    network: Arc<Network>,
    selection: (Caller, String),
    events: kube::client::Body,
    faults: watch::Receiver<Vec<Fault>>,
    /// The start of an event that is not yet whole.
    rest: Vec<u8>,
}

pub(super) fn relay(
    network: Arc<Network>,
    selection: (Caller, String),
    events: kube::client::Body,
) -> Body {
    let mut faults = network.faults.subscribe();
    faults.mark_changed();
    let relay = Relay { network, selection, events, faults, rest: Vec::new() };
    Body::from_stream(stream::unfold(relay, async |mut relay| Some((relay.next().await?, relay))))
}

impl Relay {
    async fn next(&mut self) -> Option<io::Result<Bytes>> {
        loop {
            if let Some(end) = self.rest.iter().rposition(|&byte| byte == b'\n') {
                return Some(Ok(self.rest.drain(..=end).collect()));
            }
            tokio::select! {
                biased;
                _ = self.faults.changed() => match self.stall().await {
                    None | Some(Stall::Lag) => {}
                    Some(Stall::Drop) => return Some(Err(io::ErrorKind::ConnectionReset.into())),
                    Some(expiry) => {
                        self.network.state.lock().expired.insert(self.selection.clone(), expiry);
                        return None;
                    }
                },
                frame = self.events.frame() => match frame? {
                    Ok(frame) => self.rest.extend(frame.into_data().unwrap_or_default()),
                    Err(error) => return Some(Err(io::Error::other(error))),
                },
            }
        }
    }

    /// If the new faults affect this watch, waits for them to end and returns the kind of stall.
    async fn stall(&mut self) -> Option<Stall> {
        let is_behind = self.network.state.lock().behind.contains(&self.selection.0);
        let stall = self.faults.borrow_and_update().iter().find_map(|fault| match fault {
            Fault::Lags(resource) if self.selection.1.contains(&format!("/{resource} ")) => {
                Some(Stall::Lag)
            }
            Fault::Handover if is_behind => Some(Stall::Lag),
            Fault::Watches(stall) if self.network.roll(2) == 0 => Some(*stall),
            _ => None,
        })?;
        self.network.state.lock().note(Fault::Watches(stall));
        self.faults.changed().await.ok()?;
        self.faults.mark_changed();
        Some(stall)
    }
}
