use std::collections::HashMap;
use std::fs::Permissions;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::*;

/// A finder with an empty PATH and cache, whose release sites are one loopback server of `files`.
fn finder(files: Vec<(String, Vec<u8>)>) -> (TempDir, Finder) {
    let (listener, files) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), HashMap::<_, _>::from_iter(files));
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let found = files.get(head[0].split(' ').nth(1).unwrap());
            let (status, body) = found.map_or((404, &[][..]), |body| (200, body));
            let length = body.len();
            write!(
                stream,
                "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n"
            )
            .unwrap();
            stream.write_all(body).unwrap();
        }
    });
    let dir = TempDir::new().unwrap();
    let sites = Sites {
        kubernetes: url.clone(),
        etcd: url.clone(),
        traefik: url.clone(),
        helm: url,
        proxy: None,
    };
    let (path, cache) = (dir.path().join("path").into(), dir.path().join("cache"));
    (dir, Finder { assets: None, path, cache, sites })
}

fn script(path: &Path, body: &str) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    // A child writes the script. If this process did, another test's fork could inherit the open
    // file, and running the script would fail with ETXTBSY.
    let mut writer = std::process::Command::new("sh");
    writer.args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" > "$2""#, "sh", body]).arg(path);
    assert!(writer.status().unwrap().success());
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    path.to_owned()
}

fn sha256(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&Sha256::digest(bytes))
}

fn tar_gz(entries: &[(&str, &str)]) -> Vec<u8> {
    let mut archive =
        tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    for (path, contents) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, path, contents.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

fn kubectl_release(contents: &str, published: &str) -> Vec<(String, Vec<u8>)> {
    let (os, arch) = download::platform().unwrap();
    let path = format!("/v1.34.3/bin/{os}/{arch}/kubectl");
    vec![(format!("{path}.sha256"), sha256(published.as_bytes()).into()), (path, contents.into())]
}

#[test]
fn assets_come_before_the_path_and_nothing_is_installed() {
    let (dir, mut finder) = finder(vec![]);
    let on_path = script(&dir.path().join("path/etcd"), "");
    assert_eq!(finder.find(Program::Etcd).unwrap(), on_path);
    let in_assets = script(&dir.path().join("assets/etcd"), "");
    finder.assets = Some(dir.path().join("assets"));
    assert_eq!(finder.find(Program::Etcd).unwrap(), in_assets);
    assert!(!finder.cache.exists());
}

#[test]
fn an_installer_is_asked_once_for_the_pinned_version_and_a_broken_one_is_passed_over() {
    let (dir, finder) = finder(vec![]);
    script(&dir.path().join("path/micromamba"), "exit 1");
    let record = r#"for last; do :; done; mkdir -p "$last/bin"; echo "$@" >> "$last/bin/etcd""#;
    let conda = script(&dir.path().join("path/conda"), record);
    let etcd = finder.find(Program::Etcd).unwrap();
    let asked = fs::read_to_string(&etcd).unwrap();
    assert!(
        asked.starts_with("create --yes etcd==3.4.16 --override-channels --channel conda-forge")
    );
    fs::remove_file(conda).unwrap();
    assert_eq!(finder.find(Program::Etcd).unwrap(), etcd);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "etcd is downloaded only for Linux")]
fn official_releases_are_downloaded_checked_and_unpacked() {
    let (os, arch) = download::platform().unwrap();
    let etcd = tar_gz(&[("etcd-v3.5.16/etcdctl", "other"), ("etcd-v3.5.16/etcd", "etcd itself")]);
    let helm = tar_gz(&[("linux/README.md", "other"), ("linux/helm", "helm itself")]);
    let etcd_name = format!("etcd-v3.5.16-{os}-{arch}.tar.gz");
    let helm_name = format!("helm-v4.2.0-{os}-{arch}.tar.gz");
    let etcd_sums = format!("{}  other.zip\n{}  {etcd_name}\n", sha256(b""), sha256(&etcd));
    let mut files = kubectl_release("kubectl itself", "kubectl itself");
    files.extend([
        ("/v3.5.16/SHA256SUMS".to_owned(), etcd_sums.into()),
        (format!("/v3.5.16/{etcd_name}"), etcd),
        (format!("/{helm_name}.sha256sum"), format!("{}  {helm_name}\n", sha256(&helm)).into()),
        (format!("/{helm_name}"), helm),
    ]);
    let (_dir, finder) = finder(files);
    for program in [Program::Etcd, Program::Helm, Program::Kubectl] {
        let path = finder.find(program).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("{} itself", program.name()));
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o755);
        assert_eq!(finder.installed(program), Some(path));
    }
}

#[test]
fn a_download_with_the_wrong_checksum_is_never_kept() {
    let (_dir, finder) = finder(kubectl_release("tampered", "kubectl itself"));
    let error = finder.find(Program::Kubectl).unwrap_err().to_string();
    assert!(error.contains("not the published"), "{error}");
    assert_eq!(finder.installed(Program::Kubectl), None);
}

#[test]
fn with_no_way_to_get_it_the_error_says_what_to_install() {
    let (_dir, finder) = finder(vec![]);
    let error = finder.find(Program::Helm).unwrap_err().to_string();
    assert!(error.contains("Put helm 4.2.0 or later on PATH"), "{error}");
    assert!(error.contains("kubernetes-helm=4.2.0") && error.contains("404"), "{error}");
}
