//! The SDK client, and the flags that say whose Cloud Map it reaches.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use aws_config::Region;
use aws_config::default_provider::region::DefaultRegionChain;
use aws_config::sts::AssumeRoleProvider;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_servicediscovery::Client;
use aws_sdk_servicediscovery::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_servicediscovery::config::{Builder, ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_servicediscovery::error::BoxError;
use aws_smithy_runtime_api::client::endpoint::EndpointPrefix;
use aws_types::endpoint_config::EndpointUrl;
use clap::Args;
use tracing::info;

use super::rates::Rate;

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Reaching Cloud Map")]
pub(crate) struct Access {
    /// Region of the Cloud Map that all clusters share [default: the AWS SDK's own]
    #[arg(long, global = true, value_name = "REGION", value_parser = region)]
    registry_region: Option<Region>,

    /// IAM role to assume for Cloud Map, such as one in the account that has it
    #[arg(long, global = true, value_name = "ARN", value_parser = role_arn)]
    role_arn: Option<String>,

    /// External id that the role's trust policy asks for
    #[arg(long, global = true, value_name = "ID", requires = "role_arn")]
    role_external_id: Option<String>,

    /// Use only the namespaces that this AWS account owns and shares [default: only our own account's]
    #[arg(long, global = true, value_name = "ACCOUNT", value_parser = account)]
    pub(super) namespace_owner: Option<String>,

    /// URL for discovery calls, such as their own VPC endpoint's [default: data- before the host of the other calls]
    #[arg(long, global = true, value_name = "URL")]
    discovery_endpoint_url: Option<http::Uri>,

    /// Calls a second, and burst, of one Cloud Map call: RegisterInstance=100/200
    #[arg(long, global = true, value_name = "CALL=RATE[/BURST]", value_delimiter = ',')]
    pub(super) rate_limit: Vec<Rate>,
}

impl Access {
    /// The clients for the control plane and for discovery.
    pub(super) async fn clients(&self) -> anyhow::Result<[Client; 2]> {
        // Credentials come from STS in the cluster's own Region, if that is known.
        let region = DefaultRegionChain::builder().build().region().await;
        let region = region.filter(|region| !region.as_ref().is_empty());
        let region = region.or(self.registry_region.clone()).context(
            "no AWS Region: set AWS_REGION (the chart's aws.region), or `region` in the AWS config file",
        )?;
        let registry = self.registry_region.clone().unwrap_or(region.clone());
        info!(region = %registry, role = self.role_arn, "using Cloud Map");

        // By default the SDK waits minutes for a reply.
        let timeouts = TimeoutConfig::builder()
            .operation_attempt_timeout(Duration::from_secs(5))
            .operation_timeout(Duration::from_secs(12))
            .build();
        let sdk_config =
            aws_config::from_env().region(region).timeout_config(timeouts).load().await;
        let mut config = Builder::from(&sdk_config)
            .region(registry)
            .interceptor(NoPrefix { is_exact: self.discovery_endpoint_url.is_some() });
        if let Some(arn) = &self.role_arn {
            let mut role = AssumeRoleProvider::builder(arn).session_name(env!("CARGO_PKG_NAME"));
            if let Some(id) = &self.role_external_id {
                role = role.external_id(id);
            }
            config = config.credentials_provider(role.configure(&sdk_config).build().await);
        }
        let client = Client::from_conf(config.clone().build());
        let elsewhere =
            |url: &http::Uri| Client::from_conf(config.endpoint_url(url.to_string()).build());
        let discovery =
            self.discovery_endpoint_url.as_ref().map_or_else(|| client.clone(), elsewhere);
        Ok([client, discovery])
    }
}

fn region(text: &str) -> Result<Region, &'static str> {
    let plausible = mc_core::names::is_dns_label(text);
    plausible.then(|| Region::new(text.to_owned())).ok_or("expected a Region such as eu-west-1")
}

fn account(text: &str) -> Result<String, &'static str> {
    let plausible = text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_digit());
    plausible.then(|| text.to_owned()).ok_or("expected the 12 digits of an AWS account id")
}

fn role_arn(text: &str) -> Result<String, &'static str> {
    let plausible = text.starts_with("arn:") && text.contains(":role/");
    plausible.then(|| text.to_owned()).ok_or("expected arn:aws:iam::ACCOUNT:role/NAME")
}

/// The SDK sends discovery calls to `data-` plus the endpoint's host, even where that makes
/// a name that cannot exist, such as `data-127.0.0.1`.
#[derive(Debug)]
struct NoPrefix {
    /// Whether the user has named the host for discovery.
    is_exact: bool,
}

impl Intercept for NoPrefix {
    fn name(&self) -> &'static str {
        "NoPrefix"
    }

    fn modify_before_retry_loop(
        &self,
        _: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        config: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        if self.is_exact || config.load::<EndpointUrl>().is_some_and(|url| !takes_prefix(&url.0)) {
            config.interceptor_state().unset::<EndpointPrefix>();
        }
        Ok(())
    }
}

fn takes_prefix(url: &str) -> bool {
    let url = url.parse::<http::Uri>().unwrap_or_default();
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    !host.eq_ignore_ascii_case("localhost") && host.parse::<IpAddr>().is_err()
}

#[cfg(test)]
mod tests {
    use super::takes_prefix;

    #[test]
    fn only_real_host_names_take_the_prefix() {
        for url in ["http://127.0.0.1:4566", "http://[::1]:4566/", "http://LocalHost"] {
            assert!(!takes_prefix(url), "{url}");
        }
        assert!(takes_prefix("https://servicediscovery.eu-west-1.amazonaws.com"));
    }
}
