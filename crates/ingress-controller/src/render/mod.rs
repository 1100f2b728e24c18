//! The `render` command: `translate`, with files in place of a cluster.

mod gateway_api;
mod input;
mod outline;
mod world;

use std::collections::HashSet;
use std::io::{Write, stderr};
use std::path::PathBuf;

use anyhow::ensure;
use clap::{Args, ValueEnum};
use mc_runtime::output;
use serde_json::{Value, json};

use self::input::Object;
use self::world::World;
use crate::api::{
    CLASS_ANNOTATION, Class, Classes, Ingress, Invalid, KNATIVE_GROUP, Spec, accessor_of, limits,
};
use crate::children::Child;
use crate::config::ClusterSettings;
use crate::translate::Translation;

#[derive(Args)]
pub(crate) struct Render {
    /// YAML or JSON with Ingresses, and any Secrets, Services, Gateways and ConfigMaps that they
    /// need; - is standard input
    #[arg(value_name = "FILE", default_value = "-")]
    files: Vec<PathBuf>,

    /// How to print the objects
    #[arg(long, short, default_value = "yaml")]
    output: Format,
}

#[derive(ValueEnum, Clone, Copy)]
enum Format {
    /// One document each
    Yaml,
    /// One List
    Json,
}

impl Render {
    /// A bad Ingress fails alone. A file that cannot be read, or a bad ConfigMap, fails all,
    /// since it may change what any of them becomes.
    pub(crate) fn run(&self, settings: ClusterSettings, classes: &Classes) -> anyhow::Result<()> {
        let mut objects = Vec::new();
        for file in &self.files {
            objects.extend(input::read(file)?);
        }
        let kindless = Vec::from_iter(objects.iter().filter(|object| object.kind().is_empty()));
        for object in &kindless {
            let mistake =
                format!("{}: expected a Kubernetes object, with a kind", object.place(""));
            ensure!(!object.name().starts_with("config-"), mistake);
            tell(&mistake);
        }
        let mut world = World::of(&objects, settings)?;
        let (mut children, mut found, mut failed) = (Vec::<Child>::new(), 0, 0);
        let mut made = HashSet::new();
        for object in objects.iter().filter(|object| is_to_render(object, classes)) {
            found += 1;
            match children_of(object, &mut world) {
                Ok(more) => {
                    // Ingresses share a wildcard certificate's Gateway and copy, so print those
                    // once.
                    let is_new = |child: &Child| made.insert((child.kind, child.key.clone()));
                    children.extend(more.into_iter().filter(is_new));
                }
                Err(mistake) => {
                    tell(&object.explain(&mistake));
                    failed += 1;
                }
            }
        }
        ensure!(
            found > 0,
            "the input has no Ingress or ClusterIngress of {KNATIVE_GROUP} with the class {}",
            named(classes)
        );
        self.print(&Vec::from_iter(
            children.iter().map(Child::manifest).chain(world.gateways.changed()),
        ))?;
        ensure!(failed == 0, "{failed} of {found} Ingresses could not be rendered");
        ensure!(kindless.is_empty(), "what has no kind was skipped");
        Ok(())
    }

    fn print(&self, manifests: &[Value]) -> anyhow::Result<()> {
        match self.output {
            Format::Json => output::print(&format!(
                "{:#}\n",
                json!({"apiVersion": "v1", "kind": "List", "items": manifests})
            )),
            Format::Yaml => {
                for manifest in manifests {
                    output::print(&format!("---\n{}", serde_saphyr::to_string(manifest)?));
                }
            }
        }
        Ok(())
    }
}

fn named(classes: &Classes) -> String {
    Vec::from_iter(classes.iter().map(Class::annotation)).join(" or ")
}

fn is_to_render(object: &Object, classes: &Classes) -> bool {
    let skip = |field: &str, why: &str| {
        tell(&object.explain(&Invalid::new(field, format!("skipped, since it is not {why}"))));
        false
    };
    if !matches!(object.kind(), "Ingress" | "ClusterIngress") {
        return false;
    }
    if object.group() != KNATIVE_GROUP {
        return skip("apiVersion", &format!("of {KNATIVE_GROUP}"));
    }
    // An Ingress with bad metadata is kept, so that its error is reported later.
    object.meta().map_or(true, |meta| {
        accessor_of(&meta.key()).class(&meta.annotations).is_some_and(|class| classes.has(class))
            || skip(&format!("metadata.annotations.{CLASS_ANNOTATION}"), &named(classes))
    })
}

fn children_of(object: &Object, world: &mut World) -> Result<Vec<Child>, Invalid> {
    let meta = object.meta()?;
    limits::check_object(object.size_of("spec"), [&meta.labels, &meta.annotations])?;
    let spec = object.strictly::<Spec>("spec")?;
    let ingress = Ingress {
        key: meta.key(),
        uid: meta.uid,
        labels: meta.labels,
        annotations: meta.annotations,
        spec,
    };
    let (ingress, config) = (ingress.completed()?, world.config.clone());
    if let (Some(Class::GatewayApi), Some(config)) =
        (ingress.accessor().class(&ingress.annotations), &config.gateway_api)
    {
        return gateway_api::children_of(&ingress, config, world);
    }
    let translation = Translation::new(&ingress, &config);
    let children = translation.draft(world.references_for(translation.needs()))?.build();
    let copies = children.copies.into_iter().map(|copy| copy.child);
    Ok(copies.chain(children.gateways).chain(children.virtual_services).collect())
}

/// Writes a line that is not part of the result.
fn tell(line: &str) {
    let _ = writeln!(stderr(), "{}", output::one_line(line));
}

#[cfg(test)]
mod tests {
    use super::*;

    use mc_core::names::is_dns_subdomain;

    use crate::fixtures::settings;

    fn sample() -> Value {
        let split = json!({"serviceNamespace": "app", "serviceName": "blue", "servicePort": 80, "percent": 100, "appendHeaders": {"A": "b"}});
        let path = json!({"path": "/a", "rewriteHost": "b.test", "headers": {"C": {"exact": "d"}}, "splits": [split]});
        let rule = |visibility, host| json!({"visibility": visibility, "hosts": [host], "http": {"paths": [path]}});
        let spec = json!({
            "httpOption": "Redirected",
            "tls": [{"hosts": ["web.test"], "secretNamespace": "app", "secretName": "web"}],
            "rules": [rule("ExternalIP", "web.test"), rule("ClusterLocal", "web.app.svc.cluster.local")],
        });
        let metadata = json!({"namespace": "app", "name": "web", "labels": {"a": "b"}, "annotations": {CLASS_ANNOTATION: Class::Istio.annotation()}});
        let ingress = json!({"apiVersion": format!("{KNATIVE_GROUP}/v1alpha1"), "kind": "Ingress", "metadata": metadata, "spec": spec});
        let certificate =
            rcgen::generate_simple_self_signed(["web.test".to_owned()]).unwrap().cert.pem();
        let secret = json!({"kind": "Secret", "metadata": {"namespace": "app", "name": "web"}, "stringData": {"tls.crt": certificate, "tls.key": "k"}});
        let service = json!({"kind": "Service", "metadata": {"namespace": "istio-system", "name": "istio-ingressgateway"}, "spec": {"selector": {"a": "b"}}});
        let network = json!({"kind": "ConfigMap", "metadata": {"name": "config-network"}, "data": {"cluster-local-domain-tls": "Enabled"}});
        json!({"kind": "List", "items": [ingress, secret, service, network]})
    }

    /// Whether an Ingress in `bytes` gets children.
    fn renders(bytes: &[u8]) -> bool {
        let Ok(objects) = input::objects_in("file", bytes) else { return false };
        let Ok(mut world) = World::of(&objects, settings()) else { return false };
        objects.iter().filter(|object| object.kind() == "Ingress").any(|object| {
            let children =
                children_of(object, &mut world).map_err(|mistake| object.explain(&mistake));
            for child in
                children.iter().flatten().filter(|child| child.manifest()["kind"] != "Secret")
            {
                assert!(is_dns_subdomain(&child.key.name), "{}", child.key);
            }
            children.is_ok()
        })
    }

    #[test]
    fn fuzz_the_text() {
        let samples = [sample().to_string(), serde_saphyr::to_string(&sample()).unwrap()];
        mc_fuzz::bytes(&samples.each_ref().map(String::as_bytes), renders);
    }

    #[test]
    fn fuzz_the_objects() {
        let mut other = sample();
        other["items"][0]["metadata"]["annotations"][CLASS_ANNOTATION] =
            Class::GatewayApi.annotation().into();
        mc_fuzz::json(&[sample(), other], |list| renders(list.to_string().as_bytes()));
    }

    #[test]
    fn a_file_without_end_or_that_blows_up_is_refused() {
        let error = |read: anyhow::Result<Vec<Object>>| format!("{:#}", read.err().unwrap());
        assert!(error(input::read("/dev/zero".as_ref())).contains("128 MiB"));
        assert!(error(input::objects_in("file", &b"[".repeat(100_000))).contains("nested"));
        for bomb in mc_fuzz::alias_bombs() {
            assert!(error(input::objects_in("file", bomb.as_bytes())).contains("aliases"));
        }
    }
}
