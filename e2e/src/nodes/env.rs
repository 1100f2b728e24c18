use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use parking_lot::Mutex;
use serde_json::json;
use xtask::image::{Image, sha256};

use super::{NodeCluster, Options};
use crate::programs::{Program, find};
use crate::{Bed, Launcher, chart, documents, run};

/// The name of the image that has this very program, for [pods](super::pod) to run.
const TOOLS: &str = "testbed";

/// A scenario that lists this among its operators gets the images of tenants' control planes.
pub const CONTROL_PLANE: &str = "control-plane";

/// A scenario that lists this among its operators gets BusyBox in [`NodeEnv::tools_image`].
pub const SHELL: &str = "shell";

/// A scenario that lists this among its operators gets [`NodeEnv::traefik_image`].
pub const TRAEFIK: &str = "traefik";

/// The clusters of one scenario, with its images loaded.
pub struct NodeEnv {
    /// The clusters.
    pub sites: Vec<NodeCluster>,
    /// The value of `--behaviours`.
    pub(crate) behaviours: Vec<String>,
    pub(super) skipped: Mutex<Vec<String>>,
    bed: Bed,
    /// Each image's repository and tag.
    images: BTreeMap<&'static str, (String, String)>,
}

impl NodeEnv {
    pub(super) fn new(bed: &Bed, sites: Vec<NodeCluster>, options: &Options) -> Self {
        Self {
            sites,
            behaviours: options.behaviours.clone(),
            skipped: Mutex::default(),
            bed: bed.clone(),
            images: BTreeMap::new(),
        }
    }

    /// The image whose entry point is `testbed`.
    pub fn tools_image(&self) -> String {
        self.image(TOOLS)
    }

    /// The Helm argument with which vc-syncer finds the images of control planes. They are laid out
    /// as Kubernetes' own, but have the test bed's programs.
    pub(crate) async fn control_planes(&self) -> Result<String> {
        let gates =
            self.bed.has_outdated_etcd().await?.then_some("--feature-gates=WatchList=false");
        let registry = &self.images[CONTROL_PLANE].0;
        let values = json!({"registry": registry, "apiServerArgs": Vec::from_iter(gates)});
        Ok(format!("--set-json=controlPlanes={values}"))
    }

    /// The image whose entry point is Traefik.
    pub fn traefik_image(&self) -> String {
        self.image(TRAEFIK)
    }

    fn image(&self, name: &str) -> String {
        let (repository, tag) = &self.images[name];
        format!("{repository}:{tag}")
    }

    /// Has Helm install or upgrade `operator` with its image, and wait for it. The chart is packaged
    /// first, so it is installed as a release's would be, away from the checkout.
    pub async fn helm(
        &self,
        site: &NodeCluster,
        verb: &str,
        operator: &str,
        (namespace, name): (&str, &str),
        values: &[&str],
    ) -> Result<()> {
        let mut helm = self.bed.command(&find(Program::Helm)?);
        helm.arg("package").arg(chart(operator)).arg("--destination").arg(self.bed.dir());
        run(&mut helm).await?.success()?;
        let package = self.bed.dir().join(format!("{operator}-{}.tgz", env!("CARGO_PKG_VERSION")));
        let (repository, tag) =
            self.images.get(operator).context("the scenario lacks that image")?;
        let image = format!("--set=image.repository={repository},image.tag={tag}");
        let (package, namespace) =
            (package.display().to_string(), format!("--namespace={namespace}"));
        let args = [verb, name, &package, &namespace, "--wait", "--timeout=2m", &image];
        site.helm(args.iter().chain(values)).await.map(drop)
    }

    /// Returns each image's name and archive.
    pub(super) fn make_images(
        &mut self,
        Options { registry, release, .. }: &Options,
        operators: &[&'static str],
    ) -> Result<Vec<(String, PathBuf)>> {
        let mut made = Vec::new();
        for name in operators.iter().copied().chain([TOOLS]) {
            let image = match name {
                SHELL => continue,
                TOOLS if operators.contains(&SHELL) => with_shell(tools()?, &self.bed)?,
                TOOLS => tools()?,
                CONTROL_PLANE => {
                    // These tags do not tell the contents, so the registry's path is a new one.
                    let registry = format!("{registry}/e2e-{:08x}", fastrand::u32(..));
                    made.extend(control_plane(&self.bed, &registry)?);
                    self.images.insert(name, (registry, String::new()));
                    continue;
                }
                // conda-forge's build needs a loader, though ldd calls it static.
                TRAEFIK => with_libraries_of(
                    &std::env::current_exe()?,
                    Image::of(&find(Program::Traefik)?)?,
                )?,
                _ if *release => Image::of(&Launcher::binary(name)?)?,
                // The plain build is the one that the API tests run, and is not static.
                _ => with_libraries(&Launcher::binary(name)?)?,
            };
            // The tag is a content hash, so that no node runs an older image from its cache.
            let untagged = image.archive("any:any", Compression::none())?;
            let (repository, tag) =
                (format!("{registry}/{name}"), format!("e2e-{}", &sha256(&untagged)[..12]));
            let full_name = format!("{repository}:{tag}");
            let archive = image.archive(&full_name, Compression::none())?;
            made.push((full_name, self.bed.write(&format!("{name}.oci.tar"), archive)?));
            self.images.insert(name, (repository, tag));
        }
        Ok(made)
    }

    /// Reports that a step could not run here. The final result mentions it again.
    pub fn skip(&self, what: String) {
        println!("\n   SKIPPED {what}.");
        self.skipped.lock().push(what);
    }

    pub(super) fn hand_over(&self) -> Result<()> {
        println!("\nThe clusters stay up until Ctrl-C. In another terminal:\n");
        for (site, number) in self.sites.iter().zip(1..) {
            println!("   kubectl{number}() {{ {} \"$@\"; }}", site.shell_line(Program::Kubectl)?);
            println!("   helm{number}() {{ {} \"$@\"; }}", site.shell_line(Program::Helm)?);
        }
        Ok(())
    }
}

/// Returns each image's name and archive. The names are those that vc-syncer's chart asks for.
fn control_plane(bed: &Bed, registry: &str) -> Result<Vec<(String, PathBuf)>> {
    let defaults =
        documents(&chart("vc-syncer").join("values.yaml"))?.remove(0)["controlPlanes"].take();
    let tag = |name: &str| defaults[name].as_str().unwrap_or_default().to_owned();
    let previous = format!("v{}", Program::PreviousApiServer.version());
    let all = [
        (Program::Etcd, tag("etcdVersion")),
        (Program::ApiServer, tag("version")),
        (Program::ControllerManager, tag("version")),
        (Program::PreviousApiServer, previous.clone()),
        (Program::PreviousControllerManager, previous),
        (Program::CoreDns, tag("coreDNSVersion")),
    ];
    let make = |(program, tag): (Program, String)| {
        let (folder, prefix) =
            if program == Program::CoreDns { ("/", "coredns/") } else { ("/usr/local/bin", "") };
        let (mut image, name) = (Image::default(), program.name());
        image.add_program(&Path::new(folder).join(name), &find(program)?)?;
        // Some builds of these programs are dynamically linked.
        let image = with_libraries_of(&std::env::current_exe()?, image)?;
        let full_name = format!("{registry}/{prefix}{name}:{tag}");
        let archive = image.archive(&full_name, Compression::none())?;
        Ok((full_name, bed.write(&format!("{name}-{tag}.oci.tar"), archive)?))
    };
    all.into_iter().map(make).collect()
}

/// This program with the libraries that it needs, which spares a static build of it.
fn tools() -> Result<Image> {
    with_libraries(&std::env::current_exe()?)
}

/// Finds BusyBox, which neither conda-forge nor Kubernetes' releases have.
pub(super) fn busybox() -> Result<PathBuf> {
    let advice = "install a static busybox, such as Debian's or Ubuntu's busybox-static";
    let path =
        which::which("busybox").ok().with_context(|| format!("{advice}: none is on PATH"))?;
    let listed = Command::new("ldd").arg(&path).output().context("cannot run ldd")?;
    let is_dynamic = String::from_utf8_lossy(&listed.stdout).contains("=>");
    ensure!(!is_dynamic, "{advice}: {} is dynamically linked", path.display());
    Ok(path)
}

fn with_shell(mut image: Image, bed: &Bed) -> Result<Image> {
    let busybox = busybox()?;
    let applets = Command::new(&busybox).arg("--list").output().context("cannot run busybox")?;
    // An image has no links. BusyBox runs the applet that this script is named after.
    let script = bed.write("applet", "#!/bin/busybox\n")?;
    for applet in String::from_utf8(applets.stdout)?.lines() {
        image.add_program(&Path::new("/bin").join(applet), &script)?;
    }
    image.add_program(Path::new("/bin/busybox"), &busybox)?;
    Ok(image)
}

/// The image of a dynamically linked `program`.
fn with_libraries(program: &Path) -> Result<Image> {
    with_libraries_of(program, Image::of(program)?)
}

fn with_libraries_of(program: &Path, mut image: Image) -> Result<Image> {
    let listed = Command::new("ldd").arg(program).output().context("cannot run ldd")?;
    ensure!(listed.status.success(), "ldd cannot read {}", program.display());

    for line in String::from_utf8(listed.stdout)?.lines() {
        let Some(library) = line.split_whitespace().map(Path::new).find(|word| word.is_absolute())
        else {
            continue;
        };
        image.add_program(library, library)?;
        // The image has no ld.so.cache, so also put the library on the default search path.
        image.add_program(
            &Path::new("/usr/lib").join(library.file_name().unwrap_or_default()),
            library,
        )?;
    }
    Ok(image)
}
