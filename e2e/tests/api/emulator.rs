//! The emulator, as the real SDK sees it.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use aws_sdk_servicediscovery::config::retry::RetryConfig;
use aws_sdk_servicediscovery::config::{BehaviorVersion, Credentials, Region};
use aws_sdk_servicediscovery::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_servicediscovery::types::{
    NamespaceFilter, NamespaceFilterName, OperationStatus, ServiceFilter, ServiceFilterName,
};
use aws_sdk_servicediscovery::{Client, Config};
use libtest_mimic::Trial;
use mc_e2e::emulator::{Attributes, Effect, Emulator, Fault, Settings};
use mc_e2e::{Bed, free_port};
use serde_json::{Value, json};

pub(crate) fn all() -> Vec<Trial> {
    crate::tests![&[] =>
        operations_stay_pending_and_refuse_a_second,
        a_repeated_request_is_not_carried_out_twice,
        registering_is_an_upsert_that_does_not_move_the_revision,
        discovery_lags_filters_shuffles_and_is_limited,
        lists_filter_after_paging,
        a_shared_namespace_is_listed_by_owner_and_needs_its_arn,
        the_control_plane_is_throttled_by_default,
        sizes_quotas_and_duplicates_are_refused,
        faults_strike_matching_calls_and_all_calls_are_counted,
    ]
}

const HOUR: Duration = Duration::from_secs(3600);

/// An emulator without delays that has the service `demo/web`, a client, and that service's id.
async fn start() -> Result<(Emulator, Client, String)> {
    let instant = Settings {
        operation_time: Duration::ZERO,
        discovery_lag: Duration::ZERO,
        ..Settings::default()
    };
    let emulator = Emulator::start(([127, 0, 0, 1], free_port()?).into(), instant).await?;
    let config = Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new("us-east-1"))
        .credentials_provider(Credentials::new("id", "secret", None, None, "test"))
        .retry_config(RetryConfig::disabled())
        .endpoint_url(emulator.url());
    emulator.register("demo/web", "seed", &Attributes::new())?;
    let id = emulator.service("demo/web").context("no service")?["Id"].as_str().map(str::to_owned);
    Ok((emulator, Client::from_conf(config.build()), id.context("no id")?))
}

/// Registers through the SDK, and returns the operation's id or the error's code.
async fn register(
    client: &Client,
    service: &str,
    id: &str,
    attributes: &[(&str, &str)],
) -> Result<String, String> {
    let attributes: HashMap<_, _> =
        attributes.iter().map(|&(k, v)| (k.to_owned(), v.to_owned())).collect();
    let request = client.register_instance().service_id(service).instance_id(id);
    let reply = request.set_attributes(Some(attributes)).send().await;
    reply.map(|reply| reply.operation_id.unwrap_or_default()).map_err(|error| code(&error))
}

fn code<E: ProvideErrorMetadata>(error: &SdkError<E>) -> String {
    error.code().unwrap_or_default().to_owned()
}

/// A bare SDK client would send this to `data-127.0.0.1`; the operator's tests cover that path.
fn discover(emulator: &Emulator, operation: &str, mut input: Value) -> Result<Value> {
    input["NamespaceName"] = "demo".into();
    input["ServiceName"] = "web".into();
    emulator.call(operation, &input)
}

async fn operations_stay_pending_and_refuse_a_second(_: &Bed) -> Result<()> {
    let (emulator, client, service) = start().await?;
    let status = async |id: &str| -> Result<_> {
        client
            .get_operation()
            .operation_id(id)
            .send()
            .await?
            .operation
            .and_then(|op| op.status)
            .context("none")
    };
    let done = register(&client, &service, "a", &[]).await.map_err(anyhow::Error::msg)?;
    assert_eq!(status(&done).await?, OperationStatus::Success);

    emulator.configure(|settings| settings.operation_time = HOUR);
    let slow = register(&client, &service, "b", &[]).await.map_err(anyhow::Error::msg)?;
    assert_eq!(
        [status(&slow).await?, status(&slow).await?],
        [OperationStatus::Submitted, OperationStatus::Pending]
    );
    assert!(!emulator.instances("demo/web").contains_key("b"));
    let second = client.deregister_instance().service_id(&service).instance_id("b").send().await;
    let second = aws_sdk_servicediscovery::Error::from(second.err().context("it was accepted")?);
    let aws_sdk_servicediscovery::Error::DuplicateRequest(duplicate) = second else {
        anyhow::bail!(second)
    };
    assert_eq!(duplicate.duplicate_operation_id, Some(slow));
    Ok(())
}

async fn a_repeated_request_is_not_carried_out_twice(_: &Bed) -> Result<()> {
    let (emulator, client, service) = start().await?;
    let request = || {
        let request = client.register_instance().service_id(&service).instance_id("a");
        request.attributes("KEY", "value").creator_request_id("once").send()
    };
    let first = request().await?.operation_id;
    emulator.deregister("demo/web", "a")?;
    assert_eq!(request().await?.operation_id, first);
    assert!(!emulator.instances("demo/web").contains_key("a"));

    emulator.deregister("demo/web", "seed")?;
    let described = emulator.service("demo/web").context("no service")?;
    client.delete_service().id(&service).send().await?;
    emulator.configure(|settings| settings.operation_time = HOUR);
    let namespace = described["NamespaceId"].as_str().context("no namespace")?;
    client.delete_namespace().id(namespace).send().await?;
    let second = client.delete_namespace().id(namespace).send().await;
    assert_eq!(code(&second.err().context("it was accepted")?), "DuplicateRequest");
    Ok(())
}

async fn registering_is_an_upsert_that_does_not_move_the_revision(_: &Bed) -> Result<()> {
    let (emulator, client, service) = start().await?;
    let revision = || {
        Ok::<_, anyhow::Error>(
            discover(&emulator, "DiscoverInstancesRevision", json!({}))?["InstancesRevision"]
                .take(),
        )
    };
    assert!(register(&client, &service, "a", &[("OLD", "1")]).await.is_ok());
    assert!(register(&client, &service, "a", &[("NEW", "")]).await.is_ok());
    assert_eq!(emulator.instances("demo/web")["a"], [("NEW".to_owned(), String::new())].into());
    assert_eq!(revision()?, 2);

    emulator.configure(|settings| settings.rewrite_moves_revision = true);
    assert!(register(&client, &service, "a", &[]).await.is_ok());
    client.deregister_instance().service_id(&service).instance_id("a").send().await?;
    assert_eq!(revision()?, 4);
    Ok(())
}

async fn discovery_lags_filters_shuffles_and_is_limited(_: &Bed) -> Result<()> {
    let (emulator, client, service) = start().await?;
    for number in 0..150 {
        emulator.register(
            "demo/web",
            &number.to_string(),
            &[("TEAM".into(), "red".into())].into(),
        )?;
    }
    let found = |input| {
        Ok::<_, anyhow::Error>(discover(&emulator, "DiscoverInstances", input)?["Instances"].take())
    };
    let count = |input| Ok::<_, anyhow::Error>(found(input)?.as_array().map(Vec::len));
    assert_eq!(count(json!({}))?, Some(100));
    assert_ne!(found(json!({}))?, found(json!({}))?);
    assert_eq!(count(json!({"MaxResults": 1000, "QueryParameters": {"TEAM": "red"}}))?, Some(150));
    assert!(count(json!({"MaxResults": 1001})).is_err());

    emulator.configure(|settings| settings.discovery_lag = HOUR);
    assert!(register(&client, &service, "late", &[]).await.is_ok());
    assert_eq!(
        (emulator.instances("demo/web").len(), count(json!({"MaxResults": 1000}))?),
        (152, Some(151))
    );

    emulator.configure(|settings| settings.discovery_rate = 1);
    let refusal = (0..100).find_map(|_| count(json!({})).err()).context("no call was refused")?;
    assert!(refusal.to_string().contains("RequestLimitExceeded"));
    Ok(())
}

async fn lists_filter_after_paging(_: &Bed) -> Result<()> {
    let (emulator, client, _) = start().await?;
    for number in 0..100 {
        emulator.register(&format!("demo/s{number}"), "a", &Attributes::new())?;
    }
    emulator.register("other/last", "a", &Attributes::new())?;
    let other = client
        .list_namespaces()
        .send()
        .await?
        .namespaces()
        .get(1)
        .and_then(|found| found.id.clone());
    let filter = ServiceFilter::builder()
        .name(ServiceFilterName::NamespaceId)
        .values(other.context("no id")?);
    let pages = client
        .list_services()
        .filters(filter.build()?)
        .into_paginator()
        .send()
        .try_collect()
        .await?;
    assert_eq!(Vec::from_iter(pages.iter().map(|page| page.services().len())), [0, 1]);
    Ok(())
}

async fn a_shared_namespace_is_listed_by_owner_and_needs_its_arn(_: &Bed) -> Result<()> {
    let (emulator, client, _) = start().await?;
    emulator.share_namespace("theirs");
    // A shared namespace takes neither its name nor a place in the quota from this account.
    emulator.configure(|settings| settings.namespace_quota = 2);
    client.create_http_namespace().name("theirs").send().await?;
    let list = async |owner: &str| {
        let filter = NamespaceFilter::builder().name(NamespaceFilterName::ResourceOwner);
        let request = client.list_namespaces().filters(filter.values(owner).build()?);
        anyhow::Ok(request.send().await?.namespaces.unwrap_or_default())
    };
    let own = list("SELF").await?;
    assert_eq!(
        Vec::from_iter(own.iter().flat_map(|one| one.resource_owner())),
        ["111122223333"; 2]
    );
    assert!(list("444455556666").await.is_err());
    let [shared] = &list("OTHER_ACCOUNTS").await?[..] else { anyhow::bail!("not one is shared") };
    assert_eq!(shared.resource_owner(), Some("444455556666"));

    let create = |namespace| client.create_service().name("api").set_namespace_id(namespace).send();
    let by_id = create(shared.id.clone()).await.err().context("its id was accepted")?;
    assert_eq!(code(&by_id), "NamespaceNotFound");
    let service = create(shared.arn.clone()).await?.service.context("no service")?;
    assert_eq!(
        (service.resource_owner(), service.created_by_account()),
        (Some("444455556666"), Some("111122223333"))
    );
    let filter = ServiceFilter::builder().name(ServiceFilterName::ResourceOwner);
    let listed = client.list_services().filters(filter.values("OTHER_ACCOUNTS").build()?);
    assert_eq!(listed.send().await?.services().len(), 1);

    let mut input = json!({"NamespaceName": "theirs", "ServiceName": "api"});
    assert!(emulator.call("DiscoverInstances", &input).is_err());
    input["OwnerAccount"] = "444455556666".into();
    emulator.call("DiscoverInstances", &input)?;
    let deleted = client.delete_namespace().set_id(shared.arn.clone()).send().await;
    assert_eq!(code(&deleted.err().context("it was deleted")?), "AccessDeniedException");
    Ok(())
}

async fn the_control_plane_is_throttled_by_default(_: &Bed) -> Result<()> {
    let (_emulator, client, service) = start().await?;
    let replies = futures::future::join_all((0..200).map(|_| client.list_services().send())).await;
    let refusals =
        Vec::from_iter(replies.iter().filter_map(|reply| reply.as_ref().err()).map(code));
    assert!((1..=180).contains(&refusals.len()), "{} were refused", refusals.len());
    assert!(refusals.iter().all(|code| code == "ThrottlingException"), "{refusals:?}");
    // Each operation has a rate of its own.
    assert!(register(&client, &service, "a", &[]).await.is_ok());
    Ok(())
}

async fn sizes_quotas_and_duplicates_are_refused(_: &Bed) -> Result<()> {
    let (emulator, client, service) = start().await?;
    let keys: Vec<_> = (0..31).map(|number| format!("K{number}")).collect();
    let (long, longest) = ("x".repeat(1025), "x".repeat(1024));
    let many =
        |count: usize, value| Vec::from_iter(keys[..count].iter().map(|key| (key.as_str(), value)));
    for (id, attributes) in [
        (&long[..65], vec![]),
        ("a b", vec![]),
        ("a", vec![("AWS_INSTANCE_IPV4", "10.0.0")]),
        ("a", vec![("K", " leading")]),
        ("a", vec![("K", "é")]),
        ("a", vec![("K", long.as_str())]),
        ("a", vec![(&long[..256], "")]),
        ("a", many(31, "")),
        ("a", many(5, longest.as_str())),
    ] {
        assert_eq!(
            register(&client, &service, id, &attributes).await,
            Err("InvalidInput".into()),
            "{id}"
        );
    }
    assert!(register(&client, &service, &long[..64], &many(30, "")).await.is_ok());
    assert_eq!(register(&client, "srv-none", "a", &[]).await, Err("ServiceNotFound".into()));

    emulator
        .configure(|settings| (settings.instances_per_service, settings.namespace_quota) = (2, 1));
    assert_eq!(
        register(&client, &service, "third", &[]).await,
        Err("ResourceLimitExceeded".into())
    );
    assert!(register(&client, &service, "seed", &[]).await.is_ok());
    let create =
        async |name| client.create_http_namespace().name(name).send().await.err().map(|e| code(&e));
    assert_eq!(create("demo").await.as_deref(), Some("NamespaceAlreadyExists"));
    assert_eq!(create("second").await.as_deref(), Some("ResourceLimitExceeded"));
    let in_use = client.delete_service().id(&service).send().await.err().map(|error| code(&error));
    assert_eq!(in_use.as_deref(), Some("ResourceInUse"));
    Ok(())
}

async fn faults_strike_matching_calls_and_all_calls_are_counted(_: &Bed) -> Result<()> {
    let (emulator, client, service) = start().await?;
    emulator.set_faults([
        Fault::all(Effect::Deny).for_service("other"),
        Fault::on("RegisterInstance", Effect::Throttle).times(1),
        Fault::on("RegisterInstance", Effect::LoseReply).times(1),
    ]);
    assert_eq!(register(&client, &service, "a", &[]).await, Err("ThrottlingException".into()));
    assert_eq!(register(&client, &service, "b", &[]).await, Err("InternalFailure".into()));
    assert!(register(&client, &service, "c", &[]).await.is_ok());
    assert_eq!(Vec::from_iter(emulator.instances("demo/web").into_keys()), ["b", "c", "seed"]);
    assert_eq!((emulator.calls("RegisterInstance"), emulator.writes()), (3, 3));
    Ok(())
}
