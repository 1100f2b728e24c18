//! Admission webhooks, with a certificate that needs no other program.
//!
//! ```text
//! Secret ──▶ rotator ──▶ caBundle and rules of each webhook configuration
//!   ▲          │
//!   └─ renews ─┴──────▶ the key that the server answers with
//! ```
//!
//! Every replica serves, and every replica keeps the certificate, lease or no lease: during a
//! takeover the lease is the old controller's, and the API server calls us all the same.

mod direct;
mod registration;
mod renewal;
mod rotator;
mod server;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use clap::Args;
use futures::FutureExt;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse};
use serde_json::Value;
use tokio::sync::Semaphore;

pub use self::direct::{DirectFlags, DirectWebhook};
use crate::Runtime;
use crate::admin::BindAddress;

/// An admission request from the API server.
pub type Request = AdmissionRequest<DynamicObject>;

/// Answers the requests that the webhook server receives.
pub trait Reviewer: Send + Sync {
    /// The webhook at `path`, if there is one.
    fn route(&self, path: &str) -> Option<Route<'_>>;

    /// Allows, denies or patches one request.
    fn review(&self, path: &str, request: &Request) -> AdmissionResponse;
}

/// How the server reads the requests to one path. Anything in the cluster can connect.
pub struct Route<'a> {
    /// What metrics call it.
    pub name: &'a str,
    /// The most bytes of a request.
    pub body_limit: usize,
    /// Each large request holds one of these while it is read and reviewed.
    pub permits: Arc<Semaphore>,
}

/// The flags of an operator that has webhooks.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Webhooks")]
pub struct WebhookFlags {
    /// Where to serve the webhooks; 0 turns them off, and leaves their certificate alone
    #[arg(long, global = true, value_name = "ADDRESS", default_value = ":8443")]
    webhook_bind_address: BindAddress,

    /// How long to go on serving them after SIGTERM, while the API server learns that we leave
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = humantime::parse_duration)]
    webhook_shutdown_delay: Duration,
}

/// An operator's webhooks.
pub struct Webhooks {
    /// The Service, in the operator's namespace, that leads to them.
    pub service: &'static str,
    /// The Secret, in the operator's namespace, that holds their certificate.
    pub secret: &'static str,
    /// Whether the replaced controller has a CA of its own, which must stay in the bundles.
    pub keeps_other_cas: bool,
    /// The webhooks.
    pub hooks: Vec<Hook>,
}

/// One webhook. Whoever installs the operator makes its configuration, and leaves out the CA
/// bundle and the rules. Without rules it is inert, so it blocks nothing before it is served.
pub struct Hook {
    /// The name of the configuration.
    pub configuration: String,
    /// The webhook's name within the configuration.
    pub name: String,
    /// Whether the configuration is a MutatingWebhookConfiguration, and not a validating one.
    pub mutating: bool,
    /// The path to serve.
    pub path: String,
    /// The `rules` to give it once the Service has a ready endpoint.
    pub rules: Value,
    /// Allows, denies or patches one request.
    pub review: Box<dyn Fn(&Request) -> AdmissionResponse + Send + Sync>,
}

impl Reviewer for Webhooks {
    fn route(&self, path: &str) -> Option<Route<'_>> {
        static PERMITS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Arc::new(Semaphore::new(8)));
        // A review holds the old and the new object, and the API server allows 3 MiB for each.
        let name = &self.hook(path)?.path;
        Some(Route { name, body_limit: 7 << 20, permits: Arc::clone(&PERMITS) })
    }

    fn review(&self, path: &str, request: &Request) -> AdmissionResponse {
        self.hook(path).map_or_else(|| request.into(), |hook| (hook.review)(request))
    }
}

impl Webhooks {
    fn hook(&self, path: &str) -> Option<&Hook> {
        self.hooks.iter().find(|hook| hook.path == path)
    }

    /// Sets up the server and the certificate's rotation. A dry run serves nothing, and only shows
    /// the changes to the Secret and the webhook configurations.
    pub fn set_up(self, runtime: &mut Runtime, flags: &WebhookFlags) {
        if flags.webhook_bind_address == BindAddress::Off {
            return;
        }
        let webhooks = Arc::new(self);
        let key = rotator::set_up(runtime, &webhooks);
        if !runtime.writer().is_dry_run() {
            let address = flags.webhook_bind_address.clone();
            let start = server::start(address, webhooks, key, runtime.leaving.subscribe());
            runtime.servers.push(start.boxed());
            runtime.linger = flags.webhook_shutdown_delay;
        }
    }
}
