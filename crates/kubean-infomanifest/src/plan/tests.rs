use std::sync::Arc;

use mc_runtime::cache::{Meta, Projection};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::Deserialize;

use super::*;
use crate::api::{CURRENT, Generation, ORIGIN_ANNOTATION};
use crate::compat::LEGACY;
use crate::flags::Options;
use crate::mirrors::Schema;

const GLOBAL: &str = "manifest-global";

/// Objects as an API server holds them.
#[derive(Clone)]
struct Cluster {
    generation: &'static Generation,
    options: Options,
    manifests: Vec<Value>,
    sets: Vec<Value>,
    mirrors: Option<&'static str>,
    job_registry: Option<&'static str>,
}

fn cached<P: Projection>(object: &Value) -> Arc<Cached<P>> {
    let meta = Meta::deserialize(&object["metadata"]).unwrap();
    Arc::new(Cached {
        target: meta.target(),
        value: P::project(meta, P::Body::deserialize(object).unwrap()).unwrap(),
    })
}

impl Cluster {
    fn of(generation: &'static Generation, manifests: &[Value], sets: &[Value]) -> Self {
        let options = Options {
            kubean_namespace: None,
            mode: Mode::Shared,
            global: true,
            omit_passwords: false,
        };
        Self {
            generation,
            options,
            manifests: manifests.to_vec(),
            sets: sets.to_vec(),
            mirrors: None,
            job_registry: None,
        }
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            generation: self.generation,
            options: self.options.clone(),
            manifests: self.manifests.iter().map(cached).collect(),
            sets: self.sets.iter().map(cached).collect(),
            schema: Some(cached::<Schema>(&json!({"metadata": {}, "spec": {}}))),
            local_service: self
                .mirrors
                .map(|text| cached(&json!({"metadata": {}, "data": {"localService": text}}))),
            has_config: self.job_registry.is_some(),
            job_registry: self.job_registry.filter(|it| !it.is_empty()).map(str::to_owned),
            now: "2026-01-01T01:00:00Z".parse().unwrap(),
        }
    }

    /// Makes each manifest's writes once, checks that this was enough, and returns how many they were.
    fn converge(&mut self) -> usize {
        let (snapshot, mut count) = (self.snapshot(), 0);
        let mut names = Vec::from_iter(
            snapshot
                .manifests
                .iter()
                .map(|it| it.target.key.name.as_str())
                .filter(|name| *name != self.generation.global),
        );
        names.push(self.generation.global);
        for name in &names {
            for write in snapshot.plan(name) {
                count += 1;
                match write {
                    Write::Create(object) => self.manifests.push(object),
                    Write::Patch(patch) => self.edit(name, &patch),
                    Write::PatchStatus(status) => self.edit(name, &json!({"status": status})),
                    Write::Delete => self.remove(name),
                }
            }
        }
        assert!(
            names.iter().all(|name| self.snapshot().plan(name).is_empty()),
            "a second pass would write"
        );
        count
    }

    fn edit(&mut self, name: &str, patch: &Value) {
        json_patch::merge(
            self.manifests.iter_mut().find(|it| it["metadata"]["name"] == name).unwrap(),
            patch,
        );
    }

    fn remove(&mut self, name: &str) {
        self.manifests.retain(|it| it["metadata"]["name"] != name);
    }

    /// A field of a manifest, after converging.
    fn settled(&mut self, name: &str, pointer: &str) -> Value {
        self.converge();
        let manifest = self.manifests.iter().find(|it| it["metadata"]["name"] == name);
        manifest.and_then(|it| it.pointer(pointer)).cloned().unwrap_or_default()
    }

    fn warnings(&self) -> Vec<String> {
        self.snapshot()
            .warnings()
            .iter()
            .map(|it| format!("{} {}: {}", it.warning.reason, it.target.key, it.warning))
            .collect()
    }
}

/// The manifest of a Kubean chart, made at `minute`.
fn chart(name: &str, version: &str, minute: u8) -> Value {
    let metadata = json!({"name": name, "creationTimestamp": format!("2026-01-01T00:{minute:02}:00Z"), "labels": {RELEASE: "master"}});
    let components = json!([{"name": "kube", "versionRange": ["1.30.0", "1.31.0"]}, {"name": "cilium", "versionRange": []}]);
    json!({"metadata": metadata, "spec": {"kubeanVersion": version, "components": components}})
}

/// That of a Kubespray release.
fn release_line(name: &str, minute: u8) -> Value {
    let mut manifest = chart(name, "", minute);
    manifest["metadata"]["labels"][RELEASE] = "2.27".into();
    manifest["metadata"]["annotations"] = json!({RELEASE: "2.27", COMMIT: "abc"});
    manifest
}

fn set(name: &str, release: Option<&str>, kube: &[&str]) -> Value {
    let labels = Value::from_iter(release.map(|release| (RELEASE, release)));
    let spec = json!({"items": [{"name": "kube", "versionRange": kube}, {"name": "cilium"}], "docker": [{"os": "redhat-7", "versionRange": ["v20"]}]});
    json!({"metadata": {"name": name, "labels": labels}, "spec": spec})
}

const ORIGIN: &str = "/metadata/labels/origin";
const MIRRORS: &str = "/spec/localService";
const IMAGE: &str = "/status/localAvailable/kubesprayImage";
const KUBE: &str = "/status/localAvailable/components/0/versionRange";

#[test]
fn the_latest_has_a_kubean_version_then_is_newest_then_highest_then_last_by_name() {
    let latest =
        |manifests: &[Value]| Cluster::of(&CURRENT, manifests, &[]).settled(GLOBAL, ORIGIN);
    assert_eq!(latest(&[chart("a", "v0.9.0", 1), release_line("b", 2)]), "a");
    assert_eq!(latest(&[chart("a", "v0.9.0", 4), chart("b", "v0.10.0", 1)]), "a");
    assert_eq!(latest(&[chart("a", "v0.9.0", 3), chart("b", "v0.10.0", 1)]), "b");
    assert_eq!(
        latest(&[
            chart("a", "v0.10.0", 1),
            chart("b", "v0.10.0-rc1", 1),
            chart("c", "v0.9.0", 1),
            chart("d", "main", 1)
        ]),
        "a"
    );
    assert_eq!(latest(&[release_line("b", 1), release_line("a", 1)]), "b");
    let mut leaving = chart("b", "v0.10.0", 2);
    leaving["metadata"]["deletionTimestamp"] = "2026-01-02T00:00:00Z".into();
    assert_eq!(latest(&[chart("a", "v0.9.0", 1), leaving]), "a");
}

#[test]
fn the_global_follows_edits_and_new_sources_in_one_write_and_keeps_what_is_not_ours() {
    let mut cluster = Cluster::of(&LEGACY, &[chart("old", "v0.2.4", 1)], &[]);
    let global = LEGACY.global;
    cluster.mirrors = Some("filesRepo: a");
    assert_eq!(cluster.settled(global, IMAGE), "ghcr.io/kubean-io/spray-job:v0.2.4");
    assert_eq!(cluster.manifests[0], chart("old", "v0.2.4", 1), "a legacy source is never written");

    cluster.edit("old", &json!({"spec": {"futureField": 1}}));
    cluster.edit(global, &json!({"metadata": {"labels": {"theirs": "1"}}, "spec": {"kubeanVersion": "edited", "extra": 1}}));
    let mut expected = cluster.manifests[0]["spec"].clone();
    expected["localService"] = json!({"filesRepo": "a"});
    assert_eq!(cluster.settled(global, "/spec"), expected);

    cluster.mirrors = None;
    cluster.manifests.push(chart("new", "v0.2.5", 2));
    assert_eq!(cluster.converge(), 2);
    assert_eq!(
        cluster.settled(global, "/metadata/labels"),
        json!({"origin": "new", "theirs": "1"})
    );
    assert_eq!(cluster.settled(global, MIRRORS), json!({"filesRepo": "a"}));
    assert_eq!(cluster.settled(global, IMAGE), "ghcr.m.daocloud.io/kubean-io/spray-job:v0.2.5");
    cluster.edit("new", &json!({"spec": {"localService": {"registryRepo": "source.test"}}}));
    for (mirrors, registry) in [
        (Some("registryRepo: old.test"), "old.test"),
        (Some("bad"), "old.test"),
        (None, "source.test"),
    ] {
        cluster.mirrors = mirrors;
        assert_eq!(
            cluster.settled(global, IMAGE),
            format!("{registry}/kubean-io/spray-job:v0.2.5")
        );
    }
}

#[test]
fn a_long_origin_is_shortened_and_kept_whole_beside() {
    let name = "n".repeat(70);
    let mut cluster = Cluster::of(&CURRENT, &[chart(&name, "v1", 1)], &[]);
    assert!(mc_core::names::is_label_value(cluster.settled(GLOBAL, ORIGIN).as_str().unwrap()));
    assert_eq!(cluster.settled(GLOBAL, "/metadata/annotations"), json!({ORIGIN_ANNOTATION: name}));
    cluster.manifests.push(chart("short", "v2", 2));
    assert_eq!(cluster.settled(GLOBAL, "/metadata/annotations"), json!({}));
}

#[test]
fn the_global_goes_with_its_last_source_unless_somebody_else_made_it() {
    let mut cluster = Cluster::of(&CURRENT, &[chart("a", "v1", 1)], &[]);
    cluster.converge();
    cluster.remove("a");
    assert_eq!((cluster.converge(), cluster.manifests.len()), (1, 0));
    assert_eq!(
        Cluster::of(&CURRENT, &[chart(GLOBAL, "v1", 1)], &[])
            .settled(GLOBAL, "/spec/kubeanVersion"),
        "v1"
    );

    let mut switched_off = Cluster::of(&CURRENT, &[chart("a", "v1", 1)], &[]);
    switched_off.options.global = false;
    assert_eq!(switched_off.settled(GLOBAL, ""), Value::Null);
}

#[test]
fn mirrors_need_a_set_replace_the_whole_field_and_outlive_bad_input() {
    let mut cluster = Cluster::of(&CURRENT, &[chart("a", "v1", 1)], &[]);
    cluster.mirrors = Some("{imageRepo: {a: x, b: w}, filesRepo: z}");
    assert_eq!(cluster.settled("a", MIRRORS), Value::Null);
    cluster.sets.push(set("set", None, &[]));
    assert_eq!(cluster.settled("a", "/spec/localService/filesRepo"), "z");
    for mirrors in [Some("imageRepo: {a: x}"), Some("# blank"), Some("imageRepo: ["), None] {
        cluster.mirrors = mirrors;
        for name in ["a", GLOBAL] {
            assert_eq!(
                cluster.settled(name, MIRRORS),
                json!({"imageRepo": {"a": "x"}}),
                "{mirrors:?}"
            );
        }
    }
    cluster.mirrors = Some("{}");
    assert_eq!(
        [cluster.settled("a", MIRRORS), cluster.settled(GLOBAL, MIRRORS)],
        [json!({}), json!({})]
    );
}

#[test]
fn passwords_can_be_left_out() {
    let mut cluster = Cluster::of(&CURRENT, &[chart("a", "v1", 1)], &[set("set", None, &[])]);
    cluster.mirrors =
        Some("imageRepoAuth: [{imageRepoAddress: a, userName: b, passwordBase64: c}]");
    assert_eq!(cluster.settled("a", "/spec/localService/imageRepoAuth/0/passwordBase64"), "c");
    (cluster.options.mode, cluster.options.omit_passwords) = (Mode::Exclusive, true);
    cluster.mirrors = None;
    assert_eq!(
        cluster.settled(GLOBAL, MIRRORS),
        json!({"imageRepoAuth": [{"imageRepoAddress": "a", "userName": "b"}]})
    );
}

#[test]
fn the_job_image_comes_from_the_config_then_in_exclusive_mode_the_mirror() {
    let mut cluster =
        Cluster::of(&CURRENT, &[release_line("a", 1)], &[set("set", Some("2.27"), &[])]);
    cluster.mirrors = Some("imageRepo: {githubImageRepo: mirror.test}");
    assert_eq!(cluster.settled(GLOBAL, IMAGE), "ghcr.m.daocloud.io/kubean-io/spray-job:2.27-abc");
    assert_eq!(
        cluster.settled(GLOBAL, "/metadata/annotations"),
        json!({RELEASE: "2.27", COMMIT: "abc"})
    );
    cluster.options.mode = Mode::Exclusive;
    assert_eq!(cluster.settled("a", IMAGE), "mirror.test/kubean-io/spray-job:2.27-abc");
    cluster.job_registry = Some("config.test");
    assert_eq!(cluster.settled("a", IMAGE), "config.test/kubean-io/spray-job:2.27-abc");
}

#[test]
fn the_registry_outlives_its_config_map_but_not_its_key() {
    let mut cluster = Cluster::of(&CURRENT, &[chart("a", "v1", 1)], &[]);
    for (config, expected) in
        [(Some("a.test"), "a.test"), (None, "a.test"), (Some(""), PUBLIC_REGISTRY)]
    {
        cluster.job_registry = config;
        for name in ["a", GLOBAL] {
            assert_eq!(cluster.settled(name, IMAGE), format!("{expected}/kubean-io/spray-job:v1"));
        }
    }
}

#[test]
fn without_the_config_map_a_new_manifest_gets_the_registry_of_the_others() {
    let mut cluster = Cluster::of(&CURRENT, &[chart("a", "v1", 1)], &[]);
    cluster.job_registry = Some("a.test");
    cluster.converge();
    cluster.job_registry = None;
    cluster.manifests.push(chart("b", "v2", 2));
    assert_eq!(cluster.settled("b", IMAGE), "a.test/kubean-io/spray-job:v2");
}

#[test]
fn a_restored_global_waits_an_hour_for_its_source() {
    for (restored, expected) in [("2026-01-01T00:30:00Z", "b"), ("2025-12-31T23:59:00Z", "a")] {
        let mut cluster = Cluster::of(&CURRENT, &[chart("a", "v1", 1), chart("b", "v2", 2)], &[]);
        cluster.converge();
        cluster.remove("b");
        cluster.edit(GLOBAL, &json!({"metadata": {"creationTimestamp": restored}}));
        assert_eq!(cluster.settled(GLOBAL, ORIGIN), expected);
    }
}

#[test]
fn what_cannot_be_read_takes_nothing_away_and_holds_up_no_other() {
    let sets = [set("x", None, &["1.30.0"])];
    let mut cluster = Cluster::of(&CURRENT, &[chart("a", "v1", 1), chart("b", "v2", 2)], &sets);
    cluster.converge();
    cluster.edit("b", &json!({"spec": {"kubesprayVersion": "x".repeat(crate::api::LARGEST)}}));
    cluster.sets[0]["spec"]["items"] = "none".into();
    cluster.sets.push(set("y", None, &["1.31.0"]));
    assert_eq!(cluster.settled("a", KUBE), json!(["1.30.0", "1.31.0"]));
    assert_eq!(cluster.settled("b", KUBE), json!(["1.30.0"]));
    assert_eq!(cluster.settled(GLOBAL, ORIGIN), "b");
    let warnings = cluster.warnings();
    assert!(warnings[0].starts_with("Unreadable b: spec is larger than 64 KiB"), "{warnings:?}");
    assert!(warnings[1].starts_with("Unreadable x: spec does not have the form"), "{warnings:?}");
}

#[test]
fn without_a_tag_there_is_no_image_but_a_warning() {
    let mut cluster = Cluster::of(&CURRENT, &[chart("a", "", 1)], &[]);
    assert_eq!(cluster.settled("a", IMAGE), Value::Null);
    assert!(cluster.warnings()[0].starts_with("NoImageTag a:"));
    cluster.edit("a", &json!({"status": {"localAvailable": {"kubesprayImage": "upstream's:"}}}));
    assert_eq!(cluster.settled("a", IMAGE), "upstream's:");
    cluster.options.mode = Mode::Exclusive;
    assert_eq!(cluster.settled("a", IMAGE), Value::Null);
}

#[test]
fn versions_come_and_go_with_the_sets_of_a_manifests_release() {
    let sets = [
        set("x", None, &["v1.30.0"]),
        set("y", Some("master"), &["1.30.0", "v1.31.0"]),
        set("z", Some("2.27"), &["1.31.0"]),
    ];
    let mut cluster = Cluster::of(&CURRENT, &[chart("a", "v1", 1), release_line("b", 1)], &sets);
    let expected = json!({
        "kubesprayImage": "ghcr.m.daocloud.io/kubean-io/spray-job:v1",
        "components": [{"name": "kube", "versionRange": ["1.30.0", "1.31.0"]}, {"name": "cilium"}],
        "docker": [{"os": "redhat-7", "versionRange": ["v20"]}],
    });
    for name in ["a", GLOBAL] {
        assert_eq!(cluster.settled(name, "/status/localAvailable"), expected);
    }
    assert_eq!(cluster.settled(GLOBAL, "/metadata/labels"), json!({"origin": "a"}));
    assert_eq!(cluster.settled("b", KUBE), json!(["1.31.0"]));
    assert!(
        cluster.snapshot().plan_set("x").is_some() && cluster.snapshot().plan_set("y").is_none()
    );

    cluster.sets.truncate(1);
    assert_eq!(
        [cluster.settled("a", KUBE), cluster.settled("b", KUBE)],
        [json!(["1.30.0"]), Value::Null]
    );

    let mut legacy = Cluster::of(&LEGACY, &[chart("a", "v1", 1)], &sets);
    assert_eq!(
        legacy.settled(LEGACY.global, KUBE),
        json!(["v1.30.0", "1.30.0", "v1.31.0", "1.31.0"])
    );
    assert!(legacy.snapshot().plan_set("x").is_none());
}

#[test]
fn where_no_manifest_has_a_release_the_global_has_every_set() {
    let mut old = chart("a", "v0.10.0", 1);
    old["metadata"]["labels"] = json!({});
    let mut cluster = Cluster::of(&CURRENT, &[old], &[set("x", None, &["1.30.0"])]);
    assert_eq!(
        [cluster.settled(GLOBAL, KUBE), cluster.settled("a", KUBE)],
        [json!(["1.30.0"]), Value::Null]
    );
    assert_eq!(cluster.warnings(), [""; 0]);
}

#[test]
fn what_kubean_operator_writes_in_its_own_way_is_left() {
    let mut cluster =
        Cluster::of(&CURRENT, &[chart("a", "v1", 1)], &[set("x", None, &["v1.30.0", "v1.31.0"])]);
    cluster.converge();
    let reordered =
        json!([{"name": "cilium"}, {"name": "kube", "versionRange": ["v1.31.0", "1.30.0"]}]);
    cluster.edit("a", &json!({"status": {"localAvailable": {"components": reordered}}}));
    let compacted =
        json!([{"name": "kube", "versionRange": ["1.30.0", "1.31.0"]}, {"name": "cilium"}]);
    cluster.edit(
        GLOBAL,
        &json!({"spec": {"components": compacted, "localService": {"imageRepoScheme": "https"}}}),
    );
    assert_eq!(cluster.converge(), 0);
}

#[test]
fn a_set_that_cannot_be_installed_is_warned_of() {
    let sets = [
        set("fine", None, &["v1.30.0"]),
        set("lost", Some("2.28"), &[]),
        set("new", None, &["v1.31.0", "v1.40.0"]),
    ];
    assert_eq!(
        Cluster::of(&CURRENT, &[chart("a", "v1", 1)], &sets).warnings(),
        [
            "NoManifest lost: there is no Manifest with the label kubean.io/sprayRelease=2.28; apply the one that came with the package",
            "UnsupportedVersion new: no manifest of its release supports kube v1.40.0",
        ]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// `converge` checks that one pass is enough.
    #[test]
    fn neither_history_nor_order_changes_the_outcome(
        steps in prop::collection::vec((0..5u8, 0..3u8, any::<bool>()), 1..12),
        is_legacy: bool,
    ) {
        let mut cluster = Cluster::of(if is_legacy { &LEGACY } else { &CURRENT }, &[], &[]);
        let mut pristine = Vec::new();
        cluster.sets.push(set("base", Some("other"), &[]));
        for (step, number, flag) in steps {
            let name = format!("m{number}");
            if step < 3 {
                cluster.remove(&name);
                pristine.retain(|it: &Value| it["metadata"]["name"] != name);
            }
            match step {
                0 | 1 => {
                    pristine.push(if flag { chart(&name, &format!("v0.{number}.0"), step) } else { release_line(&name, step) });
                    cluster.manifests.extend(pristine.last().cloned());
                }
                3 => cluster.sets.push(set(&name, flag.then_some("2.27"), &[&format!("v1.{number}")])),
                4 => cluster.sets.truncate(1),
                _ => {}
            }
            cluster.mirrors = Some(["imageRepo: {a: b}", "filesRepo: c", "imageRepo: {d: e}"][usize::from(number)]);
            cluster.converge();
        }
        pristine.reverse();
        let mut fresh = Cluster { manifests: pristine, ..cluster.clone() };
        for pointer in [ORIGIN, "/spec", IMAGE, KUBE] {
            prop_assert_eq!(cluster.settled(cluster.generation.global, pointer), fresh.settled(fresh.generation.global, pointer));
        }
    }
}
