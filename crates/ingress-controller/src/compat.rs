//! Compatibility with net-istio: its settings that have no effect here, and the servers that old
//! releases of Knative added to the configured Gateways.

use clap::Args;
use mc_runtime::compat::warn_of_ignored;
use serde_json::{Value, json};

/// net-istio's variables that mean nothing here, each with the value that its manifest gives.
const IGNORED_VARIABLES: [(&str, &str); 6] = [
    ("K_THREADS_PER_CONTROLLER", ""),
    ("KUBE_API_QPS", ""),
    ("KUBE_API_BURST", ""),
    ("ENABLE_SECRET_INFORMER_FILTERING_BY_CERT_UID", "false"),
    ("CONFIG_LOGGING_NAME", "config-logging"),
    ("CONFIG_OBSERVABILITY_NAME", "config-observability"),
];

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub(crate) struct IgnoredFlags {
    #[arg(long, hide = true)]
    kube_api_qps: Option<String>,
    #[arg(long, hide = true)]
    kube_api_burst: Option<String>,
    #[arg(long, hide = true)]
    disable_controllers: Option<String>,
}

impl IgnoredFlags {
    pub(crate) fn warn_of_ignored_settings(&self) {
        let flags = [
            ("--kube-api-qps", &self.kube_api_qps),
            ("--kube-api-burst", &self.kube_api_burst),
            ("--disable-controllers", &self.disable_controllers),
        ];
        let flags = flags.into_iter().filter(|(_, value)| value.is_some()).map(|(flag, _)| flag);
        let is_changed =
            |(name, stock): &(&str, &str)| std::env::var(name).is_ok_and(|set| set != *stock);
        let variables = IGNORED_VARIABLES.into_iter().filter(is_changed).map(|(name, _)| name);
        flags.chain(variables).for_each(warn_of_ignored);
    }
}

/// Whether a Gateway's port has the name that an old Knative gave it for the Ingress of `prefix`.
pub(crate) fn is_old_server(port_name: &str, prefix: &str) -> bool {
    port_name
        .split_once(':')
        .is_some_and(|(head, number)| head == prefix && number.parse::<u32>().is_ok())
}

/// `servers` without the old ones of `prefix`. Istio refuses a Gateway with no servers, so a
/// placeholder is added if none remain.
pub(crate) fn without_old_servers(prefix: &str, servers: &Value) -> Vec<Value> {
    let mut servers = servers.as_array().cloned().unwrap_or_default();
    servers.retain(|server| {
        !is_old_server(server["port"]["name"].as_str().unwrap_or_default(), prefix)
    });
    if servers.is_empty() {
        let port = json!({"name": "place-holder", "number": 9999, "protocol": "HTTP"});
        servers.push(json!({"hosts": ["place-holder.place-holder"], "port": port}));
    }
    servers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_ingresses_own_servers_go_and_one_server_always_stays() {
        let left = |names: &[&str]| {
            let servers = names.iter().map(|name| json!({"port": {"name": name}})).collect();
            Value::from_iter(
                without_old_servers("app/web", &servers)
                    .iter()
                    .map(|server| server["port"]["name"].clone()),
            )
        };
        assert_eq!(
            left(&["http", "app/web:0", "app/web2:0", "app/web:x"]),
            json!(["http", "app/web2:0", "app/web:x"])
        );
        assert_eq!(left(&["app/web:0", "app/web:11"]), json!(["place-holder"]));
    }
}
