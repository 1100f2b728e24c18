//! The `render` command: `translate`, with files in place of a cluster.

mod input;
mod outline;
mod world;

use std::io::{Write, stderr};
use std::path::PathBuf;

use anyhow::ensure;
use clap::{Args, ValueEnum};
use mc_runtime::output;
use serde_json::{Value, json};

use self::input::Object;
use self::world::World;
use crate::api::{CLASS, CLASS_ANNOTATION, Ingress, Invalid, KNATIVE_GROUP, Spec, accessor_of};
use crate::children::Child;
use crate::config::Site;
use crate::translate::Translation;

#[derive(Args)]
pub(crate) struct Render {
    /// YAML or JSON with Ingresses, and any Secrets, Services, config-istio and config-network
    /// that they need; - is standard input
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
    pub(crate) fn run(&self, site: Site) -> anyhow::Result<()> {
        let mut objects = Vec::new();
        for file in &self.files {
            objects.extend(input::read(file)?);
        }
        let mut world = World::of(&objects, site)?;
        let (mut children, mut found, mut failed) = (Vec::<Child>::new(), 0, 0);
        for object in objects.iter().filter(|object| is_to_render(object)) {
            found += 1;
            match children_of(object, &mut world) {
                Ok(more) => {
                    // Ingresses share what is made of a wildcard certificate.
                    let is_new = |child: &Child| {
                        children.iter().all(|old| (old.kind, &old.key) != (child.kind, &child.key))
                    };
                    children.extend(Vec::from_iter(more.into_iter().filter(is_new)));
                }
                Err(mistake) => {
                    tell(&object.explain(&mistake));
                    failed += 1;
                }
            }
        }
        ensure!(
            found > 0,
            "the input has no Ingress or ClusterIngress of {KNATIVE_GROUP} with the class {CLASS}"
        );
        self.print(&Vec::from_iter(children.iter().map(Child::manifest)))?;
        ensure!(failed == 0, "{failed} of {found} Ingresses could not be rendered");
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

fn is_to_render(object: &Object) -> bool {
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
    // One with bad metadata goes on, to be reported.
    object.meta().map_or(true, |meta| {
        accessor_of(&meta.key()).is_ours(&meta.annotations)
            || skip(&format!("metadata.annotations.{CLASS_ANNOTATION}"), CLASS)
    })
}

fn children_of(object: &Object, world: &mut World) -> Result<Vec<Child>, Invalid> {
    let (meta, spec) = (object.meta()?, object.strictly::<Spec>("spec")?);
    let ingress = Ingress {
        key: meta.key(),
        uid: meta.uid,
        labels: meta.labels,
        annotations: meta.annotations,
        spec,
    };
    let (ingress, config) = (ingress.completed()?, world.config.clone());
    let translation = Translation::new(&ingress, &config);
    let children = translation.children(world.facts_for(translation.needs()))?;
    let copies = children.copies.into_iter().map(|copy| copy.child);
    Ok(copies.chain(children.gateways).chain(children.virtual_services).collect())
}

/// Writes a line that is not part of the result.
fn tell(line: &str) {
    let _ = writeln!(stderr(), "{line}");
}
