//! These run on tokio's paused clock, so a sleep takes no real time.

use anyhow::bail;
use tokio::time::sleep;

use super::*;
use crate::problems::Problems;
use crate::writer::WriteError;

const SECOND: Duration = Duration::from_secs(1);

/// A queue of keys written `group/name`, whose runs take a second.
struct Rig {
    queue: Queue<ObjectKey>,
    problems: Problems,
    busy: watch::Sender<usize>,
    /// Each reconcile's key, and the second in which it began.
    runs: Arc<Mutex<Vec<(String, u64)>>>,
}

impl Rig {
    fn new(concurrency: usize, outcome: fn(&str) -> anyhow::Result<Action>) -> Self {
        Self::with(workers(concurrency), outcome)
    }

    fn with(workers: Workers, outcome: fn(&str) -> anyhow::Result<Action>) -> Self {
        let (busy, began) = (watch::Sender::default(), Instant::now());
        let queue = Queue::new("test", busy.clone());
        let rig = Self { queue, problems: workers.problems.clone(), busy, runs: Arc::default() };
        let runs = Arc::clone(&rig.runs);
        tokio::spawn(workers.serve(rig.queue.clone(), move |key: ObjectKey| {
            runs.lock().push((key.to_string(), began.elapsed().as_secs()));
            async move {
                sleep(SECOND).await;
                outcome(&key.name)
            }
        }));
        rig
    }

    fn enqueue(&self, keys: &str) {
        for (group, name) in keys.split(' ').filter_map(|key| key.split_once('/')) {
            self.queue.enqueue(ObjectKey::new(group, name));
        }
    }

    async fn runs_within(&self, seconds: u32) -> String {
        sleep(SECOND * seconds).await;
        self.runs.lock().iter().map(|(key, at)| format!("{key}@{at}")).collect::<Vec<_>>().join(" ")
    }
}

fn workers(concurrency: usize) -> Workers {
    Workers { concurrency, one_pass: false, problems: Problems::default(), relist: Arc::default() }
}

fn by_name(name: &str) -> anyhow::Result<Action> {
    match name {
        "fails" => bail!("no luck"),
        "races" => Err(WriteError::Stale("lost".into()).into()),
        "panics" => panic!("on purpose"),
        "polls" => Ok(Action::Requeue(SECOND * 4)),
        _ => Ok(Action::AwaitChange),
    }
}

#[tokio::test(start_paused = true)]
async fn wakes_coalesce_and_one_during_a_run_is_not_lost() {
    let rig = Rig::new(4, by_name);
    rig.enqueue("g/a g/a");
    sleep(SECOND / 2).await;
    rig.enqueue("g/a g/a");
    assert_eq!(rig.runs_within(10).await, "g/a@0 g/a@1");
}

#[tokio::test(start_paused = true)]
async fn concurrency_is_bounded() {
    let rig = Rig::new(2, by_name);
    rig.enqueue("g/a g/b g/c");
    assert_eq!(rig.runs_within(10).await, "g/a@0 g/b@0 g/c@1");
}

#[tokio::test(start_paused = true)]
async fn groups_take_turns() {
    let rig = Rig::new(1, by_name);
    rig.enqueue("big/a big/b big/c small/a");
    assert_eq!(rig.runs_within(10).await, "big/a@0 small/a@1 big/b@2 big/c@3");
}

#[tokio::test(start_paused = true)]
async fn a_group_at_its_limit_leaves_workers_to_others() {
    let rig = Rig::new(4, by_name);
    rig.queue.clone().with_group_limit(1);
    rig.enqueue("big/a big/b small/a");
    assert_eq!(rig.runs_within(10).await, "big/a@0 small/a@0 big/b@1");
}

#[tokio::test(start_paused = true)]
async fn a_wake_cuts_a_delay_short_and_replaces_it() {
    let rig = Rig::new(1, by_name);
    rig.enqueue("g/polls");
    sleep(SECOND * 2).await;
    rig.enqueue("g/polls");
    assert_eq!(rig.runs_within(9).await, "g/polls@0 g/polls@2 g/polls@7");
}

#[tokio::test(start_paused = true)]
async fn a_failing_key_backs_off_and_is_never_given_up() {
    for key in ["g/fails", "g/panics"] {
        let rig = Rig::new(1, by_name);
        rig.enqueue(key);
        sleep(SECOND * 3600).await;
        let starts: Vec<_> = rig.runs.lock().iter().map(|&(_, at)| at).collect();
        assert!(starts[2] < 3, "{starts:?}");
        assert!(starts[12..].windows(2).all(|w| (23..=32).contains(&(w[1] - w[0]))), "{starts:?}");
        assert!(starts[starts.len() - 1] > 3560, "{starts:?}");
        assert!(!rig.problems.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_race_is_reported_only_when_it_keeps_happening() {
    let rig = Rig::new(1, by_name);
    rig.enqueue("g/races");
    sleep(SECOND * 4).await;
    assert!(rig.runs.lock().len() > 2 && rig.problems.is_empty());
    sleep(SECOND * 60).await;
    assert!(!rig.problems.is_empty());
}

#[tokio::test(start_paused = true)]
async fn one_pass_ends_without_polling_or_retrying() {
    let workers = Workers { one_pass: true, ..workers(1) };
    let rig = Rig::with(workers, by_name);
    rig.enqueue("g/polls g/fails");
    rig.busy.subscribe().wait_for(|&busy| busy == 0).await.unwrap();
    assert!(!rig.problems.is_empty());
    assert_eq!(rig.runs_within(60).await, "g/polls@0 g/fails@1");
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_enqueued_for_later_runs_once_at_the_earliest_of_its_times() {
    let rig = Rig::new(4, by_name);
    for (name, seconds) in [("a", 5), ("a", 3), ("a", 7), ("b", 4), ("c", 9)] {
        rig.queue.enqueue_at(ObjectKey::new("g", name), Instant::now() + SECOND * seconds);
    }
    rig.enqueue("g/c");
    assert_eq!(rig.runs_within(20).await, "g/c@0 g/a@3 g/b@4");
}

#[tokio::test(start_paused = true)]
async fn a_key_can_go_ahead_of_its_group_also_while_it_runs() {
    let rig = Rig::new(1, by_name);
    rig.enqueue("g/a g/b");
    sleep(SECOND / 2).await;
    ["c", "a"].into_iter().for_each(|name| rig.queue.enqueue_first(ObjectKey::new("g", name)));
    rig.enqueue("g/a");
    assert_eq!(rig.runs_within(10).await, "g/a@0 g/a@1 g/c@2 g/b@3");
}
