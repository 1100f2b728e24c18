//! The parser of the flags that take a time.

use std::str::FromStr;
use std::time::Duration;

/// A time, or `None` for `off`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnlessOff(pub Option<Duration>);

impl FromStr for UnlessOff {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_on = !["off", "false", "0", "0s"].contains(&text);
        is_on.then(|| duration(text)).transpose().map(Self).map_err(|why| format!("{why}, or off"))
    }
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let sensible = Duration::from_millis(100)..=Duration::from_secs(1000 * 24 * 3600);
    let time = humantime::parse_duration(text).ok().filter(|time| sensible.contains(time));
    time.ok_or("expected a time from 100ms to 1000d, such as 90s or 1h30m")
}
