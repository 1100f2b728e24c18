//! A file with keys in it. Only its owner can read it, and it appears whole or not at all.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

pub(super) struct NewFile {
    pub contents: NamedTempFile,
    path: PathBuf,
}

impl NewFile {
    pub(super) fn begin(path: &Path) -> Result<Self> {
        ensure!(!path.exists(), "{} exists; remove it, or choose another file", path.display());
        let contents = NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""));
        Ok(Self {
            contents: contents.with_context(|| format!("cannot write {}", path.display()))?,
            path: path.to_owned(),
        })
    }

    pub(super) fn finish(self) -> Result<()> {
        self.contents.as_file().sync_all()?;
        let kept = self.contents.persist_noclobber(&self.path);
        kept.map(drop).with_context(|| format!("cannot write {}", self.path.display()))
    }
}
