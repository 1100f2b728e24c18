//! A webhook that only the leader can answer, and that other clusters call. They dial the leader's
//! pod, so its key never leaves the process, and each new leader registers itself anew.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Args;
use futures::FutureExt;
use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;

use super::Reviewer;
use super::server::{self, ServingKey};
use crate::Runtime;
use crate::admin::BindAddress;

/// The flags of an operator that has a [`DirectWebhook`].
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Webhook")]
pub struct DirectFlags {
    /// Where to serve the webhook; 0 turns it off
    #[arg(long, global = true, value_name = "ADDRESS", default_value = ":8443")]
    webhook_bind_address: BindAddress,

    /// The IP at which API servers reach this process. Without one, the webhook is off
    #[arg(long, global = true, value_name = "IP", env = "POD_IP")]
    webhook_advertise_address: Option<IpAddr>,
}

/// What a webhook configuration needs in order to call this process.
pub struct DirectWebhook {
    /// The URL, without a path.
    pub origin: String,
    /// The certificate, in PEM. It is its own CA.
    pub ca_bundle: String,
    address: BindAddress,
    key: Arc<ServingKey>,
}

impl DirectFlags {
    /// The IP at which API servers reach this process.
    pub fn advertised_ip(&self) -> Option<IpAddr> {
        self.webhook_advertise_address
    }
}

impl DirectWebhook {
    /// Makes a key and a certificate, unless the flags turn the webhook off.
    pub fn new(flags: &DirectFlags) -> Result<Option<Self>> {
        let address = flags.webhook_bind_address.clone();
        let (BindAddress::Port(port) | BindAddress::Host(_, port), Some(ip)) =
            (&address, flags.webhook_advertise_address)
        else {
            return Ok(None);
        };
        let made = rcgen::generate_simple_self_signed([ip.to_string()])
            .context("cannot make a certificate")?;
        let private = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        let chain = vec![made.cert.der().clone()];
        let key = CertifiedKey::from_der(chain, private, &aws_lc_rs::default_provider())?;
        Ok(Some(Self {
            origin: format!("https://{}", SocketAddr::new(ip, *port)),
            ca_bundle: made.cert.pem(),
            key: Arc::new(ServingKey(Mutex::new(Some(Arc::new(key))))),
            address,
        }))
    }

    /// Has `reviewer` answer its calls.
    pub fn serve(&self, runtime: &mut Runtime, reviewer: Arc<dyn Reviewer>) {
        let (address, key) = (self.address.clone(), Arc::clone(&self.key));
        let start = server::start(address, reviewer, key, runtime.leaving.subscribe());
        runtime.servers.push(start.boxed());
    }
}
