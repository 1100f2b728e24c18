//! The HTTP endpoints for Prometheus and the kubelet.

use std::str::FromStr;

use anyhow::Context;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tokio::net::TcpListener;
use tracing::info;

use crate::health::Health;
use crate::metrics;

/// Where to listen, spelled as Go programs take it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BindAddress {
    /// Do not listen.
    Off,
    /// Every interface.
    Port(u16),
    /// One interface.
    Host(String, u16),
}

/// Binds both addresses and serves them in the background.
pub(crate) async fn serve(
    metrics_address: &BindAddress,
    probe_address: &BindAddress,
    health: Health,
) -> anyhow::Result<()> {
    let scrape = async || ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics::render());
    let ready = move || {
        std::future::ready(match health.complaints() {
            none if none.is_empty() => (StatusCode::OK, "ok\n".to_owned()),
            complaints => (StatusCode::SERVICE_UNAVAILABLE, complaints),
        })
    };
    let metrics = Router::new().route("/metrics", get(scrape));
    let probes = Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready));

    if metrics_address == probe_address {
        let both = metrics.merge(probes);
        return listen("--metrics-bind-address", metrics_address, both).await;
    }
    listen("--metrics-bind-address", metrics_address, metrics).await?;
    listen("--health-probe-bind-address", probe_address, probes).await
}

async fn listen(flag: &str, address: &BindAddress, routes: Router) -> anyhow::Result<()> {
    if let Some(listener) = bind(flag, address).await? {
        tokio::spawn(axum::serve(listener, routes).into_future());
    }
    Ok(())
}

/// Binds the address that `flag` gives, unless it is off.
pub(crate) async fn bind(flag: &str, address: &BindAddress) -> anyhow::Result<Option<TcpListener>> {
    let (port, listener) = match address {
        BindAddress::Off => return Ok(None),
        BindAddress::Host(host, port) => (port, TcpListener::bind((host.as_str(), *port)).await),
        // `::` takes IPv4 connections too, but not every host has IPv6.
        BindAddress::Port(port) => match TcpListener::bind(("::", *port)).await {
            Err(_) => (port, TcpListener::bind(("0.0.0.0", *port)).await),
            bound => (port, bound),
        },
    };
    let listener = listener.with_context(|| {
        format!("cannot listen on port {port}; give {flag} a free address, or 0 to turn it off")
    })?;
    info!(flag, address = %listener.local_addr()?, "listening");
    Ok(Some(listener))
}

impl FromStr for BindAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected :PORT, HOST:PORT, or 0 to turn it off";
        if matches!(text, "0" | "") {
            return Ok(Self::Off);
        }
        let (host, port) = text.rsplit_once(':').ok_or(EXPECTED)?;
        let port = port.parse().map_err(|_| EXPECTED)?;
        Ok(match host.trim_matches(['[', ']']) {
            "" => Self::Port(port),
            host => Self::Host(host.to_owned(), port),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_go_reads_them() {
        assert_eq!("0".parse(), Ok(BindAddress::Off));
        assert_eq!(":8080".parse(), Ok(BindAddress::Port(8080)));
        assert_eq!("localhost:1".parse(), Ok(BindAddress::Host("localhost".into(), 1)));
        assert_eq!("[::1]:2".parse(), Ok(BindAddress::Host("::1".into(), 2)));
        assert!("8080".parse::<BindAddress>().is_err());
        assert!(":http".parse::<BindAddress>().is_err());
    }
}
