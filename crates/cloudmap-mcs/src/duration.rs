//! The parser of the flags that take a time.

use std::time::Duration;

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let sensible = Duration::from_millis(100)..=Duration::from_secs(1000 * 24 * 3600);
    let time = humantime::parse_duration(text).ok().filter(|time| sensible.contains(time));
    time.ok_or("expected a time from 100ms to 1000d, such as 90s or 1h30m")
}
