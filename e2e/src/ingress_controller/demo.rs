//! An Ingress becomes routes that carry real requests, told step by step.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::json;

use super::gateway::{Gateway, LOCAL, PUBLIC};
use super::gateway_api::{self, Traefik};
use super::objects::{certificate, ingress, route, tls};
use super::{APP, Knative};
use crate::programs::{Program, find};
use crate::step::indent;
use crate::{Bed, Step, kinds};

const HOST: &str = "hello.app.test";
const SHARES: [(&str, u8); 2] = [("blue", 80), ("green", 20)];

/// Runs the demo. With `keep` it then leaves the cluster running, and never returns.
pub async fn run(bed: &Bed, keep: bool) -> Result<()> {
    let step = Step::begin("Start a Kubernetes control plane, a gateway and two Revisions");
    let knative = Knative::start(bed, &["--set=gatewayApi.enabled=true"]).await?;
    gateway_api::add_crds(&knative).await?;
    let gateway = knative.add_gateway_pod("gateway").await?;
    tokio::try_join!(knative.add_revision("blue"), knative.add_revision("green"))?;
    let _operator = knative.operator.start(&[]).await?;
    step.end("the chart is installed, and ingress-controller runs with the chart's token");
    println!("   The gateway is a small proxy that stands in for Istio. All of it is on loopback.");

    serve(&knative, &gateway).await?;
    split(&knative, &gateway).await?;
    secure(&knative, &gateway).await?;
    let traefik = move_to_traefik(&knative).await?;
    if keep {
        hand_over(&knative, &gateway, &traefik)?;
        std::future::pending::<()>().await;
    }
    println!("\nDone. To try it yourself: cargo xtask demo ingress-controller --keep");
    Ok(())
}

async fn serve(knative: &Knative, gateway: &Gateway) -> Result<()> {
    let step = Step::begin("Create an Ingress, as Knative Serving does for a Route");
    let hello = ingress("hello", &route("hello", &[("blue", 100)]));
    indent(&serde_saphyr::to_string(&hello)?);
    knative.serve(&hello).await?;
    step.end("it is Ready");
    knative.show(APP, "get ingresses.networking.internal.knative.dev,virtualservices").await?;
    println!();
    tell("from outside", HOST, &gateway.public(&format!("http://{HOST}/")).await?, "blue")?;
    tell("from inside", "hello.app", &gateway.local("http://hello.app/").await?, "blue")?;
    tell("from outside", "hello.app", &gateway.public("http://hello.app/").await?, "404")
}

async fn split(knative: &Knative, gateway: &Gateway) -> Result<()> {
    let step = Step::begin("Send a fifth of the requests to green, while the gateway lags behind");
    gateway.set_lagging(true);
    knative.apply(&ingress("hello", &route("hello", &SHARES))).await?;
    knative.await_unready("hello", "Unknown", "older routes").await?;
    step.end("it is not Ready, and says why");
    show_status(knative).await?;

    let step = Step::begin("Let the gateway catch up");
    gateway.set_lagging(false);
    knative.await_ready("hello").await?;
    let mut answers = BTreeMap::<_, u32>::new();
    for _ in 0..200 {
        *answers.entry(gateway.public(&format!("http://{HOST}/")).await?).or_default() += 1;
    }
    ensure!(answers.keys().eq(["blue", "green"]), "the answers are {answers:?}");
    step.end(&format!("it is Ready, and 200 requests are answered by {answers:?}"));
    Ok(())
}

async fn secure(knative: &Knative, gateway: &Gateway) -> Result<()> {
    let step = Step::begin("Ask for TLS and a redirect, before the certificate exists");
    let mut spec = route("hello", &[("green", 100)]);
    (spec["tls"], spec["httpOption"]) = (json!([tls("hello", &[HOST])]), "Redirected".into());
    knative.apply(&ingress("hello", &spec)).await?;
    knative.await_unready("hello", "Unknown", "does not exist").await?;
    step.end("it says what is missing, and the old routes go on working");
    show_status(knative).await?;

    let step = Step::begin("Create the certificate");
    let secret = knative.apply(&certificate("app/hello", &[HOST])?).await?;
    knative.await_ready("hello").await?;
    step.end(
        "it is Ready, with a Gateway of its own and a copy of the Secret for the gateway pods",
    );
    knative.show(APP, "get gateways.networking.istio.io").await?;
    knative.show("istio-system", "get secrets").await?;
    println!();
    tell("over HTTP", HOST, &gateway.public(&format!("http://{HOST}/")).await?, "301")?;
    tell(
        "over HTTPS",
        HOST,
        &gateway.secure(PUBLIC[1], &secret, &format!("https://{HOST}/")).await?,
        "green",
    )
}

async fn move_to_traefik(knative: &Knative) -> Result<Traefik> {
    let step = Step::begin("Start a real Traefik, with two Gateways of the Gateway API");
    let traefik = knative.add_traefik(knative.add_gateways().await?, 1, &[]).await?;
    step.end("config-gateway names them");

    let step = Step::begin("Serve a second Ingress on Istio, and then change its class");
    let (host, mut spec) = ("shop.app.test", route("shop", &[("blue", 100)]));
    let secret = knative.apply(&certificate("app/shop", &[host])?).await?;
    (spec["tls"], spec["httpOption"]) = (json!([tls("shop", &[host])]), "Redirected".into());
    knative.serve(&ingress("shop", &spec)).await?;
    knative.apply(&gateway_api::ingress("shop", &spec)).await?;
    knative.await_absence(kinds::VIRTUAL_SERVICE, "app/shop-ingress").await?;
    step.end("Istio's routes have gone, but only after Traefik had the new ones");
    knative.show(APP, "get httproutes,referencegrants").await?;
    println!();
    tell("over HTTP", host, &traefik.public(&format!("http://{host}/")).await?, "301")?;
    tell("over HTTPS", host, &traefik.secure(&secret, &format!("https://{host}/")).await?, "blue")?;
    Ok(traefik)
}

fn tell(how: &str, host: &str, outcome: &str, expected: &str) -> Result<()> {
    println!("   GET {host} {how}: {outcome}");
    ensure!(outcome == expected, "expected {expected}");
    Ok(())
}

async fn show_status(knative: &Knative) -> Result<()> {
    println!("\n   $ ingress-controller status");
    indent(&knative.operator.run(&["status"]).await?.success()?);
    Ok(())
}

fn hand_over(knative: &Knative, gateway: &Gateway, traefik: &Traefik) -> Result<()> {
    let (kubectl, config) = (find(Program::Kubectl)?, knative.kubeconfig().display());
    println!(
        "
The cluster stays up. In another terminal:

   export KUBECONFIG='{config}'
   curl --noproxy '*' --insecure --connect-to ::{secure} https://{HOST}/
   curl --noproxy '*' --header 'Host: hello.app' http://{local}/
   curl --noproxy '*' --insecure --connect-to ::{traefik} https://shop.app.test/
   '{kubectl}' -n app edit ingresses.networking.internal.knative.dev hello
   '{operator}' status

Ctrl-C stops and removes everything.",
        secure = gateway.address(PUBLIC[1]),
        local = gateway.address(LOCAL[0]),
        traefik = traefik.address(traefik.ports.secure),
        kubectl = kubectl.display(),
        operator = knative.operator.program.display(),
    );
    Ok(())
}
