//! Times `EndpointSlicePlan` from 1,000 to 100,000 endpoints, and fails unless the time
//! per endpoint stays nearly level.

use std::hint::black_box;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use mc_core::model::{InvalidValue, Port, Protocol};
use mc_core::slices::{Backend, EndpointSlicePlan};

const SIZES: [u32; 3] = [1_000, 10_000, 100_000];

/// Quadratic growth would show as 100. Sorting and processor caches explain a little.
const MOST_GROWTH: f64 = 3.0;

const ROUNDS: usize = 15;

type Desired = Vec<(Backend, Port)>;

fn main() -> Result<ExitCode, InvalidValue> {
    let (http, web) = (Port::new("http", Protocol::Tcp, 80)?, Port::new("web", Protocol::Tcp, 80)?);
    println!("ns per endpoint  {:>9}{:>9}{:>9}   growth", SIZES[0], SIZES[1], SIZES[2]);
    let mut linear = true;
    for case in ["first import", "no change", "one replaced", "all replaced", "port renamed"] {
        let mut plans = Vec::new();
        for size in SIZES {
            let usual = endpoints(0..size, &http)?;
            let (before, after) = match case {
                "first import" => (Vec::new(), usual),
                "no change" => (usual.clone(), usual),
                "one replaced" => (usual, endpoints(1..size + 1, &http)?),
                "all replaced" => (usual, endpoints(size..2 * size, &http)?),
                _ => (usual, endpoints(0..size, &web)?),
            };
            plans.push((timer(&before, after), size));
        }
        // The sizes take turns and the best run counts, so a busy moment cannot pass for growth.
        let mut times = [f64::INFINITY; SIZES.len()];
        for _ in 0..ROUNDS {
            for ((time, size), best) in plans.iter().zip(&mut times) {
                // The first run only warms the processor's caches.
                time();
                *best = best.min(time().as_secs_f64() * 1e9 / f64::from(*size));
            }
        }
        let growth = times[2] / times[0];
        println!("{case:<17}{:>9.0}{:>9.0}{:>9.0}{growth:>8.1}x", times[0], times[1], times[2]);
        linear &= growth <= MOST_GROWTH;
    }
    Ok(if linear { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Addresses scattered over 10.0.0.0/8, so that they do not arrive sorted.
fn endpoints(range: std::ops::Range<u32>, port: &Port) -> Result<Desired, InvalidValue> {
    let address = |n: u32| Ipv4Addr::from(10 << 24 | n.wrapping_mul(2_654_435_761) & 0xff_ffff);
    range.map(|n| Ok((Backend::ready(address(n).to_string().parse()?), port.clone()))).collect()
}

/// A function that times one plan from `before` to `after`.
fn timer(before: &Desired, after: Desired) -> impl Fn() -> Duration + use<> {
    let slices = EndpointSlicePlan::new([], before).changes().create;
    let names: Vec<_> = (0..slices.len()).map(|n| format!("slice-{n}")).collect();
    move || {
        let start = Instant::now();
        let current = names.iter().map(String::as_str).zip(&slices);
        black_box(EndpointSlicePlan::new(current, black_box(&after)).changes());
        start.elapsed()
    }
}
