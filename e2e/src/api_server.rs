//! A kube-apiserver process, and the credentials that go with it.

use std::path::PathBuf;

use anyhow::Result;

use crate::bench::AUDIT_POLICY;
use crate::etcd::Etcd;
use crate::programs::{Program, find};
use crate::{Authority, Bed, ClusterOptions, Process, free_port};

pub(crate) struct ApiServer {
    pub port: u16,
    pub process: Process,
    pub config: ServerConfig,
}

/// What stays the same when a server is started again, or from a backup.
#[derive(Clone)]
pub(crate) struct ServerConfig {
    /// The bed that has its files and its first etcd.
    pub bed: Bed,
    pub authority: Authority,
    /// The administrator's bearer token.
    pub token: String,
    pub etcd_prefix: String,
    program: PathBuf,
    args: Vec<String>,
}

const SIGNING_KEY: &str = "--service-account-signing-key-file";

impl ServerConfig {
    /// The path of the key that signs ServiceAccounts' tokens.
    pub(crate) fn signing_key(&self) -> &str {
        let mut flags = self.args.iter().filter_map(|arg| arg.split_once('='));
        flags.find(|(flag, _)| *flag == SIGNING_KEY).map_or("", |(_, path)| path)
    }
}

impl ApiServer {
    /// Starts the server of a new cluster, and does not wait for it.
    pub(crate) async fn spawn(bed: &Bed, name: &str, options: ClusterOptions) -> Result<Self> {
        let token = format!("{:032x}", fastrand::u128(..));
        let (authority, signing) = (Authority::new(name)?, rcgen::KeyPair::generate()?);
        let serving = authority.issue("kube-apiserver", &["127.0.0.1"])?;
        // vn-agent identifies a tenant by its client certificate, so that has the cluster's name.
        let caller = authority.issue(name, &[])?;
        let etcd = bed.etcd().await?;

        let mut args = vec![
            format!("--etcd-prefix=/{name}"),
            format!("--service-cluster-ip-range={}", options.service_range),
        ];
        let fixed = [
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--enable-priority-and-fairness=false",
            // The strictest clusters have this on, so the charts' roles must satisfy it.
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--service-account-issuer=https://kubernetes.default.svc",
        ];
        args.extend(fixed.map(str::to_owned));
        args.extend(etcd.is_outdated.then(|| "--feature-gates=WatchList=false".to_owned()));
        let mut files = vec![
            ("--tls-cert-file", "tls.crt", serving.certificate),
            ("--tls-private-key-file", "tls.key", serving.key),
            ("--kubelet-client-certificate", "caller.crt", caller.certificate),
            ("--kubelet-client-key", "caller.key", caller.key),
            ("--service-account-key-file", "sa.pub", signing.public_key_pem()),
            (SIGNING_KEY, "sa.key", signing.serialize_pem()),
            ("--token-auth-file", "tokens.csv", format!("{token},admin,1,system:masters\n")),
        ];
        if let Some(log) = bed.audit_log(name) {
            files.push(("--audit-policy-file", "audit-policy.yaml", AUDIT_POLICY.to_owned()));
            args.push(format!("--audit-log-path={}", log.display()));
            // The size is in megabytes. The benchmark keeps the log open, so it must never rotate.
            args.push("--audit-log-maxsize=1000000".to_owned());
        }
        for (flag, suffix, contents) in files {
            let file = bed.write(&format!("{name}-{suffix}"), contents)?;
            args.push(format!("{flag}={}", file.display()));
        }

        let program = if options.is_older { Program::OlderApiServer } else { Program::ApiServer };
        let config = ServerConfig {
            bed: bed.clone(),
            authority,
            token,
            etcd_prefix: format!("/{name}"),
            program: find(program)?,
            args,
        };
        config.spawn(bed, name, etcd, free_port()?)
    }
}

impl ServerConfig {
    /// Starts a server that belongs to `bed`.
    pub(crate) fn spawn(&self, bed: &Bed, name: &str, etcd: &Etcd, port: u16) -> Result<ApiServer> {
        let mut command = bed.command(&self.program);
        command.args(&self.args);
        command.args([format!("--etcd-servers={}", etcd.url), format!("--secure-port={port}")]);
        let process = bed.spawn(&format!("{name}-kube-apiserver"), &mut command)?;
        Ok(ApiServer { port, process, config: self.clone() })
    }
}
