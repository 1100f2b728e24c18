//! Reads kubeconfig files as kubectl does, which takes more than kube's own parser.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use kube::config::{ExecConfig, Kubeconfig};
use serde_json::Value;

use crate::yaml;

const FILES: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];
const SWITCHES: [&str; 4] =
    ["insecure-skip-tls-verify", "disable-compression", "provideClusterInfo", "colors"];

/// The file `named`, or else those of `KUBECONFIG`, or else `~/.kube/config` if that exists. One that
/// was asked for and is broken is an error, so that no command falls back to another cluster.
pub(crate) fn find(named: Option<&Path>) -> Result<Option<Kubeconfig>> {
    let merge = |all: Kubeconfig, path: &PathBuf| Ok(all.merge(read(path)?)?);
    let paths = paths(named);
    (!paths.is_empty()).then(|| paths.iter().try_fold(Kubeconfig::default(), merge)).transpose()
}

/// The files that [`find`] reads.
pub(crate) fn paths(named: Option<&Path>) -> Vec<PathBuf> {
    if let Some(path) = named {
        return vec![path.to_owned()];
    }
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let listed =
        Vec::from_iter(std::env::split_paths(&listed).filter(|it| !it.as_os_str().is_empty()));
    let Some(first) = listed.first() else {
        let usual = std::env::home_dir().map(|home| home.join(".kube/config"));
        return Vec::from_iter(usual.filter(|path| path.exists()));
    };
    let existing = Vec::from_iter(listed.iter().filter(|path| path.exists()).cloned());
    if existing.is_empty() { vec![first.clone()] } else { existing }
}

fn read(path: &Path) -> Result<Kubeconfig> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    // PowerShell's `>` writes UTF-16.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    parse(&text, path.parent())
        .with_context(|| format!("cannot use the kubeconfig {}", path.display()))
}

/// Relative paths in `text` start at `folder`.
pub(crate) fn parse(text: &str, folder: Option<&Path>) -> Result<Kubeconfig> {
    // The parser's messages may quote a token.
    let malformed = || anyhow!("it is malformed; `kubectl config view` shows where");
    let text = text.trim_start_matches('\u{feff}');
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, yaml::options(text)?)
            .map_err(|_| malformed())?;
    documents.into_iter().try_fold(Kubeconfig::default(), |all, mut document| {
        normalise("", &mut document, folder);
        Ok(all.merge(serde_json::from_value(document).map_err(|_| malformed())?)?)
    })
}

fn normalise(key: &str, value: &mut Value, folder: Option<&Path>) {
    match value {
        _ if key == "extensions" || SWITCHES.contains(&key) => {}
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.iter_mut().for_each(|(key, value)| normalise(key, value, folder));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| normalise(key, item, folder)),
        Value::String(text) if key.ends_with("-data") => text.retain(|c| !c.is_ascii_whitespace()),
        Value::String(text) => {
            let is_path = FILES.contains(&key) || (key == "command" && text.contains('/'));
            if let Some(folder) = folder.filter(|_| is_path && !text.is_empty()) {
                *text = folder.join(&*text).to_string_lossy().into_owned();
            }
        }
        Value::Bool(_) | Value::Number(_) => *value = value.to_string().into(),
        Value::Null => {}
    }
}

/// Checks that a user's exec plugin can be run. kube's own error does not name it.
pub(crate) fn check_plugin(exec: Option<&ExecConfig>) -> Result<()> {
    let Some(command) = exec.and_then(|exec| exec.command.as_ref()) else { return Ok(()) };
    // A plugin may come with a PATH of its own.
    let mut variables = exec.into_iter().flat_map(|exec| &exec.env).flatten();
    let has_path = variables.any(|it| it.get("name").is_some_and(|name| name == "PATH"));
    ensure!(
        has_path || which::which(command).is_ok(),
        "the kubeconfig gets its credentials from the program {command}, which is not installed or not on PATH"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_kubectl_takes_is_read() {
        let text = "---\n# Mine\n---\nclusters:\n- name: 1\n  cluster:\n    insecure-skip-tls-verify: true\n    \
            certificate-authority-data: |\n      YWJj\n      ZGVm\nusers:\n- name: old\n  user:\n    \
            auth-provider: {name: gcp, config: null}\n    client-key: keys/a\n    tokenFile: /a\n...\n";
        let file = json!(parse(text, Some(Path::new("/home"))).unwrap());
        let cluster =
            json!({"insecure-skip-tls-verify": true, "certificate-authority-data": "YWJjZGVm"});
        assert_eq!(file["clusters"], json!([{"name": "1", "cluster": cluster}]));
        let user = &file["users"][0]["user"];
        assert_eq!([&user["client-key"], &user["tokenFile"]], ["/home/keys/a", "/a"]);
    }
}
