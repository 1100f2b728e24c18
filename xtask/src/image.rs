//! Writes a container image as an OCI archive, without a daemon. The same files give the same
//! bytes: nothing in it has a time, an owner or an order that comes from this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use data_encoding::{BASE64, HEXLOWER};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

/// Where every image has its program.
const ENTRY_POINT: &str = "/operator";

/// The user that the charts run as.
const USER: &str = "65532:65532";

/// The files of a one-layer image.
#[derive(Default)]
pub struct Image {
    /// Each file's mode and contents, by its path without the leading slash.
    files: BTreeMap<PathBuf, (u32, Vec<u8>)>,
}

impl Image {
    /// An image that runs `binary`, and has Mozilla's CA roots where TLS libraries look first.
    pub fn of(binary: &Path) -> Result<Self> {
        let mut image = Self::default();
        image.add_program(Path::new(ENTRY_POINT), binary)?;
        if let Some(name) = binary.file_name().and_then(|name| companion(name.to_str()?)) {
            image.add_program(&Path::new("/").join(name), &binary.with_file_name(name))?;
        }
        image.files.insert("etc/ssl/certs/ca-certificates.crt".into(), (0o644, ca_roots().into()));
        Ok(image)
    }

    /// Adds the executable file `source` at the absolute `path`.
    pub fn add_program(&mut self, path: &Path, source: &Path) -> Result<()> {
        let bytes =
            fs::read(source).with_context(|| format!("cannot read {}", source.display()))?;
        self.files.insert(path.strip_prefix("/")?.to_owned(), (0o755, bytes));
        Ok(())
    }

    /// The archive of this image under `name`, which is `repository:tag`.
    pub fn archive(&self, name: &str, compression: Compression) -> Result<Vec<u8>> {
        let (_, tag) = name.rsplit_once(':').context("an image's name needs a tag")?;
        let mut archive = BTreeMap::new();
        let mut blob = |media_type: &str, bytes: Vec<u8>| {
            let (sum, size) = (sha256(&bytes), bytes.len());
            let path = format!("blobs/sha256/{sum}");
            archive.insert(PathBuf::from(&path), (0o644, bytes));
            let media_type = format!("application/vnd.oci.image.{media_type}");
            (
                path,
                json!({"mediaType": media_type, "digest": format!("sha256:{sum}"), "size": size}),
            )
        };
        let bytes = |value: Value| value.to_string().into_bytes();

        let files = tar(&self.files)?;
        let (layer_path, layer) = blob("layer.v1.tar+gzip", gzip(&files, compression)?);
        let config = json!({
            "architecture": architecture()?,
            "os": "linux",
            "config": {"Entrypoint": [ENTRY_POINT], "User": USER},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&files))]},
        });
        let (config_path, config) = blob("config.v1+json", bytes(config));
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config,
            "layers": [layer],
        });
        let (_, mut manifest) = blob("manifest.v1+json", bytes(manifest));
        manifest["annotations"] =
            json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": tag});

        let listings = [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
            // `docker load` reads this file.
            (
                "manifest.json",
                json!([{"Config": config_path, "RepoTags": [name], "Layers": [layer_path]}]),
            ),
        ];
        archive.extend(listings.map(|(path, listing)| (path.into(), (0o644, bytes(listing)))));
        tar(&archive)
    }
}

/// The second program that ships with `operator`, if it has one.
pub fn companion(operator: &str) -> Option<&'static str> {
    (operator == "vc-syncer").then_some("vn-agent")
}

/// Validates the registry prefix of image names, and returns it without a trailing slash.
///
/// # Errors
///
/// If it does not begin with a host. Runtimes would then take it for an account on Docker Hub.
pub fn registry(text: &str) -> Result<String> {
    let text = text.trim_end_matches('/');
    let (host, path) = text.split_once('/').unwrap_or((text, "path"));
    let (name, port) = host.split_once(':').unwrap_or((host, "443"));
    let only = |text: &str, more: &str| {
        text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || more.contains(c))
    };
    ensure!(
        (host == "localhost" || host.contains(['.', ':']))
            && port.parse::<u16>().is_ok()
            && name.split('.').all(|label| !label.is_empty() && only(label, "-"))
            && path.split('/').all(|part| !part.is_empty() && only(part, "._-")),
        "expected a host and perhaps a path, in lower case, such as registry.example.com/platform"
    );
    Ok(text.to_owned())
}

/// This machine's architecture, as images name it.
pub fn architecture() -> Result<&'static str> {
    match (std::env::consts::OS, std::env::consts::ARCH) {
        ("linux", "x86_64") => Ok("amd64"),
        ("linux", "aarch64") => Ok("arm64"),
        (os, arch) => bail!("images are built on Linux, not on {os} {arch}; use the Dockerfile"),
    }
}

/// The SHA-256 of `bytes`, in hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    HEXLOWER.encode(&Sha256::digest(bytes))
}

/// A tar file of `files`, each with its mode, and of the folders that they are in.
pub fn tar(files: &BTreeMap<PathBuf, (u32, Vec<u8>)>) -> Result<Vec<u8>> {
    let mut builder = Builder::new(Vec::new());
    let mut append = |path: &Path, kind, mode, bytes: &[u8]| {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(bytes.len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        builder.append_data(&mut header, path, bytes)
    };
    let folders: BTreeSet<_> = files.keys().flat_map(|path| path.ancestors().skip(1)).collect();
    for folder in folders.into_iter().filter(|folder| !folder.as_os_str().is_empty()) {
        append(folder, EntryType::Directory, 0o755, &[])?;
    }
    for (path, (mode, bytes)) in files {
        append(path, EntryType::Regular, *mode, bytes)?;
    }
    Ok(builder.into_inner()?)
}

/// `bytes` in gzip's format, without a time or a name.
pub fn gzip(bytes: &[u8], compression: Compression) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), compression);
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}

/// Mozilla's CA roots in PEM. They come from a crate, not this machine, so Cargo.lock pins them.
fn ca_roots() -> String {
    let pem = |der: &[u8]| {
        let lines: String = der.chunks(48).map(|line| BASE64.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|root| pem(root)).collect()
}
