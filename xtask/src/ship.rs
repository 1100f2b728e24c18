//! What users install: static binaries, images and packaged charts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;
use flate2::Compression;
use xshell::cmd;
use xtask::image::{self, Image};

use crate::workspace::{OPERATORS, Workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The most that an image may weigh, in bytes.
const IMAGE_LIMIT: usize = 15_000_000;

#[derive(Args)]
pub(crate) struct Shipment {
    /// Which operators [default: all]
    #[arg(value_parser = PossibleValuesParser::new(OPERATORS))]
    operators: Vec<String>,

    /// What the images' names begin with; nothing is pushed
    #[arg(long, value_name = "HOST[/PATH]", default_value = "localhost", value_parser = image::registry)]
    registry: String,
}

impl Shipment {
    pub(crate) fn images(&self, workspace: &Workspace) -> Result<()> {
        let folder = workspace.target().join("images");
        self.operators().try_for_each(|operator| self.image(workspace, operator, &folder))
    }

    pub(crate) fn dist(&self, workspace: &Workspace) -> Result<()> {
        let (shell, folder) = (&workspace.shell, workspace.target().join("dist"));
        shell.remove_path(&folder)?;
        for operator in self.operators() {
            self.image(workspace, operator, &folder)?;
            self.chart(workspace, operator, &folder)?;
            let mut files =
                BTreeMap::from([("LICENSE".into(), (0o644, shell.read_binary_file("LICENSE")?))]);
            for program in [operator].into_iter().chain(image::companion(operator)) {
                let binary = shell.read_binary_file(release_binaries(workspace).join(program))?;
                files.insert(program.into(), (0o755, binary));
            }
            let name = format!("{operator}-{VERSION}-linux-{}.tar.gz", image::architecture()?);
            let packed = image::gzip(&image::tar(&files)?, Compression::best())?;
            shell.write_file(folder.join(name), packed)?;
        }

        let mut sums = String::new();
        for path in shell.read_dir(&folder)? {
            let name = path.file_name().unwrap_or_default().display();
            sums += &format!("{}  {name}\n", image::sha256(&shell.read_binary_file(&path)?));
        }
        shell.write_file(folder.join("SHA256SUMS"), &sums)?;
        print!("\nIn {}, with SHA256SUMS:\n{sums}", folder.display());
        Ok(())
    }

    fn operators(&self) -> impl Iterator<Item = &str> {
        let is_chosen =
            |name: &&str| self.operators.is_empty() || self.operators.iter().any(|o| o == name);
        OPERATORS.into_iter().filter(is_chosen)
    }

    fn image(&self, workspace: &Workspace, operator: &str, folder: &Path) -> Result<()> {
        build_release(workspace, operator)?;
        let name = format!("{}/{operator}:{VERSION}", self.registry);
        let archive = Image::of(&release_binaries(workspace).join(operator))?
            .archive(&name, Compression::best())?;
        let megabytes = archive.len() as f64 / 1e6;
        ensure!(
            archive.len() < IMAGE_LIMIT,
            "{name} has {megabytes:.1} MB, which is over the limit"
        );
        let path = folder.join(format!("{operator}-{VERSION}-{}.oci.tar", image::architecture()?));
        workspace.shell.write_file(&path, archive)?;
        println!("{name}  {megabytes:.1} MB  {}", path.display());
        Ok(())
    }

    /// The packaged chart names this shipment's image by default.
    fn chart(&self, workspace: &Workspace, operator: &str, folder: &Path) -> Result<()> {
        let (shell, helm) = (&workspace.shell, workspace.helm()?);
        let scratch = shell.create_temp_dir()?;
        let copy = scratch.path().join(operator);
        cmd!(shell, "cp -RL charts/{operator} {copy}").quiet().run()?;
        let values = shell.read_file(copy.join("values.yaml"))?;
        let (before, after) = (values.split_once("repository: localhost/"))
            .context("the chart's image.repository is not under localhost")?;
        let values = format!("{before}repository: {}/{after}", self.registry);
        shell.write_file(copy.join("values.yaml"), values)?;
        Ok(cmd!(shell, "{helm} package {copy} --version {VERSION} --app-version {VERSION} --destination {folder}").quiet().ignore_stdout().run()?)
    }
}

/// The folder of the binaries that ship.
pub(crate) fn release_binaries(workspace: &Workspace) -> PathBuf {
    workspace.target().join(triple()).join("release")
}

/// Builds a static binary of `operator` by itself, so that it gets no other operator's features.
/// With one toolchain the result is the same whoever builds it, and wherever.
pub(crate) fn build_release(workspace: &Workspace, operator: &str) -> Result<()> {
    image::architecture()?;
    let shell = &workspace.shell;
    let cargo_home = shell.var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or(std::env::home_dir().map(|home| home.join(".cargo")));
    // Cargo names each registry's folder after its mirror, so these paths are remapped too.
    let sources = shell.read_dir(cargo_home.context("set CARGO_HOME")?.join("registry/src"));
    let sysroot = PathBuf::from(cmd!(shell, "rustc --print sysroot").read()?);
    let mut paths = vec![(workspace.target(), "target"), (sysroot, "rust")];
    paths.extend(sources.unwrap_or_default().into_iter().map(|folder| (folder, "crates")));

    let mut flags = vec!["-Ctarget-feature=+crt-static".to_owned()];
    // Packed, the relocations take half a MiB less of each process. glibc reads them from 2.36.
    let glibc = cmd!(shell, "getconf GNU_LIBC_VERSION").read()?;
    if glibc.split('.').nth(1).and_then(|minor| minor.parse().ok()) >= Some(36) {
        flags.push("-Clink-arg=-Wl,-z,pack-relative-relocs".to_owned());
    }
    flags.extend(
        paths.iter().map(|(from, to)| format!("--remap-path-prefix={}=/{to}", from.display())),
    );
    // With `--target`, the flags skip build scripts and proc macros, which cannot be static.
    let triple = triple();
    let build = |program| {
        cmd!(
            shell,
            "cargo build --release --locked --target {triple} --package {operator} --bin {program}"
        )
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
    };
    // It runs on every node, so it is made as small as it can be.
    if let Some(companion) = image::companion(operator) {
        let small = format!("--config=profile.release.package.{operator}.opt-level='s'");
        build(companion).args(["--no-default-features", &small]).run()?;
    }
    Ok(build(operator).run()?)
}

fn triple() -> String {
    format!("{}-unknown-linux-gnu", std::env::consts::ARCH)
}
