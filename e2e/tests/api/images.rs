//! The OCI archives. That a runtime takes them is for the node tier to show.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::read::GzDecoder;
use libtest_mimic::Trial;
use mc_e2e::Bed;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use xtask::image::{Image, registry, sha256};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![&[] =>
        an_image_has_a_program_and_ca_roots_and_nothing_of_this_machine,
        a_registry_begins_with_a_host,
    ]
}

fn files(tar: impl Read) -> Result<BTreeMap<String, (u32, Vec<u8>)>> {
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(tar).entries()? {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        entry.read_to_end(&mut bytes)?;
        let header = entry.header();
        assert_eq!((header.mtime()?, header.uid()?, header.gid()?), (0, 0, 0));
        if header.entry_type().is_file() {
            files.insert(entry.path()?.display().to_string(), (header.mode()?, bytes));
        }
    }
    Ok(files)
}

async fn an_image_has_a_program_and_ca_roots_and_nothing_of_this_machine(bed: &Bed) -> Result<()> {
    let name = "registry.example.com:5000/team/operator:1.2.3";
    let build = |file| Image::of(&bed.write(file, "program")?)?.archive(name, Compression::fast());
    let archive = build("one")?;
    assert!(archive == build("two")?);

    let archive = files(&archive[..])?;
    let blob = |descriptor: &Value| -> Result<&[u8]> {
        let digest = descriptor["digest"].as_str().context("no digest")?;
        let (_, bytes) = &archive[&format!("blobs/{}", digest.replace(':', "/"))];
        assert_eq!(
            (format!("sha256:{}", sha256(bytes)), json!(bytes.len())),
            (digest.to_owned(), descriptor["size"].clone())
        );
        Ok(bytes)
    };
    let index: Value = serde_json::from_slice(&archive["index.json"].1)?;
    assert_eq!(index["manifests"][0]["annotations"]["io.containerd.image.name"], name);
    assert_eq!(index["manifests"][0]["annotations"]["org.opencontainers.image.ref.name"], "1.2.3");
    let manifest: Value = serde_json::from_slice(blob(&index["manifests"][0])?)?;
    let config: Value = serde_json::from_slice(blob(&manifest["config"])?)?;
    assert_eq!(config["config"], json!({"Entrypoint": ["/operator"], "User": "65532:65532"}));

    let layer = files(GzDecoder::new(blob(&manifest["layers"][0])?))?;
    let bundle = "etc/ssl/certs/ca-certificates.crt";
    assert_eq!(Vec::from_iter(layer.keys()), [bundle, "operator"]);
    assert_eq!((&layer["operator"], layer[bundle].0), (&(0o755, b"program".to_vec()), 0o644));
    let roots = CertificateDer::pem_slice_iter(&layer[bundle].1).collect::<Result<Vec<_>, _>>()?;
    let (usable, unusable) = RootCertStore::empty().add_parsable_certificates(roots);
    assert!(usable > 100 && unusable == 0, "{usable} and {unusable}");
    Ok(())
}

async fn a_registry_begins_with_a_host(_: &Bed) -> Result<()> {
    for good in ["localhost", "localhost:5000", "registry.example.com/a/b_c"] {
        assert_eq!(registry(&format!("{good}/"))?, good);
    }
    for bad in [
        "",
        ".",
        "a.b:port",
        "team",
        "https://example.com",
        "example.com/Team",
        "example.com//a",
        "a.b/c:tag",
    ] {
        assert!(registry(bad).is_err(), "{bad}");
    }
    Ok(())
}
