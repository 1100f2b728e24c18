//! A stand-in for AWS Cloud Map that the real SDK can talk to.
//!
//! It is strict where AWS is, and awkward wherever AWS is allowed to be: operations take time,
//! reads lag, lists have empty pages, and rewriting an instance does not move the revision.

mod catalog;
mod error;
mod faults;
mod instances;
mod lagged;
mod operations;
mod server;
mod settings;
mod state;
mod validate;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

pub use self::faults::{Effect, Fault};
pub use self::settings::Settings;
use self::state::State;

/// The services in which cloudmap-mcs keeps each cluster's claim to its id, and its heartbeat.
const OF_PROCESSES: [&str; 2] = ["claims", "heartbeats"];

/// An instance's attributes.
pub type Attributes = BTreeMap<String, String>;

/// A running emulator. It keeps everything in memory, and stops when dropped.
pub struct Emulator {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    /// Dropping it stops the server.
    serving: Mutex<Option<oneshot::Sender<()>>>,
}

impl Emulator {
    /// Listens on `address`.
    pub async fn start(address: SocketAddr, settings: Settings) -> Result<Self> {
        let listener = bind(address).await?;
        let (address, state) = (listener.local_addr()?, Arc::new(Mutex::new(State::new(settings))));
        let serving = Mutex::new(Some(server::serve(listener, Arc::clone(&state))));
        Ok(Self { address, state, serving })
    }

    /// The value for `AWS_ENDPOINT_URL`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The variables that point an AWS client here, and nowhere else.
    pub fn environment(&self) -> [(&'static str, String); 5] {
        [
            ("AWS_ENDPOINT_URL", self.url()),
            ("AWS_REGION", state::REGION.to_owned()),
            ("AWS_ACCESS_KEY_ID", "emulator".to_owned()),
            ("AWS_SECRET_ACCESS_KEY", "emulator-secret".to_owned()),
            ("AWS_EC2_METADATA_DISABLED", "true".to_owned()),
        ]
    }

    /// Closes the port and its connections. The data stays.
    pub fn unplug(&self) {
        self.serving.lock().take();
    }

    /// Opens the port again.
    pub async fn plug_in(&self) -> Result<()> {
        let serving = server::serve(bind(self.address).await?, Arc::clone(&self.state));
        *self.serving.lock() = Some(serving);
        Ok(())
    }

    /// Changes the settings.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.state.lock().settings);
    }

    /// Replaces the faults.
    pub fn set_faults(&self, faults: impl Into<Vec<Fault>>) {
        self.state.lock().faults = faults.into();
    }

    /// How many requests for `operation` have come in, failed ones included.
    pub fn calls(&self, operation: &str) -> u64 {
        self.state.lock().calls.get(operation).copied().unwrap_or(0)
    }

    /// How many requests of the two kinds that AWS bills have come in.
    pub fn discovery_calls(&self) -> u64 {
        self.calls("DiscoverInstances") + self.calls("DiscoverInstancesRevision")
    }

    /// Each `access key/Region` that a request was signed with.
    pub fn signers(&self) -> Vec<String> {
        self.state.lock().signers.iter().cloned().collect()
    }

    /// The names of the namespaces, oldest first.
    pub fn namespaces(&self) -> Vec<String> {
        let mut state = self.state.lock();
        state.finish_due_operations();
        state.namespaces.values().map(|namespace| namespace.name.clone()).collect()
    }

    /// How many requests to change something have come in.
    pub fn writes(&self) -> u64 {
        self.state.lock().writes.values().sum()
    }

    /// Like `writes`, but without those for the clusters' claims and heartbeats.
    pub fn export_writes(&self) -> u64 {
        let mut writes = self.writes_by_service();
        writes.retain(|(_, name), _| !OF_PROCESSES.contains(&&**name) && name != "_mcs-clusters");
        writes.values().sum()
    }

    /// The write requests by operation and service name.
    pub fn writes_by_service(&self) -> BTreeMap<(String, String), u64> {
        self.state.lock().writes.clone()
    }

    /// Makes a call as another client would. It is not counted, bypasses faults and acts at once.
    pub fn call(&self, operation: &str, input: &Value) -> Result<Value> {
        self.state.lock().call_at_once(operation, input).map_err(Into::into)
    }

    /// Has the account 444455556666 share an HTTP namespace with this one.
    pub fn share_namespace(&self, name: &str) {
        self.state.lock().share_namespace(name);
    }

    /// Makes the service `namespace/name` by [`Emulator::call`], and its namespace if need be.
    pub fn ensure_service(&self, service: &str) -> Result<()> {
        Ok(self.state.lock().ensure_service(service).map(drop)?)
    }

    /// Registers an instance by [`Emulator::call`], making its service and namespace if need be.
    pub fn register(&self, service: &str, id: &str, attributes: &Attributes) -> Result<()> {
        let service = self.state.lock().ensure_service(service)?;
        let input =
            serde_json::json!({"ServiceId": service, "InstanceId": id, "Attributes": attributes});
        self.call("RegisterInstance", &input).map(drop)
    }

    /// Deregisters an instance by [`Emulator::call`].
    pub fn deregister(&self, service: &str, id: &str) -> Result<()> {
        let service = self.state.lock().ensure_service(service)?;
        self.call(
            "DeregisterInstance",
            &serde_json::json!({"ServiceId": service, "InstanceId": id}),
        )
        .map(drop)
    }

    /// The instances of the service `namespace/name`, without lag.
    pub fn instances(&self, service: &str) -> BTreeMap<String, Attributes> {
        self.state.lock().named(service).map(|found| found.instances.clone()).unwrap_or_default()
    }

    /// Every instance, with its service's name and its id. Claims and heartbeats are left out: like
    /// a Lease, each is about a process and comes and goes with it.
    pub(crate) fn all_instances(&self) -> Vec<(String, String, Attributes)> {
        let mut state = self.state.lock();
        state.finish_due_operations();
        let of_service = |service: &state::Service| {
            let instances = service.instances.clone().into_iter();
            Vec::from_iter(instances.map(|(id, attributes)| (service.name.clone(), id, attributes)))
        };
        state
            .services
            .values()
            .filter(|service| !OF_PROCESSES.contains(&&*service.name))
            .flat_map(of_service)
            .collect()
    }

    /// Forgets all but the settings.
    pub(crate) fn clear(&self) {
        self.state.lock().clear();
    }

    /// Deletes every namespace at once. Faults and counts stay.
    pub fn wipe(&self) {
        self.state.lock().lose(|_, _| true);
    }

    /// Deletes one `namespace`, or one `namespace/service`, with all that is in it.
    pub fn lose(&self, key: &str) {
        let lost =
            key.split_once('/').map_or((key, None), |(namespace, name)| (namespace, Some(name)));
        self.state.lock().lose(|namespace, service| (namespace, service) == lost);
    }

    /// The service `namespace/name` as GetService describes it.
    pub fn service(&self, service: &str) -> Option<Value> {
        self.state.lock().named(service).map(|found| found.description.clone())
    }
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}
