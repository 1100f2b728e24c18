//! Finds the operator's settings in its chart's Deployment, for a command that runs outside the pod.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, FromArgMatches};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Api, Client, ResourceExt};
use serde_json::Value;

use super::{CommandLine, Parse, flag, given, inherited, settings};
use crate::Flags;
use crate::connect::{self, explain, in_time, is_denied};

/// A command line may be parsed twice, and the cluster is asked once.
static FOUND: OnceLock<Found> = OnceLock::new();

#[derive(Default)]
struct Found {
    flags: Vec<OsString>,
    files: BTreeMap<PathBuf, String>,
}

/// The text that the operator's pod has at `path`, if a flag has been taken from its Deployment that
/// names this file.
pub fn mounted_file(path: &Path) -> Option<&'static str> {
    FOUND.get()?.files.get(path).map(String::as_str)
}

pub(super) fn flags<Cli: CommandLine>(
    command: &Command,
    own: &ArgMatches,
    parse: Parse<'_>,
) -> Vec<OsString> {
    let find = || {
        let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
        let found = tokio.block_on(find::<Cli>(command, own, parse));
        tokio.shutdown_background();
        found
    };
    FOUND.get_or_init(|| find().unwrap_or_default()).flags.clone()
}

/// An operator's Deployment, with its command line parsed.
struct Installed {
    key: String,
    namespace: String,
    /// Its pod's spec. The decoder of a typed one would be 300 KB of every binary.
    pod: Value,
    matches: ArgMatches,
}

/// It says nothing of a cluster that cannot be reached, since the command itself will.
async fn find<Cli: CommandLine>(
    command: &Command,
    own: &ArgMatches,
    parse: Parse<'_>,
) -> Option<Found> {
    let (name, flags) = (command.get_name(), Flags::from_arg_matches(own).ok()?);
    let client = connect::client(name, &flags).await.ok()?;
    let mut all = Vec::new();
    for deployment in list(&client, name, flags.namespace, own).await? {
        all.push(Installed::read(name, &deployment, parse)?);
    }
    Some(choose(all, command, own)?.settings::<Cli>(&client, command, own).await)
}

async fn list(
    client: &Client,
    name: &str,
    namespace: Option<String>,
    own: &ArgMatches,
) -> Option<Vec<DynamicObject>> {
    let kind = ApiResource::erase::<Deployment>(&());
    let deployments = match namespace.filter(|named| !named.is_empty()) {
        Some(namespace) => Api::namespaced_with(client.clone(), &namespace, &kind),
        None => Api::all_with(client.clone(), &kind),
    };
    let labels = format!("app.kubernetes.io/name={name},app.kubernetes.io/part-of=mc-operators");
    let listed = in_time(deployments.list(&ListParams::default().labels(&labels))).await;
    // The operator's own account, which comes with POD_NAMESPACE, never has that right.
    let is_user = own.value_source("namespace") != Some(ValueSource::EnvVariable);
    if let Some(denial) = listed.as_ref().err().filter(|error| is_user && is_denied(error)) {
        let why = explain(denial);
        note_defaults(why.split(';').next().unwrap_or_default());
    }
    Some(listed.ok()?.items)
}

/// The only one of `all`, or else the only one that has the settings which the user has typed.
fn choose(mut all: Vec<Installed>, command: &Command, own: &ArgMatches) -> Option<Installed> {
    if all.len() > 1 {
        let keys = Vec::from_iter(all.iter().map(|it| it.key.as_str())).join(" and ");
        let is_typed = |arg: &Arg| arg.get_id() != "namespace" && !given(own, arg).is_empty();
        all.retain(|it| {
            let mut typed = settings(command).filter(|arg| is_typed(arg) && !is_local(arg));
            typed.all(|arg| given(&it.matches, arg) == given(own, arg))
        });
        if all.len() != 1 {
            note_defaults(&format!("there are {keys}; give -n, or a flag that only one has"));
            return None;
        }
    }
    all.pop()
}

impl Installed {
    fn read(name: &str, deployment: &DynamicObject, parse: Parse<'_>) -> Option<Self> {
        let namespace = deployment.namespace().unwrap_or_default();
        let key = format!("{namespace}/{}", deployment.name_any());
        let pod = deployment.data["spec"]["template"]["spec"].clone();
        let line = items(&pod["containers"][0]["args"]).filter_map(Value::as_str);
        let Some(matches) = parse([name].into_iter().chain(line).map(Into::into).collect()) else {
            note_defaults(&format!("the Deployment {key} has flags that this release lacks"));
            return None;
        };
        Some(Self { key, namespace, pod, matches })
    }

    /// Those of its settings that the user has not given, and that hold on the user's machine.
    async fn settings<Cli: CommandLine>(
        self,
        client: &Client,
        command: &Command,
        own: &ArgMatches,
    ) -> Found {
        let Self { key, namespace, pod, matches } = self;
        let mut values = Vec::from_iter(inherited(command, &matches, own));
        for (arg, value) in variables::<Cli>(command, &pod, &namespace) {
            let source = own.value_source(arg.get_id().as_str());
            let is_open = source.is_none_or(|source| source == ValueSource::DefaultValue);
            if is_open && given(&matches, arg).is_empty() {
                values.push((arg, value.into()));
            }
        }
        let (mut found, mut left_out) = (Found::default(), Vec::new());
        for (arg, value) in values {
            let (name, flag) = (arg.get_long().unwrap_or_default(), flag(arg, &value));
            let is_unsafe = Cli::UNSAFE.iter().any(|word| flag.to_string_lossy().contains(word));
            if Cli::FILES.contains(&name)
                && let Some(text) = read_file(client, &namespace, &pod, value.as_ref()).await
            {
                found.files.insert(value.into(), text);
            } else if is_unsafe || is_local(arg) {
                left_out.push(format!(", without its --{name}"));
                continue;
            }
            found.flags.push(flag);
        }
        eprintln!("note: using the settings of the Deployment {key}{}", left_out.concat());
        found
    }
}

fn note_defaults(why: &str) {
    eprintln!("note: using only the flags given here, and not the operator's: {why}");
}

/// Whether `arg` says where the user's machine reads or connects. Hidden flags include such ones.
fn is_local(arg: &Arg) -> bool {
    let mut names = arg.get_value_names().into_iter().flatten();
    names.any(|name| ["FILE", "URL"].contains(&name.as_str()))
        || arg.is_hide_set()
        || arg.get_id() == "context"
}

/// The flags that the pod's variables and its namespace stand for.
fn variables<'a, Cli: CommandLine>(
    command: &'a Command,
    pod: &Value,
    namespace: &str,
) -> Vec<(&'a Arg, String)> {
    let value_of = |arg: &'a Arg| {
        if arg.get_id() == "namespace" {
            return Some((arg, namespace.to_owned()));
        }
        let named = Cli::VARIABLES.iter().find(|(_, flag)| arg.get_long() == Some(flag));
        let name = named.map(|(name, _)| *name).or(arg.get_env().and_then(|name| name.to_str()))?;
        let variable = items(&pod["containers"][0]["env"]).rfind(|it| it["name"] == name)?;
        Some((arg, variable["value"].as_str()?.to_owned()))
    };
    settings(command).filter_map(value_of).collect()
}

/// The text at `path`, if the pod mounts its folder from a ConfigMap.
async fn read_file(client: &Client, namespace: &str, pod: &Value, path: &Path) -> Option<String> {
    let mount = items(&pod["containers"][0]["volumeMounts"])
        .find(|mount| path.parent() == mount["mountPath"].as_str().map(Path::new))?;
    let volume = items(&pod["volumes"]).find(|volume| volume["name"] == mount["name"])?;
    let maps: Api<ConfigMap> = Api::namespaced(client.clone(), namespace);
    let map = in_time(maps.get(volume["configMap"]["name"].as_str()?)).await.ok()?;
    map.data?.remove(path.file_name()?.to_str()?)
}

fn items(list: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
