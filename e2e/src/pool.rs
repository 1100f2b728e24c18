//! API servers that tests pass on to one another, since starting one takes seconds of CPU.
//!
//! A test has its server to itself. Afterwards every key in etcd is put back as it was when the
//! server had started, and the server's caches follow by their watches.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rustix::process::Signal;

use crate::api_server::ApiServer;
use crate::etcd::{Gateway, Keys};
use crate::{Bed, ClusterOptions};

/// Each idle server takes half a gigabyte.
const MOST_IDLE: usize = 6;
/// A server's memory grows with what it has stored, and at its limit it becomes very slow.
const MOST_USES: u32 = 12;
const LARGEST_DATABASE: u64 = 16 << 20;

/// The idle servers, oldest first. They end with this process, as everything in a [`Bed`] does.
static IDLE: Mutex<VecDeque<Entry>> = Mutex::new(VecDeque::new());

pub(crate) struct Entry {
    pub server: Arc<ApiServer>,
    /// The cluster name, Service range and `is_older` that a new user must match. The name is in
    /// the server's certificates and etcd keys.
    fits: (String, &'static str, bool),
    etcd: Gateway,
    initial_keys: Option<Keys>,
    uses: u32,
}

/// An idle server for such a cluster, or else a new one.
pub(crate) async fn take(name: &str, options: ClusterOptions) -> Result<Entry> {
    let fits = (name.to_owned(), options.service_range, options.is_older);
    let idle = {
        let mut idle = IDLE.lock();
        idle.iter().position(|entry| entry.fits == fits).and_then(|at| idle.remove(at))
    };
    if let Some(entry) = idle {
        return Ok(entry);
    }
    let bed = Bed::brief()?;
    let server = Arc::new(ApiServer::spawn(&bed, name, options).await?);
    Ok(Entry { server, fits, etcd: bed.etcd().await?.gateway(), initial_keys: None, uses: 0 })
}

impl Entry {
    /// Returns the server to the pool once `bed`'s processes have ended. The server must be ready.
    pub(crate) fn lend_to(mut self, bed: &Bed) -> Result<()> {
        if self.initial_keys.is_none() {
            self.initial_keys = Some(self.etcd.keys()?);
        }
        self.uses += 1;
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
        ensure!(self.uses < MOST_USES && self.etcd.size()? < LARGEST_DATABASE, "it is worn out");
        let current = self.etcd.keys()?;
        // The server reloads admission policies only once a second, so the next test might see
        // them.
        let has_policy = current.keys().any(|key| key.contains("admissionpolicies/"));
        ensure!(!has_policy, "it has an admission policy");
        self.initial_keys.iter().try_for_each(|initial| self.etcd.revert(&current, initial))
    }
}
