//! Our binaries, as processes.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Deref;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::process::Command;

use crate::{Bed, Output, Process, free_port, run, until_eq};

/// How to run an operator against one cluster; see [`Release`](crate::Release).
#[derive(Clone)]
pub struct Launcher {
    /// The binary.
    pub program: PathBuf,
    /// The arguments that its chart gives it.
    pub args: Vec<String>,
    /// Its environment.
    pub variables: BTreeMap<String, OsString>,
    /// Its service account's token.
    pub token: String,
    pub(crate) has_webhooks: bool,
    bed: Bed,
    name: String,
}

impl Launcher {
    /// The variable in which `cargo xtask` passes the folder of the built operators.
    pub const BINARIES: &str = "MC_BINARIES";

    pub(crate) fn binary(operator: &str) -> Result<PathBuf> {
        let folder = std::env::var_os(Self::BINARIES).context("run this through `cargo xtask`")?;
        Ok(PathBuf::from(folder).join(operator))
    }

    pub(crate) fn new(bed: &Bed, cluster: &str, operator: &str) -> Result<Self> {
        Ok(Self {
            program: Self::binary(operator)?,
            args: Vec::new(),
            variables: BTreeMap::new(),
            token: String::new(),
            has_webhooks: false,
            bed: bed.clone(),
            name: format!("{cluster}-{operator}"),
        })
    }

    /// Sets an environment variable.
    pub fn env(&mut self, name: &str, value: impl Into<OsString>) -> &mut Self {
        self.variables.insert(name.to_owned(), value.into());
        self
    }

    /// Runs a subcommand to its end.
    pub async fn run(&self, args: &[&str]) -> Result<Output> {
        run(self.command().args(args)).await
    }

    /// Runs a subcommand to its end, with `answer` as its standard input.
    pub async fn run_answering(&self, args: &[&str], answer: &str) -> Result<Output> {
        let answer = std::fs::File::open(self.bed.write("answer", answer)?)?;
        run(self.command().args(args).stdin(answer)).await
    }

    /// Starts the operator. A flag in `args` replaces the chart's.
    pub fn spawn(&self, args: &[&str]) -> Result<Operator> {
        let flag = |arg: &str| arg.split('=').next().map(str::to_owned);
        let mut own = self.args.clone();
        if self.has_webhooks {
            own.push(format!("--webhook-bind-address=127.0.0.1:{}", free_port()?));
        }
        // A webhook that is called at its pod's IP has no Service to leave.
        if self.has_webhooks && !self.variables.contains_key("POD_IP") {
            own.push("--webhook-shutdown-delay=0s".to_owned());
        }
        own.retain(|own| {
            !own.starts_with("--metrics-bind") && !own.starts_with("--health-probe-bind")
        });
        let kept = own.iter().filter(|own| !args.iter().any(|arg| flag(arg) == flag(own)));
        let (metrics_port, probe_port) = (free_port()?, free_port()?);
        let mut command = self.command();
        command.args(kept).args(args);
        command.arg(format!("--metrics-bind-address=127.0.0.1:{metrics_port}"));
        command.arg(format!("--health-probe-bind-address=127.0.0.1:{probe_port}"));
        Ok(Operator {
            process: self.bed.spawn(&self.name, &mut command)?,
            metrics_port,
            probe_port,
        })
    }

    /// Starts the operator, and waits until it is ready.
    pub async fn start(&self, args: &[&str]) -> Result<Operator> {
        let operator = self.spawn(args)?;
        let ready = async || {
            let (status, body) = operator.probe("/readyz").await?;
            ensure!(status == 200, "{body}");
            Ok(())
        };
        operator.await_start(ready).await?;
        Ok(operator)
    }

    fn command(&self) -> Command {
        let mut command = self.bed.command(&self.program);
        command.envs(&self.variables);
        command
    }
}

/// A running operator.
pub struct Operator {
    process: Process,
    metrics_port: u16,
    probe_port: u16,
}

impl Operator {
    /// The status and body of `/healthz` or `/readyz`.
    pub async fn probe(&self, path: &str) -> Result<(u16, String)> {
        http_get(format!("http://127.0.0.1:{}{path}", self.probe_port)).await
    }

    /// All that `/metrics` serves.
    pub async fn metrics(&self) -> Result<String> {
        Ok(http_get(format!("http://127.0.0.1:{}/metrics", self.metrics_port)).await?.1)
    }

    /// The sum of the samples whose name and labels begin with `series`. Having none is an error,
    /// or a check for zero would go on passing after a metric had been renamed.
    pub async fn metric(&self, series: &str) -> Result<f64> {
        self.sum(series).await?.with_context(|| format!("there is no metric {series}"))
    }

    /// The count of writes whose labels begin with `labels`. The counter does not exist before the
    /// first write, so a missing one reads as zero. Tests that expect writes catch a renamed
    /// metric.
    pub async fn writes(&self, labels: &str) -> Result<f64> {
        Ok(self.sum(&format!("mc_writes_total{{{labels}")).await?.unwrap_or(0.0))
    }

    /// Whether the counter `series` has passed `count`.
    pub async fn exceeds(&self, series: &str, count: f64) -> Result<bool> {
        Ok(self.sum(series).await? > Some(count))
    }

    /// Waits until the counter `series` has grown by `more`.
    pub async fn await_more(&self, series: &str, more: f64) -> Result<()> {
        let enough = self.sum(series).await?.unwrap_or(0.0) + more;
        until_eq(&format!("more of {series}"), true, async || {
            Ok(self.metric(series).await? >= enough)
        })
        .await
    }

    async fn sum(&self, series: &str) -> Result<Option<f64>> {
        let text = self.metrics().await?;
        let samples = text.lines().filter(|line| line.starts_with(series));
        let values = samples.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        Ok(values.reduce(|sum, value| sum + value))
    }

    /// Waits until it holds the lease.
    pub async fn await_leading(&self) -> Result<()> {
        until_eq("the operator to lead", 1.0, async || self.metric("mc_leader").await).await
    }

    pub(crate) fn into_process(self) -> Process {
        self.process
    }

    /// Stops it as the kubelet would, and checks that it ends well.
    pub async fn stop(&self) -> Result<()> {
        self.signal(Signal::TERM)?;
        let code = self.exit_code().await?;
        ensure!(code == Some(0), "the operator ended with {code:?}");
        Ok(())
    }
}

impl Deref for Operator {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

/// The status and body of a plain HTTP request.
pub async fn http_get(url: String) -> Result<(u16, String)> {
    http_get_as(url, None).await
}

pub(crate) async fn http_get_as(url: String, host: Option<String>) -> Result<(u16, String)> {
    let get = move || {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let config = config.timeout_global(Some(std::time::Duration::from_secs(10)));
        let request = config.build().new_agent().get(url);
        let mut reply =
            host.iter().fold(request, |request, host| request.header("host", host)).call()?;
        Ok((reply.status().as_u16(), reply.body_mut().read_to_string()?))
    };
    tokio::task::spawn_blocking(get).await?
}
