//! Logs, on standard error: standard output is for diffs, tables and CRDs.

use std::io::{self, Write, stderr};

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;
use tracing::warn;
use tracing_subscriber::filter::{FilterExt, Targets, filter_fn};
use tracing_subscriber::prelude::*;

use crate::output;

/// Libraries that log whole requests and responses, with the tokens and Secrets in them.
/// Their errors reach our own log lines, so they stay silent whatever `RUST_LOG` says.
const INDISCREET: [&str; 5] = ["kube_", "aws_", "hyper", "h2", "tower"];

#[derive(Args, Clone, Debug)]
pub(crate) struct LogFlags {
    /// Format of the logs; RUST_LOG sets their level [default: text]
    #[arg(long, global = true, value_name = "FORMAT", alias = "zap-encoder")]
    log_format: Option<LogFormat>,

    // controller-runtime's logging flags.
    #[arg(long, hide = true, value_parser = zap_level)]
    zap_log_level: Option<LevelFilter>,
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new())]
    zap_devel: Option<bool>,
    #[arg(long, hide = true)]
    zap_stacktrace_level: Option<String>,
    #[arg(long, hide = true)]
    zap_time_encoding: Option<String>,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
enum LogFormat {
    #[value(alias = "console")]
    Text,
    Json,
}

/// Starts logging, at `usual_level` unless the user has chosen another.
pub(crate) fn init(flags: &LogFlags, usual_level: LevelFilter) {
    let devel = (flags.zap_devel == Some(true)).then_some(LevelFilter::DEBUG);
    let level = flags.zap_log_level.or(devel).unwrap_or(usual_level);
    let chosen = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty());
    let (targets, bad_filter) = match chosen.map(|text| text.parse::<Targets>()) {
        // Naming one module must not hide the errors of all others.
        Some(Ok(named)) if named.default_level().is_none() => (named.with_default(level), None),
        Some(Ok(targets)) => (targets, None),
        other => (Targets::new().with_default(level), other.and_then(Result::err)),
    };
    let discreet = filter_fn(|log| !INDISCREET.iter().any(|name| log.target().starts_with(name)));

    let layer = tracing_subscriber::fmt::layer().with_writer(|| OneLine).with_target(false);
    let layer = match flags.log_format {
        Some(LogFormat::Json) => layer.json().flatten_event(true).boxed(),
        Some(LogFormat::Text) | None => layer.boxed(),
    };
    tracing_subscriber::registry().with(layer.with_filter(targets.and(discreet))).init();

    if let Some(error) = bad_filter {
        warn!(%error, "ignoring RUST_LOG: expected a level such as debug, or module=level");
    }
    for (flag, value) in [
        ("--zap-stacktrace-level", &flags.zap_stacktrace_level),
        ("--zap-time-encoding", &flags.zap_time_encoding),
    ] {
        if value.is_some() {
            warn!(flag, "this flag has no effect here and can be removed");
        }
    }
}

/// Writes each log entry as one line, so that text from the cluster cannot forge another entry.
struct OneLine;

impl Write for OneLine {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        let line = output::one_line(String::from_utf8_lossy(entry).trim_end_matches('\n')) + "\n";
        stderr().write_all(line.as_bytes()).map(|()| entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn zap_level(text: &str) -> Result<LevelFilter, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "debug" => Ok(LevelFilter::DEBUG),
        "info" => Ok(LevelFilter::INFO),
        "error" | "panic" => Ok(LevelFilter::ERROR),
        verbosity if verbosity.parse::<u8>().is_ok() => Ok(LevelFilter::DEBUG),
        _ => Err("expected debug, info, error or a number"),
    }
}
