//! Which version a control plane may move to. Kubernetes and etcd both upgrade their data one minor
//! version at a time, and neither can go back.

use semver::Version;

/// The tags of a control plane's images.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Versions {
    pub kubernetes: String,
    pub etcd: String,
}

/// The control plane's flags and sidecars are tested from this version on.
const OLDEST: Version = Version::new(1, 31, 0);

impl Versions {
    /// Reads the value of [`keys::VERSIONS`](crate::conversion::keys::VERSIONS).
    pub(crate) fn read(text: &str) -> Option<Self> {
        let (kubernetes, etcd) = text.split_once(' ')?;
        Some(Self { kubernetes: kubernetes.to_owned(), etcd: etcd.to_owned() })
    }

    pub(super) fn write(&self) -> String {
        format!("{} {}", self.kubernetes, self.etcd)
    }
}

/// The tag of Kubernetes' images for the version `wanted`, unless it cannot follow `last`.
pub(crate) fn kubernetes(wanted: &str, last: Option<&str>) -> Result<String, String> {
    let tag = format!("v{}", wanted.trim().trim_start_matches('v'));
    check("Kubernetes", if parse(&tag).is_some() { &tag } else { wanted }, last)?;
    match parse(&tag).is_some_and(|version| version < OLDEST) {
        true => Err(format!("Kubernetes {tag} is too old; choose v{OLDEST} or later")),
        false => Ok(tag),
    }
}

pub(super) fn etcd(wanted: &str, last: Option<&str>) -> Result<String, String> {
    check("etcd", wanted.trim(), last).map(|()| wanted.trim().to_owned())
}

/// Whether data that `written` has stored can be read by `running`.
pub(crate) fn can_read(running: &str, written: &str) -> bool {
    parse(running).zip(parse(written)).is_some_and(|(running, written)| {
        running.major == written.major && running.minor.wrapping_sub(written.minor) <= 1
    })
}

fn check(program: &str, wanted: &str, last: Option<&str>) -> Result<(), String> {
    let new = parse(wanted)
        .ok_or_else(|| format!("{wanted:?} is no version of {program}; give all three numbers"))?;
    let Some((last, old)) = last.and_then(|last| Some((last, parse(last)?))) else { return Ok(()) };
    if new < old {
        return Err(format!(
            "{program} cannot go back from {last} to {wanted}, which may not read its data"
        ));
    }
    if !can_read(wanted, last) {
        return Err(format!(
            "{program} cannot skip from {last} to {wanted}; upgrade to {}.{} first",
            old.major,
            old.minor.saturating_add(1)
        ));
    }
    Ok(())
}

/// A suffix, as in `3.6.5-0`, counts builds and not releases.
fn parse(tag: &str) -> Option<Version> {
    let version =
        Version::parse(tag.trim_start_matches('v')).ok().filter(|it| it.build.is_empty())?;
    Some(Version::new(version.major, version.minor, version.patch))
}
