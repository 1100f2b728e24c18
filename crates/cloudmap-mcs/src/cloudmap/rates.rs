//! How fast each call may be made.

use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, sleep_until};

/// Each call in flight takes a connection, and its buffers.
const IN_FLIGHT: usize = 24;

/// At rest, each sort of list takes one in this many of the calls that its rate allows. With the
/// default rates they add up to 0.18 calls a second, whatever the account holds.
const NAMESPACES_SHARE: u32 = 4;
const ACCOUNT_SHARE: u32 = 60;
const ROUTINE_SHARE: u32 = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    ListNamespaces,
    CreateHttpNamespace,
    DeleteNamespace,
    ListServices,
    CreateService,
    DeleteService,
    ListInstances,
    DiscoverInstances,
    DiscoverInstancesRevision,
    RegisterInstance,
    DeregisterInstance,
    GetOperation,
}

/// Each call's name, rate a second and burst, in the order of [`Call`]. AWS publishes limits
/// only for discovery. Where AWS's controller has one, ours is the same.
const DEFAULTS: [(&str, f64, u32); 12] = [
    ("ListNamespaces", 0.5, 5),
    ("CreateHttpNamespace", 0.5, 5),
    ("DeleteNamespace", 0.5, 5),
    ("ListServices", 2.0, 10),
    ("CreateService", 5.0, 50),
    ("DeleteService", 5.0, 50),
    ("ListInstances", 50.0, 100),
    ("DiscoverInstances", 500.0, 1000),
    ("DiscoverInstancesRevision", 500.0, 1000),
    ("RegisterInstance", 50.0, 100),
    ("DeregisterInstance", 50.0, 100),
    ("GetOperation", 100.0, 200),
];

impl Call {
    pub(super) fn name(self) -> &'static str {
        DEFAULTS[self as usize].0
    }
}

/// One value of `--rate-limit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rate {
    /// The call's index in [`DEFAULTS`].
    call: usize,
    quota: Quota,
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "expected CALL=RATE or CALL=RATE/BURST, such as RegisterInstance=100/200, \
                        with a rate from 0.001 to 100000 a second and a burst from 1 to 100000";
        let (name, numbers) = text.split_once('=').ok_or(expected)?;
        let call = DEFAULTS.iter().position(|(known, ..)| known.eq_ignore_ascii_case(name.trim()));
        let call = call.ok_or_else(|| {
            format!("{name:?} is not one of {}", DEFAULTS.map(|(name, ..)| name).join(", "))
        })?;
        let (rate, burst) = match numbers.split_once('/') {
            Some((rate, burst)) => (rate, burst.trim().parse().map_err(|_| expected)?),
            None => (numbers, DEFAULTS[call].2),
        };
        let quota = rate.trim().parse().ok().and_then(|rate| quota(rate, burst));
        Ok(Self { call, quota: quota.ok_or(expected)? })
    }
}

fn quota(per_second: f64, burst: u32) -> Option<Quota> {
    if !(0.001..=100_000.0).contains(&per_second) || burst > 100_000 {
        return None;
    }
    let quota = Quota::with_period(Duration::from_secs_f64(per_second.recip()))?;
    Some(quota.allow_burst(NonZeroU32::new(burst)?))
}

pub(super) struct Limits {
    /// Callers queue for the lock. Otherwise all would wake for each token, and race for it.
    rates: [Mutex<DefaultDirectRateLimiter>; DEFAULTS.len()],
    in_flight: Semaphore,
    /// The time between two calls at each rate.
    periods: [Duration; DEFAULTS.len()],
    /// When the next routine list may start.
    next_routine: Mutex<Instant>,
}

impl Limits {
    pub(super) fn new(chosen: &[Rate]) -> Self {
        let mut quotas = DEFAULTS.map(|(_, rate, burst)| quota(rate, burst).expect("it is sane"));
        for rate in chosen {
            quotas[rate.call] = rate.quota;
        }
        let rates = quotas.map(|quota| Mutex::new(RateLimiter::direct(quota)));
        Self {
            rates,
            in_flight: Semaphore::new(IN_FLIGHT),
            periods: quotas.map(|quota| quota.replenish_interval()),
            next_routine: Mutex::new(Instant::now()),
        }
    }

    /// The time between two lists of the namespaces at rest.
    pub(super) fn namespaces_interval(&self) -> Duration {
        self.periods[Call::ListNamespaces as usize] * NAMESPACES_SHARE
    }

    /// The same for the account's services, which fill so many `pages`.
    pub(super) fn account_interval(&self, pages: u32) -> Duration {
        self.periods[Call::ListServices as usize] * ACCOUNT_SHARE * pages.max(1)
    }

    /// Spaces out the routine lists of single namespaces, which have so many `pages`.
    pub(super) async fn wait_for_routine_list(&self, pages: u32) {
        let mut next = self.next_routine.lock().await;
        sleep_until(*next).await;
        *next = Instant::now()
            + self.periods[Call::ListServices as usize] * ROUTINE_SHARE * pages.max(1);
    }

    pub(super) async fn wait(&self, call: Call) -> Option<SemaphorePermit<'_>> {
        let rate = self.rates[call as usize].lock().await;
        // `until_ready` would start a timer thread of its own.
        while let Err(not_yet) = rate.check() {
            sleep(not_yet.wait_time_from(rate.clock().now())).await;
        }
        drop(rate);
        self.in_flight.acquire().await.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn burst(flag: &str, call: Call) -> usize {
        let limits = Limits::new(&[flag.parse().unwrap()]);
        let rate = limits.rates[call as usize].try_lock().unwrap();
        (0..1000).take_while(|_| rate.check().is_ok()).count()
    }

    #[tokio::test]
    async fn calls_take_their_turns_in_order() {
        let limits = Limits::new(&["RegisterInstance=500/1".parse().unwrap()]);
        let (order, began) = (Mutex::new(Vec::new()), std::time::Instant::now());
        let call = async |number| {
            drop(limits.wait(Call::RegisterInstance).await);
            order.lock().await.push(number);
        };
        futures::future::join_all((0..20).map(call)).await;
        assert_eq!(order.into_inner(), Vec::from_iter(0..20));
        assert!(began.elapsed() >= Duration::from_millis(2 * 19));
    }

    #[tokio::test(start_paused = true)]
    async fn routine_lists_leave_most_of_the_rate_to_others() {
        for (flag, pages, seconds) in
            [("ListServices=2", 1, 120), ("ListServices=2", 8, 960), ("ListServices=4", 8, 480)]
        {
            let (limits, began) = (Limits::new(&[flag.parse().unwrap()]), Instant::now());
            futures::future::join_all([pages; 3].map(|it| limits.wait_for_routine_list(it))).await;
            assert_eq!(began.elapsed().as_secs(), seconds, "{flag} {pages}");
        }
    }

    #[test]
    fn a_chosen_rate_replaces_only_that_calls() {
        assert_eq!(burst("RegisterInstance=0.01/3", Call::RegisterInstance), 3);
        assert_eq!(burst("createservice = 0.01", Call::CreateService), 50);
        assert_eq!(burst("RegisterInstance=0.01/3", Call::ListNamespaces), 5);
    }

    #[test]
    fn a_bad_rate_is_refused_with_what_would_do() {
        assert!("Register=1".parse::<Rate>().unwrap_err().contains("RegisterInstance"));
        for numbers in ["", "0", "-1", "NaN", "inf", "1/0", "1/1.5", "1/4000000000", "fast"] {
            let refusal = format!("GetOperation={numbers}").parse::<Rate>().unwrap_err();
            assert!(refusal.contains("CALL=RATE/BURST"), "{numbers}");
        }
    }
}
