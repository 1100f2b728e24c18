use std::process::ExitCode;
use std::sync::Arc;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::level_filters::LevelFilter;
use tracing::{debug, error, info};

use crate::health::Health;
use crate::lease::{self, Elector, Group, Vacancies};
use crate::writer::Writer;
use crate::{Flags, Runtime, admin, connect, logs, metrics, output, shutdown};

/// An operator's process, from its flags to its exit code. Each method is one way to run it.
#[derive(Debug)]
pub struct App {
    name: &'static str,
    lease: &'static str,
    flags: Flags,
}

impl App {
    /// `name` is the binary's name, and `lease` names the Lease for leader election.
    pub fn new(name: &'static str, lease: &'static str, flags: Flags) -> Self {
        Self { name, lease, flags }
    }

    /// Runs the operator until SIGTERM or SIGINT. Losing the lease ends the process, so
    /// that nothing it remembers from one term can mislead it in the next.
    pub fn run(self, set_up: impl AsyncFnOnce(&mut Runtime) -> anyhow::Result<()>) -> ExitCode {
        self.block_on(LevelFilter::INFO, ExitCode::FAILURE, async {
            let shutdown = shutdown::requested()?;
            let dry_run = self.flags.dry_run;
            info!(version = env!("CARGO_PKG_VERSION"), dry_run, "starting {}", self.name);
            let mut runtime = self.runtime(dry_run, false).await?;
            let writer = runtime.writer().clone();
            let mut elector = None;
            tokio::select! {
                ended = self.operate(&mut runtime, &mut elector, set_up) => ended?,
                () = shutdown => info!("shutting down"),
            }
            runtime.leaving.send_replace(true);
            writer.gate().revoke().await;
            runtime.working.abort_all();
            if let Some(mut elector) = elector {
                elector.release().await;
            }
            tokio::time::sleep(runtime.linger).await;
            Ok(ExitCode::SUCCESS)
        })
    }

    /// Makes one dry-run pass. Exits 0 for no changes, 1 for changes, and 2 for an error.
    pub fn diff(self, set_up: impl AsyncFnOnce(&mut Runtime) -> anyhow::Result<()>) -> ExitCode {
        self.block_on(LevelFilter::WARN, ExitCode::from(2), async {
            let mut runtime = self.runtime(true, true).await?;
            set_up(&mut runtime).await?;
            runtime.work_once().await?;
            Ok(ExitCode::from(u8::from(runtime.writer().has_previewed())))
        })
    }

    /// Runs a command that only reads.
    pub fn inspect(
        self,
        command: impl AsyncFnOnce(&mut Runtime) -> anyhow::Result<()>,
    ) -> ExitCode {
        self.block_on(LevelFilter::WARN, ExitCode::FAILURE, async {
            command(&mut self.runtime(true, true).await?).await?;
            Ok(ExitCode::SUCCESS)
        })
    }

    /// Runs a command that writes, and that a running operator would undo. It refuses while
    /// the lease is being renewed, and honours `--dry-run`.
    pub fn while_stopped(
        self,
        command: impl AsyncFnOnce(&mut Runtime) -> anyhow::Result<()>,
    ) -> ExitCode {
        self.block_on(LevelFilter::INFO, ExitCode::FAILURE, async {
            let mut runtime = self.runtime(self.flags.dry_run, true).await?;
            if !self.flags.dry_run {
                if self.flags.leader_elect {
                    self.elector(&mut runtime).ensure_vacant().await?;
                }
                runtime.writer().gate().allow();
            }
            command(&mut runtime).await?;
            Ok(ExitCode::SUCCESS)
        })
    }

    /// Runs a command that changes what a running operator acts on. It honours `--dry-run`.
    pub fn beside_operator(
        self,
        command: impl AsyncFnOnce(&mut Runtime) -> anyhow::Result<()>,
    ) -> ExitCode {
        self.block_on(LevelFilter::INFO, ExitCode::FAILURE, async {
            let mut runtime = self.runtime(self.flags.dry_run, true).await?;
            runtime.writer().gate().allow();
            command(&mut runtime).await?;
            Ok(ExitCode::SUCCESS)
        })
    }

    /// Runs a command that needs neither a cluster nor a writer. It is given the namespace, if
    /// one was named.
    pub fn offline(self, command: impl FnOnce(Option<&str>) -> anyhow::Result<()>) -> ExitCode {
        self.block_on(LevelFilter::WARN, ExitCode::FAILURE, async {
            command(self.flags.namespace.as_deref()).map(|()| ExitCode::SUCCESS)
        })
    }

    /// Runs a command that writes only outside Kubernetes, and so needs no cluster. It honours
    /// `--dry-run`.
    pub fn without_cluster(
        self,
        command: impl AsyncFnOnce(&Writer) -> anyhow::Result<()>,
    ) -> ExitCode {
        self.block_on(LevelFilter::INFO, ExitCode::FAILURE, async {
            let writer = Writer::new(self.name, Health::default(), self.flags.dry_run);
            writer.gate().allow();
            command(&writer).await?;
            Ok(ExitCode::SUCCESS)
        })
    }

    /// Prints `crds` as YAML documents.
    pub fn print_crds(self, crds: &[CustomResourceDefinition]) -> ExitCode {
        self.block_on(LevelFilter::WARN, ExitCode::FAILURE, async {
            for crd in crds {
                output::print(&format!("---\n{}", serde_saphyr::to_string(crd)?));
            }
            Ok(ExitCode::SUCCESS)
        })
    }

    async fn operate(
        &self,
        runtime: &mut Runtime,
        elector: &mut Option<Elector>,
        set_up: impl AsyncFnOnce(&mut Runtime) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        metrics::LEADER.set(0);
        set_up(runtime).await?;
        let Flags { metrics_bind_address, health_probe_bind_address, .. } = &self.flags;
        admin::serve(metrics_bind_address, health_probe_bind_address, runtime.health.clone())
            .await?;
        for server in runtime.servers.drain(..) {
            server.await?;
        }
        let mut election = None;
        if self.flags.leader_elect && !self.flags.dry_run {
            let candidate = self.elector(runtime);
            election = Some((candidate.vacancies().await, candidate));
        }
        // A replica that cannot work must not keep the lease from one that can.
        runtime.sync().await?;
        info!("caches are synced");

        let Some(mut legacy_controller) =
            runtime.legacy_controller.take().filter(|_| !self.flags.dry_run)
        else {
            return self.lead(runtime, election, elector).await;
        };
        // That controller writes without a Lease.
        if legacy_controller.is_installed() {
            election = election.map(|(_, candidate)| (Vacancies::default(), candidate));
        }
        if legacy_controller.is_running() {
            info!("standing by until the Deployment {} is scaled to zero", legacy_controller.name);
            legacy_controller.until_running(false).await;
            // Without leader election nothing else catches up.
            if !self.flags.leader_elect {
                runtime.catch_up().await?;
            }
        }
        tokio::select! {
            biased;
            () = legacy_controller.until_running(true) => {}
            ended = self.lead(runtime, election, elector) => return ended,
        }
        info!("standing by, since the Deployment {} runs again", legacy_controller.name);
        runtime.writer().gate().revoke().await;
        runtime.working.abort_all();
        if let Some(mut elector) = elector.take() {
            elector.release().await;
        }
        legacy_controller.until_running(false).await;
        anyhow::bail!(
            "the Deployment {} has stopped; starting afresh, to lead again",
            legacy_controller.name
        )
    }

    async fn lead(
        &self,
        runtime: &mut Runtime,
        election: Option<(Vacancies, Elector)>,
        elector: &mut Option<Elector>,
    ) -> anyhow::Result<()> {
        let writer = runtime.writer().clone();
        let Some((vacancies, candidate)) = election else {
            if !self.flags.dry_run {
                writer.gate().allow();
            }
            return runtime.run_workers().await;
        };
        let elector = elector.insert(candidate);
        elector.acquire(writer.gate(), &runtime.health, &runtime.problems).await;
        let is_current = elector.has_filled(&vacancies);
        let work = async {
            if is_current {
                runtime.catch_up_with_leases().await?;
            } else {
                runtime.catch_up().await?;
            }
            info!("caught up, and at work");
            runtime.run_workers().await
        };
        tokio::select! {
            biased;
            lost = elector.keep(writer.gate()) => Err(lost),
            ended = work => ended,
        }
    }

    async fn runtime(&self, dry_run: bool, one_pass: bool) -> anyhow::Result<Runtime> {
        let client = connect::client(self.name, &self.flags).await?;
        let mut runtime = Runtime::new(self.name, client, dry_run, one_pass);
        let deadline = lease::renew_deadline(self.flags.leader_elect_lease_duration);
        runtime.renew_deadline = self.flags.leader_elect.then_some(deadline);
        Ok(runtime)
    }

    fn elector(&self, runtime: &mut Runtime) -> Elector {
        let lease = self.lease;
        let mut groups = std::mem::take(&mut runtime.leases);
        if groups.is_empty() {
            groups.push(Group::new(move || vec![lease.to_owned()]));
        }
        let duration = self.flags.leader_elect_lease_duration;
        Elector::new(runtime.client.clone(), groups, Arc::clone(&runtime.relist), duration)
    }

    fn block_on(
        &self,
        log_level: LevelFilter,
        failure: ExitCode,
        main: impl Future<Output = anyhow::Result<ExitCode>>,
    ) -> ExitCode {
        logs::init(&self.flags.logs, log_level);
        raise_file_limit();
        // One thread is enough to keep an API server busy, and takes the least memory.
        let built = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let ended = built.map_err(anyhow::Error::from).and_then(|tokio| {
            let ended = tokio.block_on(main);
            // A hung DNS lookup must not hold up the exit.
            tokio.shutdown_background();
            ended
        });
        ended.unwrap_or_else(|error| {
            error!("{error:#}");
            failure
        })
    }
}

/// Each watch takes a socket, and containerd 2 starts a process with a soft limit of 1,024 files.
fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        debug!("cannot raise the limit of open files: {error}");
    }
}
