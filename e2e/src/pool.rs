//! API servers that tests pass on to one another, since starting one takes seconds of CPU.
//!
//! A test has its server to itself. Afterwards every key in etcd is put back as it was when the
//! server had started, and the server's caches follow by their watches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rustix::process::Signal;

use crate::api_server::ApiServer;
use crate::etcd::{Gateway, Keys};
use crate::{Bed, ClusterOptions};

/// Each idle server takes half a gigabyte.
const MOST_IDLE: usize = 8;
/// A server's memory grows with what it has stored.
const LARGEST_DATABASE: u64 = 16 << 20;

/// The idle servers, oldest first. They end with this process, as everything in a [`Bed`] does.
static IDLE: Mutex<VecDeque<Entry>> = Mutex::new(VecDeque::new());

pub(crate) struct Entry {
    pub server: Arc<ApiServer>,
    /// The Service range and `is_older` that a new user must match.
    fits: (&'static str, bool),
    etcd: Gateway,
    initial_keys: Option<Keys>,
}

/// An idle server for such a cluster, or else a new one.
pub(crate) async fn take(options: ClusterOptions) -> Result<Entry> {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    let fits = (options.service_range, options.is_older);
    let idle = {
        let mut idle = IDLE.lock();
        idle.iter().position(|entry| entry.fits == fits).and_then(|at| idle.remove(at))
    };
    if let Some(entry) = idle {
        return Ok(entry);
    }
    let bed = Bed::for_test()?;
    let name = format!("pooled-{}", STARTED.fetch_add(1, Ordering::Relaxed));
    let server = Arc::new(ApiServer::spawn(&bed, &name, options).await?);
    Ok(Entry { server, fits, etcd: bed.etcd().await?.gateway(), initial_keys: None })
}

impl Entry {
    /// Returns the server to the pool once `bed`'s processes have ended. The server must be ready.
    pub(crate) fn lend_to(mut self, bed: &Bed) -> Result<()> {
        if self.initial_keys.is_none() {
            self.initial_keys = Some(self.etcd.keys()?);
        }
        bed.after_exit(move || {
            if self.reset().is_ok() {
                let mut idle = IDLE.lock();
                idle.push_back(self);
                let evicted = (idle.len() > MOST_IDLE).then(|| idle.pop_front());
                drop(idle);
                drop(evicted);
            }
        });
        Ok(())
    }

    /// Fails if the server cannot be made as good as new.
    fn reset(&self) -> Result<()> {
        self.server.process.check_running()?;
        self.server.process.signal(Signal::CONT)?;
        ensure!(self.etcd.size()? < LARGEST_DATABASE, "it has stored too much");
        let current = self.etcd.keys()?;
        // The server reloads admission policies only once a second, so the next test may see them.
        let has_policy = current.keys().any(|key| key.contains("admissionpolicies/"));
        ensure!(!has_policy, "it has an admission policy");
        self.initial_keys.iter().try_for_each(|initial| self.etcd.revert(&current, initial))
    }
}
