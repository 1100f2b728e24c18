use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use crate::eventually;

/// A background process, killed when it is dropped.
pub struct Process {
    name: String,
    child: Mutex<Child>,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    pub(crate) fn new(name: &str, child: Child, stdout: PathBuf, stderr: PathBuf) -> Self {
        Self { name: name.to_owned(), child: Mutex::new(child), stdout, stderr }
    }

    /// What it has written to standard error.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap_or_default()
    }

    /// What it has written to standard output.
    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap_or_default()
    }

    /// The lines of its log that contain `text`.
    pub fn logged(&self, text: &str) -> Vec<String> {
        self.log().lines().filter(|line| line.contains(text)).map(str::to_owned).collect()
    }

    /// Waits for a log line that contains `text`.
    pub async fn await_log(&self, text: &str) -> Result<String> {
        let what = format!("{} to log {text:?}", self.name);
        eventually(&what, async || self.logged(text).pop().context("it has not")).await
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let id = Pid::from_raw(self.id()?.cast_signed()).context("it has no id")?;
        Ok(kill_process(id, signal)?)
    }

    /// The most memory that it has had resident, in MiB. It needs Linux.
    pub fn peak_memory(&self) -> Result<f64> {
        self.mebibytes("VmHWM:")
    }

    /// How many TCP connections it has to `port` over IPv4. It needs Linux.
    pub fn connections_to(&self, port: u16) -> Result<usize> {
        let folder = format!("/proc/{}", self.id()?);
        let files = fs::read_dir(format!("{folder}/fd"))?.flatten();
        let open = Vec::from_iter(files.flat_map(|file| fs::read_link(file.path())));
        let is_its = |line: &&str| {
            matches!(Vec::from_iter(line.split_whitespace())[..], [_, _, peer, _, _, _, _, _, _, inode, ..]
                if peer.ends_with(&format!(":{port:04X}")) && open.contains(&format!("socket:[{inode}]").into()))
        };
        Ok(fs::read_to_string(format!("{folder}/net/tcp"))?.lines().filter(is_its).count())
    }

    /// Its resident anonymous memory, in MiB. The binary's pages are left out, since the kernel may
    /// drop them and so hide a leak.
    pub(crate) fn data_memory(&self) -> Result<f64> {
        self.mebibytes("RssAnon:")
    }

    /// The resident pages of its binary, in MiB.
    pub(crate) fn file_memory(&self) -> Result<f64> {
        self.mebibytes("RssFile:")
    }

    /// Resets its peak memory to the current value.
    pub(crate) fn forget_peak_memory(&self) -> Result<()> {
        Ok(fs::write(format!("/proc/{}/clear_refs", self.id()?), "5")?)
    }

    /// The CPU time that it has used, in seconds. It needs Linux.
    pub(crate) fn cpu_seconds(&self) -> Result<f64> {
        cpu_seconds_of(self.id()?)
    }

    /// Fails with its last log line if the process has ended.
    pub(crate) fn check_running(&self) -> Result<()> {
        let Some(status) = self.child.lock().try_wait()? else { return Ok(()) };
        let log = self.log();
        bail!("{} ended with {status}: {}", self.name, log.lines().last().unwrap_or_default())
    }

    /// Waits for it to end, and returns its exit code; `None` if a signal ended it.
    pub async fn exit_code(&self) -> Result<Option<i32>> {
        let ended = async || self.child.lock().try_wait()?.context("it is running");
        Ok(eventually(&format!("{} to end", self.name), ended).await?.code())
    }

    /// Waits until `probe` succeeds, but gives up at once if the process ends.
    pub(crate) async fn await_start(
        &self,
        mut probe: impl AsyncFnMut() -> Result<()>,
    ) -> Result<()> {
        let what = format!("{} to start", self.name);
        let is_settled = async || match self.check_running() {
            Ok(()) => probe().await.map(Ok),
            ended => Ok(ended),
        };
        eventually(&what, is_settled).await?
    }

    fn mebibytes(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id()?))?;
        let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
        Ok(kib.context("the kernel reports no memory")?.trim().parse::<f64>()? / 1024.0)
    }

    fn id(&self) -> Result<u32> {
        self.child.lock().id().with_context(|| format!("{} has ended", self.name))
    }
}

/// The CPU time of a process, in seconds, as the larger of two counts. The process's own is in
/// hundredths of a second. The sum over its threads is exact, but misses threads that have ended.
pub(crate) fn cpu_seconds_of(id: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{id}/stat"))?;
    let user_and_system = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
    let hundredths = user_and_system.map(str::parse::<f64>).sum::<Result<f64, _>>()?;
    let of_thread = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<f64>()
            .ok()
    };
    let nanoseconds: f64 =
        fs::read_dir(format!("/proc/{id}/task"))?.flatten().filter_map(of_thread).sum();
    Ok(f64::max(hundredths / 100.0, nanoseconds / 1e9))
}

/// What a finished command left.
#[derive(Debug)]
pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// Standard output, if the command succeeded.
    pub fn success(self) -> Result<String> {
        ensure!(self.code == Some(0), "exit code {:?}: {}{}", self.code, self.stderr, self.stdout);
        Ok(self.stdout)
    }
}

/// Runs `command` to its end.
pub async fn run(command: &mut Command) -> Result<Output> {
    run_within(Duration::from_secs(180), command).await
}

pub(crate) async fn run_within(patience: Duration, command: &mut Command) -> Result<Output> {
    let running = command.stdout(Stdio::piped()).stderr(Stdio::piped()).output();
    let ended = tokio::time::timeout(patience, running).await;
    let program = command.as_std().get_program().display();
    let output = ended.with_context(|| format!("{program} does not end"))?;
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(Output {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    })
}
