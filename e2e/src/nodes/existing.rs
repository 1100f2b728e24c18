//! The `existing` provider: the user's own clusters, whose pod networks they have already joined.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{NodeCluster, Options};
use crate::{Bed, run};

pub(super) struct Existing {
    bed: Bed,
    kubeconfigs: Vec<PathBuf>,
    load: String,
}

impl Existing {
    pub(super) fn new(bed: &Bed, options: &Options) -> Self {
        let (kubeconfigs, load) =
            (options.kubeconfig.clone(), options.load.clone().unwrap_or_default());
        Self { bed: bed.clone(), kubeconfigs, load }
    }

    pub(super) async fn create(&self, count: usize) -> Result<Vec<NodeCluster>> {
        let (mut sites, mut uids) = (Vec::new(), Vec::new());
        for (kubeconfig, number) in self.kubeconfigs.iter().zip(1..=count) {
            let file = kubeconfig.display();
            // Only a copy is used, so that a change of context meanwhile cannot redirect anything.
            let name = format!("cluster-{number}");
            let named = NodeCluster::new(&self.bed, &name, &kubeconfig.canonicalize()?, Vec::new());
            let copy = named.kubectl("config view --minify --flatten").await;
            let copy = copy.with_context(|| format!("cannot use {file}"))?;
            let copy = self.bed.write(&format!("{name}.kubeconfig"), copy)?;
            let site = NodeCluster::new(&self.bed, &name, &copy, Vec::new());
            let context = site.kubectl("config current-context").await?;
            println!("   {}: the context {} of {file}", site.name, context.trim());

            let uid = site.get("namespace kube-system").await?["metadata"]["uid"].take();
            ensure!(
                !uids.contains(&uid),
                "{file} names the same cluster as an earlier --kubeconfig"
            );
            uids.push(uid);
            sites.push(site);
        }
        Ok(sites)
    }

    pub(super) async fn load(&self, site: &NodeCluster, image: &str, archive: &Path) -> Result<()> {
        let mut load = self.bed.users_command("sh");
        load.args(["-c", &self.load]).env("IMAGE", image).env("ARCHIVE", archive);
        let loaded = run(load.env("KUBECONFIG", site.kubeconfig())).await?;
        loaded.success().map(drop).with_context(|| format!("--load failed for {image}"))
    }
}
