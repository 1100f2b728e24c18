//! Keeps what is made from certificate files current, as a mounted Secret changes.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::watch;
use tracing::{info, warn};

/// Polling sees a swapped symlink, a rename and a write in place alike.
const INTERVAL: Duration = Duration::from_secs(1);

/// The last good value.
pub(super) type Current<T> = watch::Receiver<T>;

/// Files that belong together, such as a certificate and its key, as they were when read.
#[derive(PartialEq)]
pub(super) struct Files<const N: usize> {
    paths: [PathBuf; N],
    contents: [Result<Vec<u8>, String>; N],
}

impl<const N: usize> Files<N> {
    pub(super) fn read(paths: [PathBuf; N]) -> Self {
        let read = |path: &PathBuf| std::fs::read(path).map_err(|error| error.to_string());
        Self { contents: paths.each_ref().map(read), paths }
    }

    pub(super) fn is_first_empty(&self) -> bool {
        self.contents.first().is_some_and(|first| first.as_ref().is_ok_and(Vec::is_empty))
    }

    pub(super) fn parse<T>(&self, parse: impl Fn([&[u8]; N]) -> Result<T>) -> Result<T> {
        let mut all = [&[][..]; N];
        for ((bytes, content), path) in all.iter_mut().zip(&self.contents).zip(&self.paths) {
            *bytes = content
                .as_ref()
                .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
        }
        parse(all).with_context(|| format!("cannot use {}", self.names()))
    }

    /// Starts with `first`, and replaces it whenever the files change to something that parses.
    pub(super) fn follow<T: Send + Sync + 'static>(
        mut self,
        first: T,
        parse: impl Fn([&[u8]; N]) -> Result<T> + Send + 'static,
    ) -> Current<T> {
        let (sender, current) = watch::channel(first);
        tokio::spawn(async move {
            loop {
                self = self.changed().await;
                match self.parse(&parse) {
                    Ok(value) => {
                        sender.send_replace(value);
                        info!(files = self.names(), "reloaded certificates");
                    }
                    Err(error) => warn!("the last good certificates stay in use: {error:#}"),
                }
            }
        });
        current
    }

    /// Waits for other contents that two reads in a row agree on. A single read can get the old
    /// certificate and the new key.
    async fn changed(&self) -> Self {
        let mut previous = None;
        loop {
            tokio::time::sleep(INTERVAL).await;
            let now = Self::read(self.paths.clone());
            if now != *self && previous.as_ref() == Some(&now) {
                return now;
            }
            previous = Some(now);
        }
    }

    fn names(&self) -> String {
        self.paths.each_ref().map(|path| path.display().to_string()).join(" and ")
    }
}
