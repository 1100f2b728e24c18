//! The `status` command: what can be installed here?

use std::fmt::Write as _;

use mc_core::redact;
use mc_runtime::Runtime;
use mc_runtime::cache::Cached;
use mc_runtime::output::{self, Format};
use serde::Serialize;
use serde_json::Value;

use crate::api::{Manifest, RELEASE, Range, bare};
use crate::flags::Options;
use crate::mirrors::names_any;
use crate::plan::Subject;
use crate::snapshot::{Caches, Snapshot};

/// Changes only when a field of the JSON is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    version: u32,
    manifests: Vec<Entry>,
    /// The artifact sets that match no manifest.
    unmatched_sets: Vec<String>,
    problems: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    kind: &'static str,
    name: String,
    /// For the global manifest: the name of the manifest that it copies.
    origin: Option<String>,
    release: Option<String>,
    kubean_version: String,
    /// Whether the operator would write nothing to it.
    up_to_date: bool,
    job_image: String,
    mirrors: Value,
    /// Why it has no mirrors, if it has none.
    #[serde(skip)]
    why_no_mirrors: String,
    components: Vec<Component>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Component {
    name: String,
    default: String,
    /// Empty if any version is supported.
    supported: Vec<String>,
    /// On site and supported.
    installable: Vec<String>,
    /// On site and not supported.
    unsupported: Vec<String>,
}

pub(crate) async fn print(
    runtime: &mut Runtime,
    options: &Options,
    format: Format,
) -> anyhow::Result<()> {
    let generations = Caches::watch(runtime, options);
    runtime.sync().await?;
    let sites: Vec<_> = generations.iter().map(Caches::snapshot).collect::<Result<_, _>>()?;
    let mut report = Report { version: FORMAT_VERSION, ..Report::default() };
    sites.iter().for_each(|snapshot| report.add(snapshot));
    if sites.iter().all(|snapshot| snapshot.schema.is_none()) {
        report.problems.push("neither of Kubean's manifest CRDs is installed".to_owned());
    }
    format.print(report, |report| report.text().unwrap_or_default())
}

impl Report {
    fn add(&mut self, snapshot: &Snapshot) {
        self.manifests.extend(snapshot.manifests.iter().map(|manifest| entry(snapshot, manifest)));
        for finding in snapshot.warnings() {
            let kind = match finding.subject {
                Subject::ConfigMap => "ConfigMap",
                Subject::Manifest => snapshot.generation.manifest_kind,
                Subject::Set => snapshot.generation.set_kind,
            };
            self.problems.push(format!("{kind} {}: {}", finding.target.key, finding.warning));
        }
        self.unmatched_sets.extend(
            snapshot
                .sets
                .iter()
                .filter(|set| !snapshot.is_matched(set))
                .map(|set| set.target.key.name.clone()),
        );
        self.problems.extend(snapshot.doubt_about_namespace());
        self.problems.extend(snapshot.public_image());
    }

    fn text(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        for entry in &self.manifests {
            let facts = [
                entry.origin.as_ref().map(|origin| format!("a copy of {origin}")),
                Some(format!("Kubean {}", entry.kubean_version))
                    .filter(|_| !entry.kubean_version.is_empty()),
                entry.release.as_ref().map(|release| format!("release {release}")),
                (!entry.up_to_date).then(|| "OUT OF DATE".to_owned()),
            ];
            writeln!(
                text,
                "{} {}{}",
                entry.kind,
                entry.name,
                String::from_iter(facts.iter().flatten().map(|fact| format!(", {fact}")))
            )?;
            writeln!(
                text,
                "  job image: {}",
                if entry.job_image.is_empty() { "none" } else { &entry.job_image }
            )?;
            let mirrors = if !names_any(&entry.mirrors) {
                String::new()
            } else {
                serde_saphyr::to_string(&entry.mirrors).unwrap_or_default()
            };
            writeln!(
                text,
                "  mirrors:{}",
                if mirrors.is_empty() { &entry.why_no_mirrors } else { "" }
            )?;
            mirrors.lines().try_for_each(|line| writeln!(text, "    {line}"))?;
            let table = output::table(
                ["COMPONENT", "ON SITE", "DEFAULT", "SUPPORTED"],
                entry.components.iter().map(Component::row),
            );
            table.lines().try_for_each(|line| writeln!(text, "  {line}"))?;
            writeln!(text)?;
        }
        if self.manifests.is_empty() {
            writeln!(text, "There are no manifests.")?;
        }
        self.problems.iter().try_for_each(|problem| writeln!(text, "Warning: {problem}"))?;
        Ok(text)
    }
}

fn entry(snapshot: &Snapshot, manifest: &Cached<Manifest>) -> Entry {
    let name = manifest.target.key.name.clone();
    let source = snapshot.latest().filter(|_| snapshot.is_global(&name));
    let (supported, on_site) =
        (manifest.supported(), snapshot.on_site(&name, source.unwrap_or(manifest)));
    let only_on_site = on_site.named().filter(|(name, _)| supported.find(name).is_none());
    let component = |(name, _): (String, _)| {
        let Range { default_version, version_range, .. } =
            supported.find(&name).cloned().unwrap_or_default();
        let here = on_site.find(&name).into_iter().flat_map(|range| range.version_range.clone());
        let (installable, unsupported) = here
            .partition(|version| supported.find(&name).is_none_or(|range| range.supports(version)));
        Component {
            name,
            default: default_version,
            supported: version_range,
            installable,
            unsupported,
        }
    };
    let [mirrors, job_image] =
        [manifest.mirrors.clone(), manifest.available.kubespray_image.clone().into()].map(
            |mut shown| {
                redact::passwords(&mut shown, &|_| "(hidden)".to_owned());
                shown
            },
        );
    Entry {
        kind: snapshot.generation.manifest_kind,
        origin: source.map(|source| source.target.key.name.clone()),
        release: manifest.labels.get(RELEASE).cloned(),
        kubean_version: manifest.kubean_version().to_owned(),
        up_to_date: snapshot.plan(&name).is_empty(),
        job_image: job_image.as_str().unwrap_or_default().to_owned(),
        mirrors,
        why_no_mirrors: format!(" none, since {}", snapshot.why_no_mirrors()),
        components: supported.named().chain(only_on_site).map(component).collect(),
        name,
    }
}

impl Component {
    fn row(&self) -> [String; 4] {
        let unsupported = self.unsupported.iter().map(|version| format!("{version} (unsupported)"));
        let on_site =
            Vec::from_iter(self.installable.iter().cloned().chain(unsupported)).join(", ");
        [
            self.name.clone(),
            if on_site.is_empty() { "-".to_owned() } else { on_site },
            self.default.clone(),
            summary(&self.supported),
        ]
    }
}

/// Abbreviates `versions` for the table. A range can have fifty, which only the JSON lists in full.
fn summary(versions: &[String]) -> String {
    let numbers = |version: &String| {
        bare(version).split('.').map(|part| part.parse().ok()).collect::<Option<Vec<u32>>>()
    };
    let numbered = versions.iter().filter_map(|version| Some((numbers(version)?, version)));
    match numbered.clone().min().zip(numbered.max()) {
        _ if versions.is_empty() => "any".to_owned(),
        Some(((_, lowest), (_, highest))) if versions.len() > 4 => {
            format!("{} versions, {lowest} to {highest}", versions.len())
        }
        _ => versions.join(", "),
    }
}
