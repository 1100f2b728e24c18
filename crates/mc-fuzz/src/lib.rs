//! Damages good samples at random, and hands them to a parser.
//!
//! The parser says whether it took the input, and asserts what must then be true of its result. A
//! panic fails the test, with the smallest damage that causes it. So does a parser that takes all
//! or nothing: the samples would not be reaching it.
//!
//! `PROPTEST_CASES` sets the number of inputs, and `PROPTEST_RNG_SEED` chooses others.

use std::fmt::Debug;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

/// That of a main thread, on which the operators do all their work. A test's has a quarter.
const STACK: usize = 8 << 20;

/// What means something in YAML, JSON, selectors, URLs, headers or terminals.
const TOKENS: &[&str] = &[
    "\n",
    "\r\n",
    "\t",
    " ",
    "  ",
    "\0",
    "\u{1b}[2J",
    "\u{85}",
    "\u{a0}",
    "\u{feff}",
    "é",
    "İ",
    "😀",
    "\"",
    "'",
    "\\",
    "\\u",
    "\\ud800",
    ":",
    ": ",
    ",",
    "-",
    "- ",
    "---\n",
    "#",
    "?",
    "|",
    ">",
    "!",
    "!!binary ",
    "&a ",
    "*a",
    "<<: ",
    "[",
    "]",
    "{",
    "}",
    "(",
    ")",
    "=",
    "&",
    "/",
    "../",
    ".",
    "%",
    "%2F",
    "@",
    "*",
    "~",
    "null",
    "true",
    "0",
    "-1",
    "0x7f",
    "1e999",
    ".nan",
    "65536",
    "4294967296",
    "9223372036854775807",
    "18446744073709551616",
    "A",
];

#[derive(Clone, Debug)]
enum Damage {
    Insert(&'static str),
    /// So many bytes.
    Overwrite(usize, &'static str),
    Cut(usize),
    /// So many bytes, so many times.
    Repeat(usize, usize),
    Byte(u8),
    Truncate,
}

/// Damages bytes.
pub fn bytes(samples: &[&[u8]], takes: impl Fn(&[u8]) -> bool + Sync) {
    let samples = select(Vec::from_iter(samples.iter().map(|sample| sample.to_vec())));
    let inputs = (samples, damages()).prop_map(|(sample, damages)| damaged(sample, &damages));
    run(&inputs, |input| takes(input));
}

/// Damages text.
pub fn text(samples: &[&str], takes: impl Fn(&str) -> bool + Sync) {
    let samples = select(Vec::from_iter(samples.iter().map(|&sample| sample.to_owned())));
    let inputs = (samples, damages()).prop_map(|(sample, damages)| damaged_text(sample, &damages));
    run(&inputs, |input| takes(input));
}

/// Damages the values in JSON, which stays well formed, so that the damage gets past the syntax.
pub fn json(samples: &[Value], takes: impl Fn(&Value) -> bool + Sync) {
    let others = [json!(null), json!(true), json!(-1), json!(1e300), json!(u64::MAX), json!("")];
    let others = [&others[..], &[json!([]), json!([null]), json!({}), json!({"": [{}]})]].concat();
    let edits = vec((any::<Index>(), any::<bool>(), select(others), damages()), 1..4);
    let inputs = (select(samples.to_vec()), edits).prop_map(|(mut sample, edits)| {
        for (place, keeps_type, other, damages) in edits {
            let pointers = pointers(&sample);
            let Some(part) = sample.pointer_mut(place.get::<String>(&pointers)) else { continue };
            *part = match part.take() {
                Value::String(text) if keeps_type => damaged_text(text, &damages).into(),
                Value::Array(items) if keeps_type => [&items[..], &items].concat().into(),
                Value::Object(fields) if keeps_type && !fields.is_empty() => {
                    let dropped = damages[0].0.index(fields.len());
                    let kept = fields.into_iter().enumerate().filter(|(at, _)| *at != dropped);
                    kept.map(|(_, field)| field).collect()
                }
                _ => other,
            };
        }
        sample
    });
    run(&inputs, takes);
}

/// YAML that is short, and would take gigabytes with its aliases expanded.
pub fn alias_bombs() -> [String; 2] {
    let level = |n: usize| format!("k{n}: &k{n} [{}]\n", format!("*k{}, ", n - 1).repeat(9));
    [
        format!("k0: &k0 [x]\n{}", String::from_iter((1..12).map(level))),
        format!("k0: &k0 {}\nk1: [{}]\n", "x".repeat(200_000), "*k0, ".repeat(20_000)),
    ]
}

fn run<T: Debug>(inputs: &(impl Strategy<Value = T> + Sync), takes: impl Fn(&T) -> bool + Sync) {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 2000;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let (cases, taken) = (config.cases, AtomicU32::new(0));
    let test = || {
        let outcome = TestRunner::new(config).run(inputs, |input| {
            taken.fetch_add(takes(&input).into(), Ordering::Relaxed);
            Ok(())
        });
        assert!(outcome.is_ok(), "{outcome:?}");
    };
    thread::scope(|scope| {
        thread::Builder::new()
            .stack_size(STACK)
            .spawn_scoped(scope, test)
            .expect("a thread starts");
    });
    let taken = taken.into_inner();
    assert!((1..cases).contains(&taken), "it took {taken} inputs of {cases}");
}

fn damages() -> impl Strategy<Value = Vec<(Index, Damage)>> {
    let damage = prop_oneof![
        4 => select(TOKENS).prop_map(Damage::Insert),
        3 => (1..12_usize, select(TOKENS)).prop_map(|(length, new)| Damage::Overwrite(length, new)),
        3 => (1..24_usize).prop_map(Damage::Cut),
        2 => (1..40_usize, select(&[1, 2, 70, 300][..])).prop_map(|(length, times)| Damage::Repeat(length, times)),
        2 => any::<u8>().prop_map(Damage::Byte),
        1 => Just(Damage::Truncate),
    ];
    vec((any::<Index>(), damage), 1..5)
}

fn damaged(mut bytes: Vec<u8>, damages: &[(Index, Damage)]) -> Vec<u8> {
    for (place, damage) in damages {
        let start = place.index(bytes.len() + 1);
        let span = |length: usize| start..bytes.len().min(start + length);
        let (span, new) = match *damage {
            Damage::Insert(new) => (span(0), new.into()),
            Damage::Overwrite(length, new) => (span(length), new.into()),
            Damage::Cut(length) => (span(length), Vec::new()),
            Damage::Repeat(length, times) => (span(0), bytes[span(length)].repeat(times)),
            Damage::Byte(byte) => (span(1), vec![byte]),
            Damage::Truncate => (start..bytes.len(), Vec::new()),
        };
        bytes.splice(span, new);
    }
    bytes
}

fn damaged_text(text: String, damages: &[(Index, Damage)]) -> String {
    String::from_utf8_lossy(&damaged(text.into(), damages)).into()
}

/// That of `value`, and of each of its parts.
fn pointers(value: &Value) -> Vec<String> {
    let escaped = |name: &str| name.replace('~', "~0").replace('/', "~1");
    let parts: Vec<_> = match value {
        Value::Array(items) => (0..).map(|at: u32| at.to_string()).zip(items).collect(),
        Value::Object(fields) => fields.iter().map(|(name, part)| (escaped(name), part)).collect(),
        _ => Vec::new(),
    };
    let below = parts.into_iter().flat_map(|(step, part)| {
        pointers(part).into_iter().map(move |rest| format!("/{step}{rest}"))
    });
    below.chain([String::new()]).collect()
}
