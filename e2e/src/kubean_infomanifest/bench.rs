//! Four manifests and one artifact set. A change is an edit of the mirrors.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::time::sleep;

use super::objects::{Generation, config, crd, release_manifest, small_site};
use super::{GLOBAL, Kubean, OPERATOR, SYSTEM};
use crate::bench::{
    self, Comparison, Entry, Expectation, Outcome, Peer, Scorecard, Workload, Write, percentile,
};
use crate::{Bed, Cluster, Kind, Process, free_port, kinds};

const MANIFESTS: u32 = 4;

/// For this long after a CRD is installed, the API server holds each create for two seconds.
const YOUNG_CRD: Duration = Duration::from_secs(2);

/// Returns whether every target was met.
pub async fn run(options: &bench::Options) -> Result<bool> {
    bench::run::<Setup>(options).await
}

struct Setup {
    kubean: Kubean,
    peer: Option<Peer>,
    manifests: u32,
    /// The `imageRepoScheme` line of the mirrors. Without it upstream updates only one manifest.
    scheme: &'static str,
}

impl Setup {
    async fn set_mirrors(&self, folder: &str) -> Result<()> {
        let yaml = format!(
            "imageRepo: {{kubeImageRepo: mirror.test}}\nfilesRepo: http://mirror.test/{folder}/\n{}",
            self.scheme
        );
        self.kubean.set_mirrors(&yaml).await
    }

    fn every_manifest(&self, words: String) -> Expectation<'_> {
        let with_global = self.manifests + u32::from(self.peer.is_none());
        Expectation::of(&self.kubean, kinds::MANIFEST, "").saying(words).times(with_global)
    }
}

impl Workload for Setup {
    const NAME: &str = OPERATOR;
    const ROUNDS: usize = 3;
    const CHANGE_GROWS: bool = true;

    async fn prepare(bed: &Bed, entry: &Entry) -> Result<Self> {
        let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
        // kubean-operator's other controllers need these.
        for kind in ["Cluster", "ClusterOperation"] {
            kubean.add_crd(&crd(Kind(kinds::MANIFEST.0, kind), &json!({}))).await?;
        }
        sleep(YOUNG_CRD).await;
        kubean.apply_all(&small_site()).await?;
        let manifests = entry.scaled(MANIFESTS).max(MANIFESTS);
        for number in MANIFESTS..manifests {
            kubean.apply(&release_manifest("2.27", &format!("{number:07x}"))).await?;
        }
        kubean.apply(&config(SYSTEM, "mirror.test")).await?;
        let site =
            Self { kubean, peer: entry.peer.clone(), manifests, scheme: "imageRepoScheme: http" };
        site.set_mirrors("first").await.map(|()| site)
    }

    fn describe(&self) -> String {
        format!("a cold start on {} manifests and one artifact set", self.manifests)
    }

    fn clusters(&mut self) -> Vec<&mut Cluster> {
        vec![&mut self.kubean.cluster]
    }

    fn launch(&self, flags: &[&str]) -> Result<Vec<(&'static str, Process)>> {
        let Some(peer) = &self.peer else {
            return Ok(vec![("the operator", bench::launch(&self.kubean.operator, flags)?)]);
        };
        let mut command = peer.command(&self.kubean);
        command
            .env("POD_NAMESPACE", SYSTEM)
            .arg("--leader-elect=false")
            .args(["--bind-address=127.0.0.1", &format!("--secure-port={}", free_port()?)]);
        command.args(["--kube-api-qps", Peer::NO_LIMIT, "--kube-api-burst", Peer::NO_LIMIT]);
        Ok(vec![("the operator", self.kubean.bed.spawn("peer", &mut command)?)])
    }

    fn load_expectations(&self) -> Vec<Expectation<'_>> {
        ["/first/", r#""kubesprayImage":"mirror.test/"#]
            .map(|words| self.every_manifest(words.to_owned()))
            .into()
    }

    async fn change(&self, number: u32) -> Result<()> {
        self.set_mirrors(&format!("edit-{number}")).await
    }

    fn change_expectation(&self, number: u32) -> Expectation<'_> {
        self.every_manifest(format!("/edit-{number}/"))
    }

    fn is_added(write: &Write) -> bool {
        write.object.name == GLOBAL
    }

    async fn judge(
        mut contest: Comparison<Self>,
        outcome: &Outcome,
        scores: &mut Scorecard,
    ) -> Result<()> {
        scores.under("an edit reaches every manifest, slowest", outcome.latency(100), "ms", 100.0);
        contest.site.scheme = "";
        let times = contest.changes().await?.times;
        scores.note("the same without imageRepoScheme, median", percentile(&times, 50), "ms");
        scores.under("the same, slowest", percentile(&times, 100), "ms", 100.0);
        let minute = async |_: &Self| {
            sleep(Duration::from_secs(60)).await;
            Ok(())
        };
        scores.at_most(
            "writes in a minute at rest",
            contest.during(minute).await?.writes.total() as f64,
            "",
            0.0,
        );
        scores.under("peak memory", outcome.peak_memory(), "MiB", 15.0);
        Ok(())
    }
}
