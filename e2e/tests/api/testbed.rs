//! The test bed's own commands.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use mc_e2e::programs::{Program, find};
use mc_e2e::{Bed, Launcher, Process, eventually, free_port, run, until_eq};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::net::TcpStream;

pub(crate) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        the_demo_tells_its_story_and_ctrl_c_leaves_nothing,
        even_sigkill_leaves_nothing,
        the_emulator_runs_alone_and_is_steered_over_http,
        what_cannot_run_is_refused_before_the_release_build,
    ]
}

/// Starts `testbed`, with its scratch folder inside the one returned.
fn testbed(bed: &Bed, args: &[&str]) -> Result<(Process, PathBuf)> {
    let (programs, scratch) = (bed.dir().join("programs"), bed.dir().join("scratch"));
    fs::create_dir(&programs)?;
    fs::create_dir(&scratch)?;
    for program in &Program::CONTROL_PLANE {
        let path = find(*program)?;
        std::os::unix::fs::symlink(&path, programs.join(path.file_name().context("no name")?))?;
    }
    let mut command = bed.command(Path::new(env!("CARGO_BIN_EXE_testbed")));
    command.args(args).env("TMPDIR", &scratch).env("KUBEBUILDER_ASSETS", programs);
    command.env(Launcher::BINARIES, std::env::var(Launcher::BINARIES)?);
    Ok((bed.spawn("testbed", &mut command)?, scratch))
}

async fn await_output(process: &Process, text: &str) -> Result<()> {
    until_eq(text, true, async || Ok(process.stdout().contains(text))).await
}

/// The addresses of the API servers that run from `scratch`.
fn api_servers(scratch: &Path) -> Result<Vec<String>> {
    let inner = fs::read_dir(scratch)?.next().context("no bed")??.path();
    let address = |name| -> Result<String> {
        let config: Value =
            serde_json::from_slice(&fs::read(inner.join(format!("{name}-admin.kubeconfig")))?)?;
        let server = config["clusters"][0]["cluster"]["server"].as_str().context("no server")?;
        Ok(server.trim_start_matches("https://").to_owned())
    };
    ["east", "west"].into_iter().map(address).collect()
}

async fn await_nothing_left(scratch: &Path, servers: &[String]) -> Result<()> {
    eventually("everything to go", async || {
        for server in servers {
            ensure!(TcpStream::connect(server).await.is_err(), "{server} still listens");
        }
        ensure!(fs::read_dir(scratch)?.next().is_none(), "the folder is still there");
        Ok(())
    })
    .await
}

async fn the_demo_tells_its_story_and_ctrl_c_leaves_nothing(bed: &Bed) -> Result<()> {
    let (demo, scratch) = testbed(bed, &["demo", "--keep"])?;
    for step in [
        "west has imported it",
        "west has the new address",
        "READY=false",
        "0 instances left",
        "west get ",
    ] {
        await_output(&demo, step).await?;
    }
    let servers = api_servers(&scratch)?;
    TcpStream::connect(&servers[0]).await?;
    demo.signal(Signal::INT)?;
    assert_eq!(demo.exit_code().await?, Some(130));
    assert!(fs::read_dir(&scratch)?.next().is_none());
    await_nothing_left(&scratch, &servers).await
}

async fn even_sigkill_leaves_nothing(bed: &Bed) -> Result<()> {
    let (demo, scratch) = testbed(bed, &["demo"])?;
    await_output(&demo, "There are no nodes").await?;
    let servers = api_servers(&scratch)?;
    TcpStream::connect(&servers[0]).await?;
    demo.signal(Signal::KILL)?;
    await_nothing_left(&scratch, &servers).await
}

async fn the_emulator_runs_alone_and_is_steered_over_http(bed: &Bed) -> Result<()> {
    let address = format!("127.0.0.1:{}", free_port()?);
    let (emulator, _) = testbed(bed, &["emulator", "--listen", &address])?;
    await_output(&emulator, &format!("export AWS_ENDPOINT_URL=http://{address}")).await?;

    let agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
    let list = || {
        let request = agent.post(format!("http://{address}/")).header("authorization", "any");
        let reply =
            request.header("x-amz-target", "Route53AutoNaming_v20170314.ListNamespaces").send("{}");
        reply.map(|reply| reply.status().as_u16())
    };
    let faults = json!([{"effect": "server-error", "operation": "ListNamespaces", "times": 1}]);
    assert_eq!(
        agent
            .put(format!("http://{address}/emulator/v1/faults"))
            .send(faults.to_string())?
            .status(),
        200
    );
    assert_eq!((list()?, list()?), (500, 200));
    let calls = agent
        .get(format!("http://{address}/emulator/v1/calls"))
        .call()?
        .body_mut()
        .read_to_string()?;
    assert_eq!(serde_json::from_str::<Value>(&calls)?, json!({"ListNamespaces": 2}));
    Ok(())
}

async fn what_cannot_run_is_refused_before_the_release_build(bed: &Bed) -> Result<()> {
    let program = env!("CARGO_BIN_EXE_testbed");
    bed.write("plain", "")?;
    let check = async |line: &str| {
        let mut command = bed.command(Path::new(program));
        for word in line.split(' ') {
            match word.split_once('=') {
                Some((variable, value)) => command.env(variable, value),
                None => command.arg(word.replace("PROGRAM", program)),
            };
        }
        // Whether kind is installed or not, no engine of this name is.
        command.env("KIND_EXPERIMENTAL_PROVIDER", "no-such-engine");
        run(command.env(xtask::ONLY_CHECK, "1").current_dir(bed.dir())).await
    };
    let existing = "e2e vc-syncer --provider existing --load true --kubeconfig";
    for (line, cause) in [
        ("e2e --provider kind", "error: kind "),
        (&format!("{existing} absent"), "cannot read absent"),
        ("bench vc-syncer --peer plain", "not an executable file"),
        ("bench vc-syncer --peer .", "not an executable file"),
        ("bench cloudmap-mcs --peer PROGRAM", "set UPSTREAM_DATA"),
        ("bench antrea-mc --peer PROGRAM", "set UPSTREAM_DATA"),
        ("UPSTREAM_DATA=. bench antrea-mc --peer PROGRAM", "has no folder antrea-mc"),
    ] {
        let refusal = check(line).await?;
        assert_eq!(refusal.code, Some(2), "{line}");
        assert!(refusal.stderr.contains(cause), "{line}: {}", refusal.stderr);
    }
    for line in [&format!("{existing} plain"), "bench antrea-mc", "bench vc-syncer --peer PROGRAM"]
    {
        check(line).await?.success()?;
    }
    Ok(())
}
