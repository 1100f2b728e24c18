//! The `render` command.

use std::path::PathBuf;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::ingress_controller::OPERATOR;
use mc_e2e::programs::Program;
use mc_e2e::{Bed, Launcher, Output, kinds, run};
use serde_json::{Value, json};

use super::fixtures::*;

const WEB: &str = "\
apiVersion: networking.internal.knative.dev/v1alpha1
kind: Ingress
metadata:
  name: web
  namespace: app
  creationTimestamp: null
  annotations:
    networking.knative.dev/ingress.class: istio.ingress.networking.knative.dev
spec:
  rules:
    - hosts: [web.test]
      http:
        paths:
          - splits:
              - serviceName: blue
                serviceNamespace: app
                servicePort: 80
";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        it_prints_what_the_operator_makes_of_what_kubectl_prints,
        every_way_to_write_an_ingress_gives_the_same,
        a_mistake_is_named_with_file_line_and_field,
    ]
}

/// Renders a file `in.yaml`, with no cluster in reach.
async fn render(bed: &Bed, contents: impl AsRef<[u8]>, args: &[&str]) -> Result<Output> {
    let input = std::fs::File::open(bed.write("in.yaml", contents)?)?;
    let mut command =
        bed.command(&PathBuf::from(std::env::var(Launcher::BINARIES)?).join(OPERATOR));
    run(command
        .current_dir(bed.dir())
        .args(["render", "--cluster-domain=cluster.local"])
        .args(args)
        .stdin(input))
    .await
}

async fn it_prints_what_the_operator_makes_of_what_kubectl_prints(bed: &Bed) -> Result<()> {
    let serving = Serving::start(bed).await?;
    serving.configure("config-istio", json!({"export-to": "shop"})).await?;
    let secret = serving.apply(&certificate("app/wild", &["*.app.test"])?).await?;
    serving.apply(&certificate("app/own", &["c.app.test"])?).await?;
    for (name, secret) in [("a", "wild"), ("b", "wild"), ("c", "own")] {
        serving.serve(&with_tls(name, secret, "Redirected")).await?;
    }
    let mut kubectl = serving.tool(Program::Kubectl)?;
    kubectl.args([
        "get",
        "-A",
        "-o",
        "yaml",
        "ingresses.networking.internal.knative.dev,secrets,services,configmaps",
    ]);
    let rendered = render(bed, run(&mut kubectl).await?.success()?, &["in.yaml"]).await?;
    assert_eq!(rendered.stderr, "");
    assert!(!rendered.stdout.contains(&secret["data"]["tls.key"].as_str().unwrap()[60..100]));

    let brief = |object: &Value| {
        let fields = ["namespace", "name", "labels", "annotations", "ownerReferences"];
        json!([object["spec"], fields.map(|field| &object["metadata"][field])]).to_string()
    };
    let mut rendered = Vec::from_iter(
        serde_saphyr::from_multiple::<Value>(&rendered.success()?)?.iter().map(brief),
    );
    let live = everything(&serving).await?;
    let mut live = Vec::from_iter(
        live.values().filter(|object| object["kind"] != kinds::INGRESS.1).map(brief),
    );
    rendered.sort();
    live.sort();
    assert_eq!(rendered, live);
    Ok(())
}

async fn every_way_to_write_an_ingress_gives_the_same(bed: &Bed) -> Result<()> {
    let expected = render(bed, WEB, &["in.yaml"]).await?.success()?;
    assert!(
        expected.contains("name: web-ingress") && expected.contains("blue.app.svc.cluster.local"),
        "{expected}"
    );
    let object: Value = serde_saphyr::from_str(WEB)?;
    let other = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "app"}});
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [other, object]});
    let windows = format!("\u{feff}{}", WEB.replace('\n', "\r\n"));
    for form in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        format!("# Routes\n---\n---\n{other}\n---\n{WEB}...\n").into_bytes(),
        serde_saphyr::to_string(&list)?.into_bytes(),
        format!("\u{feff}{list:#}").replace("  ", "\t").into_bytes(),
        format!("{other:#}\n{object:#}\n").into_bytes(),
        json!([object]).to_string().into_bytes(),
    ] {
        assert_eq!(
            render(bed, &form, &[]).await?.success()?,
            expected,
            "{}",
            String::from_utf8_lossy(&form)
        );
    }
    let stray =
        "kind: ConfigMap\nmetadata: {name: config-istio, namespace: default}\ndata: {export-to: a}";
    let skipped = render(bed, format!("{WEB}---\n{stray}"), &[]).await?;
    assert!(
        skipped.stdout == expected
            && skipped.stderr.contains("skipped, since it is not knative-serving"),
        "{skipped:?}"
    );
    let as_json: Value =
        serde_json::from_str(&render(bed, WEB, &["-", "-o", "json"]).await?.success()?)?;
    assert_eq!(as_json["items"], json!(serde_saphyr::from_multiple::<Value>(&expected)?));
    Ok(())
}

async fn a_mistake_is_named_with_file_line_and_field(bed: &Bed) -> Result<()> {
    let split = "Ingress web: spec.rules[0].http.paths[0].splits[0]";
    let as_list = |yaml: &str| {
        anyhow::Ok(format!(
            "{:#}",
            json!({"kind": "List", "items": [serde_saphyr::from_str::<Value>(yaml)?]})
        ))
    };
    let config = "kind: ConfigMap\nmetadata: {name: config-istio}\ndata:\n  gateway.a: b\n";
    let secret = "kind: Secret\nmetadata: {name: key}\ndata:\n  tls.key: hunter2!\n";
    for (input, expected) in [
        (
            WEB.replace(": 80", ": 80000"),
            format!("in.yaml:17: {split}.servicePort: must be from 1 to 65535"),
        ),
        (
            WEB.replace("servicePort", "port"),
            format!("in.yaml:17: {split}.port: there is no such field"),
        ),
        (
            WEB.replace(": blue", ": [blue]").replace('\n', "\r\n"),
            format!("in.yaml:15: {split}.serviceName: invalid type"),
        ),
        (
            WEB.replace("                servicePort: 80\n", ""),
            format!("in.yaml:15: {split}: missing field `servicePort`"),
        ),
        (as_list(&WEB.replace(": 80", ": 0"))?, format!("in.yaml:27: {split}.servicePort")),
        (WEB.replace("[web.test]", "[web.test"), "in.yaml:1".to_owned()),
        (
            WEB.replace("class: istio", "class: kourier"),
            "in.yaml:8: Ingress web: metadata.annotations.".to_owned(),
        ),
        (
            format!("{WEB}---\n{config}"),
            "in.yaml:22: ConfigMap config-istio: data.gateway.a: service must be".to_owned(),
        ),
        (
            format!("{secret}---\n{WEB}"),
            "in.yaml:4: Secret key: data.tls.key: is malformed".to_owned(),
        ),
        ("\n\nplain words\n".to_owned(), "in.yaml:3: expected a Kubernetes object".to_owned()),
        (String::new(), "the input has no Ingress".to_owned()),
    ] {
        let refused = render(bed, &input, &["in.yaml"]).await?;
        assert!(
            refused.code == Some(1) && refused.stderr.contains(&expected),
            "expected {expected}: {refused:?}"
        );
        assert!(refused.stdout.is_empty() && !refused.stderr.contains("hunter2"), "{refused:?}");
    }

    let mixed =
        render(bed, format!("{}---\n{WEB}", WEB.replace("name: web", "name: Bad")), &[]).await?;
    assert!(
        mixed.code == Some(1) && mixed.stderr.contains("<stdin>:4: Ingress Bad: metadata.name"),
        "{mixed:?}"
    );
    assert!(mixed.stdout.contains("name: web-ingress"), "{mixed:?}");
    let kindless = render(bed, format!("metadata: {{name: a}}\n---\n{WEB}"), &[]).await?;
    assert!(kindless.code == Some(1) && kindless.stdout == mixed.stdout, "{kindless:?}");
    assert!(render(bed, "", &["lost.yaml"]).await?.stderr.contains("cannot read lost.yaml"));
    Ok(())
}
