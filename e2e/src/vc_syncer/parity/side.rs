//! Takes a behaviour's steps in one of the two clusters.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::http::Method;
use data_encoding::BASE64;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::behaviour::{self, Action, Behaviour, Step};
use super::objects::{Target, Variables, fill, manifest, show};
use super::verdict::{self, Observation};
use super::{NAMESPACE, folder};
use crate::nodes::{Api, NodeCluster, NodeEnv};
use crate::programs::Program;
use crate::{Authority, retry, run};

/// It only bounds how long a failure takes to show, and the node is busy.
const PATIENCE: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_millis(400);

const SHELL_FUNCTIONS: &str = "
fetch() { /operator pod get http://$1; }
resolve() { nslookup -type=a $1 | awk '/^Name:/ {getline; print $2}'; }
";

/// The super cluster as its own user sees it, or a tenant.
pub(super) struct Side<'a> {
    env: &'a NodeEnv,
    site: &'a NodeCluster,
    is_tenant: bool,
    api: Api,
    variables: Variables,
}

/// The state of one behaviour on one side.
struct Progress {
    variables: Variables,
    /// The paths of the objects that it has created.
    created: Vec<String>,
}

impl<'a> Side<'a> {
    /// Takes the steps of `setup.yaml` in `tenant`, or else in the super cluster.
    pub(super) async fn start(env: &'a NodeEnv, tenant: Option<&'a NodeCluster>) -> Result<Self> {
        let site = tenant.unwrap_or(&env.sites[0]);
        let is_tenant = tenant.is_some();
        let variables = variables(env, is_tenant)?;
        let mut side = Self { env, site, is_tenant, api: Api::of(site).await?, variables };
        let mut progress = side.begin();
        for setup in behaviour::read(&folder().join("setup.yaml"))? {
            if let Some(failure) = side.take_all(&setup.steps, &mut progress).await.failure {
                bail!("cannot set the suite up in {}: {failure}", site.name);
            }
        }
        if !is_tenant {
            // Ctrl-C may come in the middle of the drain.
            let node = progress.variables.get("NODE").and_then(Value::as_str);
            site.clean_up_with(&format!("uncordon {}", node.context("no NODE is saved")?))?;
        }
        side.variables = progress.variables;
        Ok(side)
    }

    /// Runs `behaviour`. Its objects are then deleted, unless they explain a failure.
    pub(super) async fn observe(&self, behaviour: &Behaviour) -> Observation {
        let mut progress = self.begin();
        let mut seen = self.take_all(&behaviour.steps, &mut progress).await;
        let last = self.take_all(&behaviour.finally, &mut progress).await;
        seen.failure = seen.failure.or(last.failure);
        if seen.failure.is_none() {
            for path in progress.created.iter().rev() {
                // A step may have deleted it, and whatever stays goes with the namespace.
                let _ = self.delete(path).await;
            }
        }
        seen
    }

    pub(super) async fn finish(&self) -> Result<()> {
        self.delete(&format!("/api/v1/namespaces/{NAMESPACE}")).await.map(drop)
    }

    fn begin(&self) -> Progress {
        Progress { variables: self.variables.clone(), created: Vec::new() }
    }

    async fn take_all(&self, steps: &[Value], progress: &mut Progress) -> Observation {
        let mut seen = Observation::default();
        for (step, number) in steps.iter().zip(1..) {
            match self.take(step, progress).await {
                Ok(text) => seen.compared.push(text),
                Err(error) => {
                    seen.failure = Some(format!("step {number}, {error:#}"));
                    break;
                }
            }
        }
        seen
    }

    /// Returns the text to compare with the other side's.
    async fn take(&self, step: &Value, progress: &mut Progress) -> Result<Option<String>> {
        let step = Step::parse(&fill(step, &progress.variables))?;
        let subject = step.action.subject();
        if let Some(cause) = step.refused.as_ref().filter(|_| self.is_tenant) {
            return self.await_warning(&Target::parse(subject)?, cause).await.map(|()| None);
        }
        let began = Instant::now();
        loop {
            let result = self.result_of(&step, progress).await;
            match verdict::check(&step, &result) {
                Ok(compared) => {
                    let text = compared.clone().unwrap_or_else(|| verdict::text_of(&result));
                    progress.variables.extend(step.save.map(|name| (name, text.into())));
                    return Ok(compared);
                }
                // The pause grows, so that a failing step leaves the CPU to the others.
                Err(_) if step.is_repeated() && began.elapsed() < PATIENCE => {
                    sleep(PAUSE.max(began.elapsed() / 10)).await;
                }
                Err(error) => return Err(error.context(subject.to_owned())),
            }
        }
    }

    async fn result_of(&self, step: &Step, progress: &mut Progress) -> Result<String> {
        if let Some(pod) = &step.nudge {
            let patch =
                json!({"metadata": {"annotations": {"nudge": fastrand::u64(..).to_string()}}});
            self.api.call(Method::PATCH, &Target::parse(pod)?.path(), Some(&patch)).await?;
        }
        let reply = self.act(step, progress).await?;
        match &step.show {
            Some(paths) => Ok(show(&serde_json::from_str(&reply)?, paths)),
            None => Ok(reply),
        }
    }

    async fn act(
        &self,
        Step { action, with, .. }: &Step,
        progress: &mut Progress,
    ) -> Result<String> {
        let target = || Target::parse(action.subject());
        let words = Vec::from_iter(action.subject().split_whitespace());
        let text = with.as_str().unwrap_or_default();
        match action {
            Action::Create(_) => {
                let target = target()?;
                let object = manifest(&target, with, &self.env.tools_image());
                let reply =
                    self.api.call(Method::POST, &target.creation_path(), Some(&object)).await?;
                progress.created.push(target.path());
                Ok(reply)
            }
            Action::Patch(_) => self.api.call(Method::PATCH, &target()?.path(), Some(with)).await,
            Action::Delete(_) => self.delete(&target()?.path()).await,
            Action::Get(_) => self.api.call(Method::GET, &target()?.path(), None).await,
            Action::Output(_) => self.output(&target()?.path()).await,
            Action::Exec(_) => {
                let (pod, script) = (target()?, format!("{SHELL_FUNCTIONS}{text}"));
                let words = ["exec", pod.name(), "--container=main", "--", "sh", "-c", &script];
                command(self.site, Program::Kubectl, &words, "").await
            }
            Action::Kubectl(_) => command(self.site, Program::Kubectl, &words, text).await,
            Action::Helm(_) => command(self.site, Program::Helm, &words, text).await,
            Action::Admin(_) => command(&self.env.sites[0], Program::Kubectl, &words, text).await,
        }
    }

    async fn read(&self, path: &str, fields: &str) -> Result<String> {
        Ok(show(&serde_json::from_str(&self.api.call(Method::GET, path, None).await?)?, fields))
    }

    async fn delete(&self, path: &str) -> Result<String> {
        let options = json!({"propagationPolicy": "Background"});
        self.api.call(Method::DELETE, path, Some(&options)).await
    }

    async fn output(&self, pod: &str) -> Result<String> {
        retry("the pod to end", PATIENCE, PAUSE, async || {
            let state = self.read(pod, "status.phase status.containerStatuses.0.state").await?;
            ensure!(state.starts_with("Succeeded") || state.starts_with("Failed"), "it is {state}");
            self.api.call(Method::GET, &format!("{pod}/log"), None).await
        })
        .await
    }

    async fn await_warning(&self, target: &Target<'_>, cause: &str) -> Result<()> {
        let name = target.name();
        let events = format!("Event?fieldSelector=type=Warning,involvedObject.name={name}");
        let events = Target::parse(&events)?.path();
        retry(&format!("a Warning about {name} that names {cause}"), PATIENCE, PAUSE, async || {
            let messages = self.read(&events, "message").await?;
            ensure!(messages.contains(cause), "its Warnings are {messages:?}");
            Ok(())
        })
        .await
    }
}

/// Runs kubectl or Helm in the suite's namespace.
async fn command(
    site: &NodeCluster,
    program: Program,
    args: &[&str],
    input: &str,
) -> Result<String> {
    let mut command = site.command(program)?;
    command.args(["--namespace", NAMESPACE]).args(args);
    if !input.is_empty() {
        let file = site.bed().write(&format!("input-{:x}", fastrand::u64(..)), input)?;
        command.stdin(File::open(file)?);
    }
    let ran = run(&mut command).await?;
    let code = ran.code.context("a signal has ended it")?;
    ensure!(code == 0, "exit code {code}: {}{}", ran.stdout, ran.stderr);
    Ok(ran.stdout)
}

/// The variables that no step has to save.
fn variables(env: &NodeEnv, is_tenant: bool) -> Result<Variables> {
    let authority = Authority::new("webhook")?;
    let serving = authority.issue("webhook", &[&format!("webhook.{NAMESPACE}.svc")])?;
    let variables = json!({
        "NAMESPACE": NAMESPACE,
        "DOMAIN": format!("{NAMESPACE}.svc.cluster.local"),
        "IMAGE": env.tools_image(),
        "CHART": folder().join("chart"),
        "WEBHOOK_CA": BASE64.encode(authority.pem().as_bytes()),
        "WEBHOOK_CERTIFICATE": serving.certificate,
        "WEBHOOK_KEY": serving.key,
        // The sides share a node, so these must differ. Kubernetes allocates the lowest Service
        // IPs and node ports last.
        "RUN": format!("{:08x}", fastrand::u32(..)),
        "FREE_HOST": if is_tenant { 13 } else { 14 },
        "OTHER_FREE_HOST": if is_tenant { 15 } else { 16 },
        "SIDE": if is_tenant { "tenant" } else { "direct" },
        "FREE_NODE_PORT": if is_tenant { 30080 } else { 30081 },
    });
    Ok(serde_json::from_value(variables)?)
}
