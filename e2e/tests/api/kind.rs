//! The `kind` provider against the real kind, as far as that gets without a container engine.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use mc_e2e::nodes::{KindProvider, NodeCluster};
use mc_e2e::{Bed, run};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![&["kind"] => kind_accepts_our_configuration_and_command_lines]
}

const IMAGE: &str = "mirror.test/node:1";

/// An engine that has kind's image and no container, and can start none. It notes what it is asked.
const ENGINE: &str = r#"#!/bin/sh
echo "$*" >>"${0%/*}/asked"
case $1 in
-v) echo 'Docker version 26.1.5' ;;
info) echo '{}' ;;
ps | inspect) ;;
*) echo "this engine does not do $1" >&2; exit 1 ;;
esac
"#;

async fn kind_accepts_our_configuration_and_command_lines(outer: &Bed) -> Result<()> {
    let (kind, path) = (which::which("kind")?, outer.dir().as_os_str());
    symlink(&kind, outer.dir().join("kind"))?;
    let without_engine = KindProvider::find(outer, Some(path.into()), IMAGE).await.err();
    assert!(without_engine.context("it found one")?.to_string().contains("no container engine"));
    fs::set_permissions(outer.write("docker", ENGINE)?, fs::Permissions::from_mode(0o755))?;
    let asked = || fs::read_to_string(outer.dir().join("asked"));

    // kind makes its network only after it has read and validated the configuration.
    let bed = Bed::new()?;
    let provider = KindProvider::find(&bed, Some(path.into()), IMAGE).await?;
    let stopped = format!("{:#}", provider.create(2).await.err().context("it made clusters")?);
    assert!(stopped.contains("this engine does not do network"), "{stopped}");
    assert!(asked()?.contains(IMAGE), "{}", asked()?);

    let mut files = fs::read_dir(bed.dir())?.flatten().map(|entry| entry.path());
    let config = files
        .find(|file| file.extension().is_some_and(|end| end == "yaml"))
        .context("no configuration")?;
    for (right, wrong) in [("podSubnet", "podRange"), ("/16", "/99")] {
        let mistaken =
            outer.write("mistaken", fs::read_to_string(&config)?.replace(right, wrong))?;
        let mut create = outer.command(&kind);
        create.env("PATH", path).env("KIND_EXPERIMENTAL_PROVIDER", "docker");
        let refusal =
            run(create.args(["create", "cluster", "--config"]).arg(mistaken)).await?.stderr;
        assert!(refusal.contains(wrong) && !refusal.contains("this engine"), "{refusal}");
    }

    let name = config.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let site = NodeCluster::new(&bed, &name, &config, Vec::new());
    let stopped = format!("{:#}", provider.load(&site, &config).await.err().context("it loaded")?);
    assert!(stopped.contains(&format!("no nodes found for cluster {name:?}")), "{stopped}");

    let stopped = format!("{:#}", provider.save_logs(bed.dir()).await.err().context("it saved")?);
    assert!(stopped.contains(&format!("unknown cluster {name:?}")), "{stopped}");

    // When the bed goes, kind looks for that cluster's nodes, to delete them.
    fs::remove_file(outer.dir().join("asked"))?;
    drop((site, provider, bed));
    assert!(asked()?.contains(&format!("label=io.x-k8s.kind.cluster={name} ")), "{}", asked()?);
    Ok(())
}
