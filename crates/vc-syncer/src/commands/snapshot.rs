//! `tenant snapshot`, and its file: lines of JSON in gzip, first a [`Header`] and then etcd's entries.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use data_encoding::BASE64;
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use k8s_openapi::jiff::Timestamp;
use mc_runtime::output;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::etcd::{Entry, Etcd, FIRST};
use super::new_file::NewFile;
use super::tenant::{Tenant, progress};
use crate::api::phase;
use crate::control_plane::pki::ROOTS;
use crate::conversion::names::SYSTEM;

const FORMAT: u64 = 1;

/// The entry of the namespace whose uid identifies a control plane.
const IDENTITY: &[u8] = b"/registry/namespaces/kube-system";

/// This Lease names the syncer that serves the tenant now, and would keep out one in another cluster.
const LEASE: &[u8] = b"/registry/leases/kube-node-lease/vc-syncer-v1";

/// It has no `Debug`, since it has keys.
#[derive(Deserialize, Serialize)]
pub(super) struct Header {
    format: u64,
    /// The cluster key.
    pub tenant: String,
    pub taken: String,
    pub kubernetes: String,
    /// The uid of `kube-system`.
    pub identity: String,
    pub pki: BTreeMap<String, String>,
}

pub(super) async fn save(tenant: &Tenant<'_>, path: &Path) -> Result<()> {
    let (found, mut file) = (tenant.get_hosted().await?, NewFile::begin(path)?);
    let cluster_key = &found.tenant.key;
    let namespaces = tenant.all_namespaces().await?;
    let system = namespaces.iter().find(|it| it.owner == tenant.key && it.namespace == SYSTEM);
    let runs = [phase::RUNNING, phase::ERROR].contains(&&*found.phase);
    let known = system.zip(found.version.clone()).filter(|_| runs);
    let (system, kubernetes) =
        known.with_context(|| format!("{} does not run: {}", tenant.key, progress(&found)))?;
    let pki = tenant.pki(cluster_key).await?;
    let header = Header {
        format: FORMAT,
        tenant: cluster_key.clone(),
        taken: format!("{:.0}", Timestamp::now()),
        kubernetes,
        identity: system.uid.clone(),
        pki: ROOTS.map(|file| (file.to_owned(), pki.get(file).to_owned())).into(),
    };

    let (mut out, lease) =
        (GzEncoder::new(&mut file.contents, Compression::default()), BASE64.encode(LEASE));
    let mut write = |line: Value| anyhow::Ok(out.write_all(format!("{line}\n").as_bytes())?);
    write(json!(header))?;
    let mut etcd = Etcd::connect(tenant.runtime.client(), cluster_key, &pki).await?;
    etcd.read_all(|entry| if entry.key == lease { Ok(()) } else { write(json!(entry)) }).await?;
    out.finish()?;
    let (_, count) = verify(file.contents.path())
        .context("its etcd is not the one that has been synced; restore it")?;
    file.finish()?;
    output::print(&format!(
        "{} has {count} objects of {cluster_key}, with its Secrets and the key of its CA.\n",
        path.display()
    ));
    Ok(())
}

/// Reads the whole file, and returns its header and the number of its entries.
pub(super) fn verify(path: &Path) -> Result<(Header, usize)> {
    check(File::open(path)?)
}

pub(super) fn entries(path: &Path) -> Result<impl Iterator<Item = Result<Entry>>> {
    Ok(read(File::open(path)?)?.1)
}

fn check(file: impl Read) -> Result<(Header, usize)> {
    let ((header, entries), mut count, mut has_identity) = (read(file)?, 0, false);
    for entry in entries {
        let entry = entry?;
        let (key, value) =
            (BASE64.decode(entry.key.as_bytes())?, BASE64.decode(entry.value.as_bytes())?);
        ensure!(key.starts_with(FIRST), "it has a key that is no API server's");
        has_identity |=
            key == IDENTITY && memchr::memmem::find(&value, header.identity.as_bytes()).is_some();
        count += 1;
    }
    ensure!(has_identity, "it lacks the namespace kube-system with the uid {}", header.identity);
    Ok((header, count))
}

fn read(file: impl Read) -> Result<(Header, impl Iterator<Item = Result<Entry>>)> {
    const FOREIGN: &str = "it is not a file that `vc-syncer tenant snapshot` has written";
    let mut lines = BufReader::new(MultiGzDecoder::new(file)).lines();
    let header = lines
        .next()
        .and_then(|line| serde_json::from_str::<Value>(&line.ok()?).ok())
        .context(FOREIGN)?;
    let format = header["format"].as_u64().context(FOREIGN)?;
    ensure!(format == FORMAT, "it has the format {format}, which needs a later vc-syncer");
    // The parser's messages may quote a key.
    let header = serde_json::from_value(header).ok().context(FOREIGN)?;
    Ok((
        header,
        lines.map(|line| {
            line.ok()
                .and_then(|line| serde_json::from_str(&line).ok())
                .context("it is damaged or cut short")
        }),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The format 1, which every later release must read.
    const HEADER: &str = r#"{"format":1,"tenant":"blue","taken":"2027-01-01T00:00:00Z","kubernetes":"v1.34.3","identity":"abc","pki":{"ca.key":"k"}}"#;

    fn file(header: &str, key: &[u8], value: &str) -> Vec<u8> {
        let mut out = GzEncoder::new(Vec::new(), Compression::none());
        writeln!(
            out,
            "{header}\n{}",
            json!({"key": BASE64.encode(key), "value": BASE64.encode(value.as_bytes())})
        )
        .unwrap();
        out.finish().unwrap()
    }

    fn outcome(file: &[u8]) -> String {
        check(file).map_or_else(
            |error| error.to_string(),
            |(header, count)| format!("{} {count}", header.tenant),
        )
    }

    #[test]
    fn only_a_whole_snapshot_of_the_known_control_plane_is_accepted() {
        let whole = file(HEADER, IDENTITY, "uid abc");
        assert_eq!(outcome(&whole), "blue 1");
        assert!((0..whole.len()).all(|length| check(&whole[..length]).is_err()));
        for (bad, why) in [
            (HEADER.as_bytes().to_vec(), "not a file that"),
            (file(&HEADER.replace(":1,", ":2,"), IDENTITY, "abc"), "the format 2"),
            (file(HEADER, IDENTITY, "another"), "lacks the namespace"),
            (file(HEADER, b"other", "abc"), "no API server's"),
        ] {
            assert!(outcome(&bad).contains(why), "{}", outcome(&bad));
        }
    }

    #[test]
    fn fuzz_snapshot() {
        mc_fuzz::bytes(&[&file(HEADER, IDENTITY, "abc")], |file| {
            read(file).map(|(_, entries)| entries.take(10).count()).is_ok()
        });
    }
}
