//! Runs one implementation, ours or the peer, through a workload, phase by phase.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::FutureExt;
use futures::future::try_join_all;
use rustix::process::Signal;
use tokio::time::{Instant, sleep, timeout};

use super::audit_log::AuditLog;
use super::figures::{Changes, Floor, Phase, Writes};
use super::{Entry, PEER_TIMEOUT, Workload, floor};
use crate::{Bed, Process};

/// Changes are timed until the count or the time below is reached, but never fewer than this.
const FEWEST_CHANGES: u32 = 3;
const CHANGES_A_LANE: u32 = 100;
const CHANGING_TIME: Duration = Duration::from_secs(30);

/// Controllers are at rest once they go this long with no write and next to no CPU.
const REST: Duration = Duration::from_secs(1);
const RESTING_CPU: f64 = 0.05;

/// A peer that polls may never be that idle. It counts as at rest since its last write, if no other
/// write follows for this long.
const POLLING_REST: Duration = Duration::from_secs(15);

/// A peer may never propagate a change. The wait ends after `GIVE_UP`, unless the peer is working
/// off a backlog, which shows as at least `BACKLOG` writes in that time.
const GIVE_UP: Duration = Duration::from_secs(60);
const BACKLOG: u64 = 15;

/// A controller that rate-limits its reads at startup looks idle, so it gets this long first.
const STARTING_TIME: Duration = Duration::from_secs(15);

/// A forced relist outlasts the usual lease.
const LONG_LEASE: &[&str] = &["--leader-elect-lease-duration=1h"];

pub(crate) struct Comparison<W> {
    controllers: Vec<(&'static str, Process)>,
    pub site: W,
    journal: AuditLog,
    /// How many of the journal's writes came before the load.
    warm_up_writes: usize,
    next_change: Cell<u32>,
    is_ours: bool,
    bed: Bed,
}

/// The counters at the start of a phase.
struct Mark {
    at: Instant,
    cpu: f64,
    writes: Writes,
    lists: u64,
}

impl<W: Workload> Comparison<W> {
    pub(super) async fn prepare(entry: &Entry) -> Result<Self> {
        Self::of(entry.peer.is_none(), async |bed| W::prepare(bed, entry).await).await
    }

    /// Like `prepare`, but with a custom setup of the workload.
    pub(crate) async fn of(
        is_ours: bool,
        prepare: impl AsyncFnOnce(&Bed) -> Result<W>,
    ) -> Result<Self> {
        let bed = Bed::audited()?;
        let mut site = prepare(&bed).await.inspect_err(|_| eprint!("{}", bed.log_tails()))?;
        let journal = AuditLog::open(&site.clusters())?;
        Ok(Self {
            controllers: Vec::new(),
            site,
            journal,
            warm_up_writes: 0,
            next_change: 0.into(),
            is_ours,
            bed,
        })
    }

    /// Starts the controllers and has them do the load.
    pub(crate) async fn load(&mut self) -> Result<Phase> {
        let mut mark = self.mark()?;
        self.controllers = self.site.launch(&[])?;
        self.run_supervised(self.site.warm_up()).await?;
        let (starting_memory, unloaded) = (self.peak_memory()?, self.journal.catch_up()?.len());
        (self.warm_up_writes, mark.at) = (unloaded, Instant::now());
        let signs =
            try_join_all(self.site.load_expectations().into_iter().map(|sign| sign.appear()));
        self.run_supervised(async { tokio::try_join!(signs, self.site.load()) }).await?;
        let done = Instant::now();
        self.await_rest().await?;
        Ok(Phase { starting_memory, ..self.phase(&mark, done)? })
    }

    /// Measures the floor: replays the writes so far on new clusters, while our controllers are stopped.
    pub(super) async fn floor(&mut self, entry: &Entry) -> Result<Floor> {
        self.stop().await?;
        self.signal_servers(Signal::STOP)?;
        let mut fresh = Self::prepare(entry).await?;
        let (warm_up, load) = self.journal.catch_up()?.split_at(self.warm_up_writes);
        let floor = floor::replay(&fresh.site.clusters(), warm_up, load).await;
        drop(fresh);
        self.signal_servers(Signal::CONT)?;
        self.restart().await?;
        floor.context("cannot replay the writes")
    }

    /// Restarts the controllers, and makes one change while they are down.
    pub(crate) async fn restart(&mut self) -> Result<Phase> {
        self.restart_with(&[]).await
    }

    async fn restart_with(&mut self, flags: &[&str]) -> Result<Phase> {
        self.stop().await?;
        let number = self.change_unseen().await?;
        let mark = self.mark()?;
        self.controllers = self.site.launch(flags)?;
        self.catch_up(&mark, number).await
    }

    /// Restarts the controllers with nothing to do, and counts the writes that they still make.
    pub(super) async fn needless_writes(&mut self) -> Result<u64> {
        self.stop().await?;
        let mark = self.mark()?;
        self.controllers = self.site.launch(&[])?;
        self.run_supervised(sleep(STARTING_TIME).map(Ok)).await?;
        let done = self.await_rest().await?;
        Ok(self.phase(&mark, done)?.writes.total())
    }

    /// Forces a relist. While the controllers are paused, every API server restarts, so that no
    /// watch can resume, and one change is made.
    pub(super) async fn relist(&mut self) -> Result<Phase> {
        if self.is_ours {
            self.restart_with(LONG_LEASE).await?;
        }
        self.signal_controllers(Signal::STOP)?;
        for cluster in self.site.clusters() {
            cluster.restart_api_server(async { Ok(()) }).await?;
        }
        let number = self.change_unseen().await?;
        self.controllers.iter().try_for_each(|(_, process)| process.forget_peak_memory())?;
        let mark = self.mark()?;
        self.signal_controllers(Signal::CONT)?;
        self.catch_up(&mark, number).await
    }

    /// Times one change after another.
    pub(crate) async fn changes(&mut self) -> Result<Changes> {
        let (mark, first, times) = (self.mark()?, self.next_change.get(), RefCell::new(Vec::new()));
        let goes_on = || {
            let made = self.next_change.get() - first;
            made < FEWEST_CHANGES
                || (made < CHANGES_A_LANE * W::LANES && mark.at.elapsed() < CHANGING_TIME)
        };
        let lane = async |lane: u32| {
            // A slow controller gets few changes, so each phase uses a new seed for its pauses.
            let mut random = fastrand::Rng::with_seed(u64::from(first) << 32 | u64::from(lane));
            let mut last = Duration::ZERO;
            while goes_on() {
                let number = self.next_change.replace(self.next_change.get() + 1);
                // Without this a controller that polls would always get a change just after a poll.
                sleep(last.max(Duration::from_millis(100)).mul_f64(random.f64())).await;
                let arrival = self.site.change_expectation(number).watch().await?;
                let began = Instant::now();
                let ((), has_arrived) =
                    tokio::try_join!(self.site.change(number), self.arrives(arrival))?;
                if has_arrived {
                    last = began.elapsed();
                }
                times.borrow_mut().push(if has_arrived {
                    last.as_secs_f64() * 1000.0
                } else {
                    f64::INFINITY
                });
            }
            Ok(())
        };
        self.run_supervised(try_join_all((0..W::LANES).map(lane))).await?;
        self.await_rest().await?;
        let spent = self.phase(&mark, mark.at)?;
        Ok(Changes::new(times.into_inner(), &spent))
    }

    /// What the controllers spend while `work` goes on.
    pub(crate) async fn during(
        &mut self,
        work: impl AsyncFnOnce(&W) -> Result<()>,
    ) -> Result<Phase> {
        let mark = self.mark()?;
        self.run_supervised(work(&self.site)).await?;
        self.phase(&mark, Instant::now())
    }

    async fn stop(&mut self) -> Result<()> {
        for (_, process) in std::mem::take(&mut self.controllers) {
            process.signal(Signal::TERM)?;
            process.exit_code().await?;
        }
        Ok(())
    }

    async fn change_unseen(&self) -> Result<u32> {
        let number = self.next_change.replace(self.next_change.get() + 1);
        self.site.change(number).await.map(|()| number)
    }

    /// Waits for `change` to arrive and then for rest, since the controllers may handle the change
    /// before the rest of their work.
    async fn catch_up(&mut self, mark: &Mark, change: u32) -> Result<Phase> {
        loop {
            let writes = self.mark()?.writes.total();
            if self
                .run_supervised(self.arrives(self.site.change_expectation(change).appear()))
                .await?
            {
                let done = self.await_rest().await?;
                return self.phase(mark, done);
            }
            if self.mark()?.writes.total() < writes + BACKLOG || mark.at.elapsed() > PEER_TIMEOUT {
                return Ok(Phase { seconds: f64::INFINITY, ..self.phase(mark, mark.at)? });
            }
        }
    }

    /// Whether a change arrives before `GIVE_UP`. That limit applies only to a peer.
    async fn arrives(&self, arrival: impl Future<Output = Result<()>>) -> Result<bool> {
        if self.is_ours {
            return arrival.await.map(|()| true);
        }
        timeout(GIVE_UP, arrival).await.map_or(Ok(false), |arrived| arrived.map(|()| true))
    }

    /// Runs `work` beside the workload's `surroundings`, and fails if a controller exits.
    async fn run_supervised<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let watch_over = async {
            loop {
                self.controllers.iter().try_for_each(|(_, process)| process.check_running())?;
                sleep(REST).await;
            }
        };
        let all = async {
            tokio::select! {
                done = work => done,
                ended = self.site.surroundings() => ended.and_then(|()| bail!("the surroundings have ended")),
                ended = watch_over => ended,
            }
        };
        let done = timeout(PEER_TIMEOUT, all).await.context("it takes too long").flatten();
        done.inspect_err(|_| eprint!("{}", self.bed.log_tails()))
    }

    /// Waits until the controllers are at rest, and returns when they became so.
    async fn await_rest(&mut self) -> Result<Instant> {
        let (began, mut marks) = (Instant::now(), VecDeque::new());
        let (mut writes, mut written_at) = (self.mark()?.writes.total(), began);
        while began.elapsed() < PEER_TIMEOUT {
            let now = self.mark()?;
            if now.writes.total() > writes {
                (writes, written_at) = (now.writes.total(), now.at);
            } else if !self.is_ours && written_at.elapsed() > POLLING_REST {
                return Ok(written_at);
            }
            if let Some(then) = marks.pop_front_if(|then: &mut Mark| now.at - then.at >= REST)
                && now.cpu - then.cpu < RESTING_CPU
                && now.writes.total() == then.writes.total()
            {
                return Ok(then.at);
            }
            marks.push_back(now);
            sleep(REST / 20).await;
        }
        bail!("the controllers never come to rest")
    }

    fn mark(&mut self) -> Result<Mark> {
        let is_ours = self.is_ours;
        let mut writes = self.journal.count(|write| is_ours && W::is_added(write))?;
        for (what, is_added, count) in self.site.other_writes() {
            writes.add(what, is_added, count);
        }
        let cpu =
            self.controllers.iter().map(|(_, process)| process.cpu_seconds()).sum::<Result<_>>()?;
        Ok(Mark { at: Instant::now(), cpu, writes, lists: self.journal.lists })
    }

    fn phase(&mut self, from: &Mark, done: Instant) -> Result<Phase> {
        let now = self.mark()?;
        let memory =
            self.controllers.iter().map(|(name, process)| Ok((*name, process.peak_memory()?)));
        Ok(Phase {
            seconds: (done - from.at).as_secs_f64(),
            cpu_seconds: now.cpu - from.cpu,
            peak_memory: memory.collect::<Result<_>>()?,
            writes: now.writes.since(&from.writes),
            lists: now.lists - from.lists,
            ..Phase::default()
        })
    }

    pub(super) fn file_memory(&self) -> Result<f64> {
        self.controllers.iter().map(|(_, process)| process.file_memory()).sum()
    }

    fn peak_memory(&self) -> Result<f64> {
        self.controllers.iter().map(|(_, process)| process.peak_memory()).sum()
    }

    fn signal_controllers(&self, signal: Signal) -> Result<()> {
        self.controllers.iter().try_for_each(|(_, process)| process.signal(signal))
    }

    fn signal_servers(&mut self, signal: Signal) -> Result<()> {
        self.site.clusters().iter().try_for_each(|cluster| cluster.signal_api_server(signal))
    }
}
