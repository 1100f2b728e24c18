use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::net::TcpSocket;
use tokio::process::Command;
use tokio::sync::OnceCell;

use crate::Process;
use crate::etcd::Etcd;

/// The clean-up script. It waits for its stdin to close, which happens however the parent ends.
/// Then it kills the process group `$1`, runs the [`Bed::at_exit`] commands, and removes the folder
/// `$2`.
const JANITOR: &str = r#"
    read -r _
    kill -s KILL -- "-$1" 2>/dev/null
    [ ! -e "$2/at-exit.sh" ] || sh "$2/at-exit.sh"
    rm -rf "$2" 2>/dev/null || { sleep 1; rm -rf "$2"; }
"#;

const MOST_LOGS: usize = 30;

/// A scratch folder and the processes started in it. All of it goes when the last handle is
/// dropped, and also if this process panics or is killed.
#[derive(Clone)]
pub struct Bed(Arc<Shared>);

struct Shared {
    dir: PathBuf,
    /// Leads the bed's process group, so that no other process can reuse the group's id.
    anchor: Child,
    janitor: Child,
    names: AtomicU32,
    etcd: OnceCell<Etcd>,
    purpose: Purpose,
    borrows_servers: AtomicBool,
    after_exit: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

#[derive(PartialEq)]
enum Purpose {
    Plain,
    Test,
    Audited,
}

impl Bed {
    /// Makes an empty bed.
    pub fn new() -> Result<Self> {
        Self::make(Purpose::Plain)
    }

    /// A bed for a test. Its clusters borrow pooled API servers, and its Go programs take more
    /// memory and less CPU.
    pub fn for_test() -> Result<Self> {
        Self::make(Purpose::Test)
    }

    /// A bed whose clusters each keep an [audit log](Self::audit_log).
    pub(crate) fn audited() -> Result<Self> {
        Self::make(Purpose::Audited)
    }

    fn make(purpose: Purpose) -> Result<Self> {
        // The folder will hold administrators' tokens.
        let private = fs::Permissions::from_mode(0o700);
        let dir =
            tempfile::Builder::new().prefix("mc-testbed-").permissions(private).tempdir()?.keep();
        // The anchor and the janitor get their own process groups, so Ctrl-C does not reach them.
        let detached = |program: &str| {
            let mut command = std::process::Command::new(program);
            command
                .process_group(0)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            command
        };
        let anchor = detached("sleep").arg("2147483647").spawn().context("cannot run sleep")?;
        let janitor = (detached("sh").stdin(Stdio::piped()).stderr(Stdio::inherit()))
            .args(["-c", JANITOR, "janitor", &anchor.id().to_string()])
            .arg(&dir)
            .spawn()
            .context("cannot run sh")?;
        Ok(Self(Arc::new(Shared {
            dir,
            anchor,
            janitor,
            names: 0.into(),
            etcd: OnceCell::new(),
            borrows_servers: (purpose == Purpose::Test).into(),
            purpose,
            after_exit: Mutex::default(),
        })))
    }

    /// The scratch folder.
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    pub(crate) fn audit_log(&self, cluster: &str) -> Option<PathBuf> {
        (self.0.purpose == Purpose::Audited)
            .then(|| self.dir().join(format!("{cluster}-audit.jsonl")))
    }

    /// Writes a file in the folder, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.dir().join(name);
        fs::write(&path, contents)?;
        Ok(path)
    }

    /// A command whose process will belong to the bed. It inherits no variable but `PATH`, so
    /// it cannot find the user's clusters, proxies or AWS account.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = self.users_command(program);
        command.env_clear().env("HOME", self.dir()).env("TMPDIR", self.dir());
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        if self.0.purpose == Purpose::Test {
            // Collecting garbage at the default pace is a third of an API server's start.
            command.envs([("GOGC", "300"), ("GOMEMLIMIT", "3GiB")]);
        }
        command
    }

    /// Like `command`, but keeps the user's environment, for a tool that needs their container
    /// engine or credentials.
    pub(crate) fn users_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.process_group(self.0.anchor.id().cast_signed()).kill_on_drop(true);
        command.stdin(Stdio::null());
        command
    }

    /// Registers a command to run when the bed is torn down, in reverse order of registration. It
    /// cleans up what lives outside the bed's folder and process group.
    pub(crate) fn at_exit(&self, words: &[OsString]) -> Result<()> {
        let earlier = fs::read_to_string(self.dir().join("at-exit.sh")).unwrap_or_default();
        let attempt =
            r#"said=$("$@" 2>&1) || printf 'Could not clean up with %s:\n%s\n' "$*" "$said" >&2"#;
        self.write("at-exit.sh", format!("set -- {}\n{attempt}\n{earlier}", shell_words(words)))
            .map(drop)
    }

    /// Registers `action` to run when the bed is torn down, after its processes have been killed.
    pub(crate) fn after_exit(&self, action: impl FnOnce() + Send + 'static) {
        self.0.after_exit.lock().push(Box::new(action));
    }

    /// Gives its later clusters API servers of their own. A pooled server does not have its cluster's
    /// name in its client certificate, by which vn-agent identifies a tenant.
    pub fn stop_borrowing_servers(&self) {
        self.0.borrows_servers.store(false, Ordering::Relaxed);
    }

    pub(crate) fn borrows_servers(&self) -> bool {
        self.0.borrows_servers.load(Ordering::Relaxed)
    }

    /// Starts a [`Bed::command`] in the background, with its output in files named after `name`.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        let number = self.0.names.fetch_add(1, Ordering::Relaxed);
        let file = |extension| self.dir().join(format!("{number:02}-{name}.{extension}"));
        let (stdout, stderr) = (file("out"), file("log"));
        command.stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
        let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        Ok(Process::new(name, child, stdout, stderr))
    }

    /// The end of each recent process's log, to explain a failure.
    pub fn log_tails(&self) -> String {
        let entries = fs::read_dir(self.dir()).into_iter().flatten().flatten();
        let mut logs: Vec<_> = entries.map(|entry| entry.path()).collect();
        logs.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
        // Sort by start order. The fault driver starts hundreds of processes; only the last matter.
        logs.sort_by_key(|path| path.file_name()?.to_str()?.split('-').next()?.parse::<u32>().ok());
        logs.drain(..logs.len().saturating_sub(MOST_LOGS));
        let tail = |path: &PathBuf| {
            let text = fs::read_to_string(path).unwrap_or_default();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let keep = if name.contains("kube-") || name.contains("etcd") { 2 } else { 40 };
            let lines: Vec<_> = text.lines().collect();
            format!("--- {name}\n{}\n", lines[lines.len().saturating_sub(keep)..].join("\n"))
        };
        logs.iter().map(tail).collect()
    }

    /// The one etcd that the bed's clusters share.
    pub(crate) async fn etcd(&self) -> Result<&Etcd> {
        self.0.etcd.get_or_try_init(|| Etcd::start(self, None)).await
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        drop(self.janitor.stdin.take());
        let _ = self.janitor.wait();
        let _ = self.anchor.wait();
        self.after_exit.get_mut().drain(..).for_each(|action| action());
    }
}

/// `words` as a line for a shell.
pub(crate) fn shell_words(words: &[OsString]) -> String {
    let quote = |word: &OsString| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"));
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// A free loopback port that this process has not handed out before. It lies below the range
/// of outgoing connections, one of which could otherwise take it before it is bound.
pub fn free_port() -> Result<u16> {
    const PORTS: u32 = 12_000;
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..PORTS).into());
    let candidates = (0..PORTS).map(|_| 20_000 + NEXT.fetch_add(1, Ordering::Relaxed) % PORTS);
    (candidates.filter_map(|port| u16::try_from(port).ok()))
        .find(|&port| try_port(port).is_ok())
        .context("no free port on loopback")
}

/// Binds `port` without listening. A child that another thread is forking briefly holds a copy of
/// the socket, and a listening copy would stop the port's real user from binding it.
fn try_port(port: u16) -> std::io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into()).map(|()| socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trying_a_port_finds_a_listener_and_keeps_none_out() {
        let port = free_port().unwrap();
        let _copy_in_a_child = try_port(port).unwrap();
        let _listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap();
        assert!(try_port(port).is_err());
    }
}
