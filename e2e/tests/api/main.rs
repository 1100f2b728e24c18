//! The API tier: the real binaries, holding only their charts' tokens, against real API servers.
//!
//! It has its own `main` so that a test whose needs are not met is reported as ignored.

#![expect(clippy::unwrap_used, reason = "these are tests, which clippy cannot tell")]

mod antrea_mc;
mod chaos;
mod charts;
mod cloudmap_mcs;
mod emulator;
mod https;
mod images;
mod ingress_controller;
mod kind;
mod kubean_infomanifest;
mod mcs;
mod monitoring;
mod runtime;
mod settings;
mod testbed;
mod upgrade;
mod vc_syncer;

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use libtest_mimic::{Arguments, Trial};
use mc_e2e::{Bed, Cluster, Kind, Launcher, kinds, until_eq};
use serde_json::{Value, json};

/// Set by `cargo xtask test`, which builds the operators and installs the control plane.
const CLUSTERS: &[&str] = &[Launcher::BINARIES];

/// Turns `async fn(&Bed) -> Result<()>`s into tests that need these environment variables,
/// or programs on `PATH`.
/// One that is left out of such a list is dead code, which the lints refuse.
macro_rules! tests {
    ($needs:expr => $($test:ident),+ $(,)?) => {
        vec![$(crate::trial(module_path!(), stringify!($test), $needs, $test)),+]
    };
}
use tests;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Tests spend most of their time waiting, and each needs about a gigabyte.
    let cores = std::thread::available_parallelism().map_or(2, usize::from);
    arguments.test_threads.get_or_insert((cores * 2 + 1).min(8));
    let all = [
        // These mostly wait, and take longest.
        chaos::all(),
        charts::all(),
        cloudmap_mcs::all(),
        emulator::all(),
        images::all(),
        ingress_controller::all(),
        kind::all(),
        kubean_infomanifest::all(),
        monitoring::all(),
        runtime::all(),
        settings::all(),
        testbed::all(),
        upgrade::all(),
        vc_syncer::all(),
        antrea_mc::all(),
    ];
    libtest_mimic::run(&arguments, all.into_iter().flatten().collect()).exit_code()
}

/// `operator`'s binary as an administrator of `cluster` runs it, with nothing of its pod.
fn laptop(operator: &Launcher, cluster: &Cluster) -> Launcher {
    let mut laptop = operator.clone();
    laptop.variables.clear();
    laptop.env("KUBECONFIG", cluster.kubeconfig()).env("AWS_EC2_METADATA_DISABLED", "true");
    laptop
}

const POLICY: Kind = Kind("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy");
const POLICY_BINDING: Kind = Kind(POLICY.0, "ValidatingAdmissionPolicyBinding");

/// Whether a ValidatingAdmissionPolicy, and nothing else, has failed a call.
fn is_denied_by_policy<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| format!("{error:#}").contains("ValidatingAdmissionPolicy"))
}

/// Has `cluster` admit the calls that match `rules` only where `expression` holds. It returns once
/// `forbidden` is denied.
async fn admit_only<T>(
    cluster: &Cluster,
    (rules, expression): (&Value, &str),
    forbidden: impl AsyncFn() -> Result<T>,
) -> Result<()> {
    let validation = json!({"expression": expression, "message": "it is frozen"});
    let policy = json!({"matchConstraints": {"resourceRules": rules}, "validations": [validation]});
    let binding = json!({"policyName": "frozen", "validationActions": ["Deny"]});
    for (kind, spec) in [(POLICY, policy), (POLICY_BINDING, binding)] {
        cluster.apply(&kind.object("frozen", json!({"spec": spec}))).await?;
    }
    until_eq("the policy", true, async || Ok(is_denied_by_policy(&forbidden().await))).await
}

/// Has `cluster` refuse to create or change the EndpointSlices of imports.
async fn freeze_imported_slices(cluster: &Cluster) -> Result<()> {
    let label = "multicluster.kubernetes.io/source-cluster";
    let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["endpointslices"]}]);
    let expression = format!("!('{label}' in object.metadata.?labels.orValue({{}}))");
    let slice = json!({"metadata": {"labels": {label: "none"}}, "addressType": "IPv4"});
    let slice = kinds::SLICE.object("default/forbidden", slice);
    admit_only(cluster, (&rules, &expression), async || cluster.apply(&slice).await).await
}

fn trial(
    module: &str,
    name: &str,
    needs: &[&str],
    test: impl AsyncFnOnce(&Bed) -> Result<()> + Send + 'static,
) -> Trial {
    let run = || -> Result<()> {
        let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let bed = Bed::for_test()?;
        let outcome = tokio.block_on(AssertUnwindSafe(test(&bed)).catch_unwind());
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("an assertion failed; see above")));
        outcome.map_err(|error| anyhow!("{error:#}\n{}", bed.log_tails()))
    };
    let missing =
        needs.iter().find(|need| std::env::var_os(need).is_none() && which::which(need).is_err());
    Trial::test(format!("{}::{name}", module.trim_start_matches("api::")), || Ok(run()?))
        .with_kind(missing.map(|need| format!("needs {need}")).unwrap_or_default())
        .with_ignored_flag(missing.is_some())
}
