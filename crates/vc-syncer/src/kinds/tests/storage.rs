//! Tables of claims: their deletion, classes and status, and the volumes that they may have.

use super::*;
use crate::kinds::class::ATTRIBUTES_CLASS;

const CREATE: &str = "create Super PersistentVolumeClaim";
const PATCH_COPY: &str = "patch Super PersistentVolumeClaim";
const PATCH_SOURCE: &str = "patch Super PersistentVolume";
const AWAIT_BINDER: &str = "fail: this cluster's controller manager has yet to bind it to disk";

impl Clusters {
    /// The messages of the warnings that are reported for the claim `app/a`.
    fn claim_reports(&self) -> String {
        let steps = self.make_plan(&CLAIM, "app/a").sequences.into_iter().flat_map(|it| it.steps);
        String::from_iter(steps.filter_map(|step| match step {
            Step::Report(warning) => Some(warning.message),
            _ => None,
        }))
    }

    /// The body of the last patch that the plan for `key` has.
    fn last_patch(&self, kind: Kind, key: &str) -> Value {
        let steps = self.make_plan(kind, key).sequences.into_iter().flat_map(|it| it.steps);
        let mut patches = steps.filter_map(|step| match step {
            Step::Write { change: Change::Patch(_, it) | Change::PatchStatus(_, it), .. } => {
                Some(it)
            }
            _ => None,
        });
        patches.next_back().unwrap_or_default()
    }

    fn with_claim(&self, claim: &Value) -> Self {
        self.clone().with(Tenant, &CLAIM, claim)
    }

    fn with_pair(&self, claim: &Value, copy: Value) -> Self {
        self.with_claim(claim).with(Super, &CLAIM, &edited(&copy_of(claim), copy))
    }

    fn with_default_class(self) -> Self {
        let annotations = json!({"storageclass.kubernetes.io/is-default-class": "true"});
        let class = json!({"metadata": {"name": "private", "annotations": annotations}});
        self.with(Super, &STORAGE_CLASS, &class)
    }
}

fn claim(spec: Value) -> Value {
    let size = json!({"resources": {"requests": {"storage": "1Gi"}}});
    original(json!({"metadata": {"finalizers": [keys::FINALIZER]}, "spec": edited(&size, spec)}))
}

/// A class of each kind that is called `public`, and one that is called `private`.
fn classes() -> Clusters {
    let public = json!({"metadata": {"name": "public", "labels": {keys::PUBLIC: "true"}}});
    let private = json!({"metadata": {"name": "private"}});
    [&STORAGE_CLASS, &ATTRIBUTES_CLASS].into_iter().fold(Clusters::default(), |clusters, kind| {
        clusters.with(Super, kind, &public).with(Super, kind, &private)
    })
}

#[test]
fn a_claim_names_only_public_or_allowed_classes() {
    let new = |spec| classes().with_claim(&claim(spec));
    let private = || json!({"storageClassName": "private"});
    let annotated = json!({"metadata": {"annotations": {"volume.beta.kubernetes.io/storage-class": "private"}}});
    let allowed = Clusters { flags: vec!["--allow-storage-classes=private"], ..new(private()) };
    let kept = classes().with_pair(&claim(private()), json!({}));
    let refused = "fail: the StorageClass private is not public";
    check(
        &CLAIM,
        "app/a",
        [
            ("it is public", new(json!({"storageClassName": "public"})), CREATE),
            ("it is not", new(private()), refused),
            (
                "the old annotation names it",
                classes().with_claim(&edited(&claim(json!({})), annotated)),
                refused,
            ),
            ("it is allowed", allowed, CREATE),
            ("the copy has it already", kept.clone(), ""),
            (
                "its attributes are not public",
                new(json!({"volumeAttributesClassName": "private"})),
                "fail: the VolumeAttributesClass private is not public",
            ),
        ],
    );
    assert!(kept.claim_reports().contains("stays, but is no longer allowed"));
}

#[test]
fn a_claim_without_a_class_gets_the_default_or_else_a_public_volume() {
    let bare = claim(json!({}));
    let selector = json!({"matchLabels": {keys::PUBLIC: "true"}});
    let (none, some) = (classes(), classes().with_default_class());
    assert_eq!(some.with_claim(&bare).created(&CLAIM)["spec"], bare["spec"]);
    assert_eq!(none.with_claim(&bare).created(&CLAIM)["spec"]["selector"], selector);
    let classless = some.with_claim(&claim(json!({"storageClassName": ""})));
    assert_eq!(classless.created(&CLAIM)["spec"]["selector"], selector);

    let restricted = || json!({"spec": {"selector": selector}});
    let bound = edited(&restricted(), json!({"spec": {"volumeName": "disk"}}));
    let just_bound = edited(&copy_of(&bare), bound.clone());
    let named = claim(json!({"storageClassName": "public"}));
    let class = |name: Option<&str>| json!({"spec": {"storageClassName": name}});
    check(
        &CLAIM,
        "app/a",
        [
            ("there is no default", none.with_pair(&bare, restricted()), ""),
            (
                "now there is",
                some.with_pair(&bare, restricted()),
                "delete Super PersistentVolumeClaim",
            ),
            ("it has a volume", some.with_pair(&bare, bound), ""),
            (
                "it has just got one",
                some.with_pair(&bare, restricted()).with_uncached(Super, &CLAIM, &just_bound),
                "",
            ),
            ("the tenant has assigned a class", none.with_pair(&named, class(None)), PATCH_COPY),
            (
                "the super cluster has",
                none.with_pair(&bare, class(Some("public"))),
                "patch Tenant PersistentVolumeClaim",
            ),
            ("that is not public", none.with_pair(&bare, class(Some("private"))), ""),
        ],
    );
    let private = json!({"metadata": {"name": "disk"}});
    let reports =
        none.with_pair(&bare, restricted()).with(Super, &VOLUME, &private).claim_reports();
    assert!(reports.contains("only a volume that is public or reserved"), "{reports}");
}

#[test]
fn the_marks_of_the_tenants_binder_stay_behind() {
    let marks = [
        "pv.kubernetes.io/bind-completed",
        "pv.kubernetes.io/bound-by-controller",
        "volume.kubernetes.io/selected-node",
        "volume.kubernetes.io/storage-provisioner",
        "volume.beta.kubernetes.io/storage-provisioner",
    ];
    let mut marked = claim(json!({"storageClassName": "public"}));
    marks.iter().for_each(|mark| marked.put(ANNOTATIONS, mark, "yes"));
    let copy = classes().with_claim(&marked).created(&CLAIM);
    assert_eq!((copy.name(), marks.map(|mark| copy.annotation(mark))), ("a", [""; 5]));
}

#[test]
fn a_change_of_attributes_goes_down_and_its_status_comes_up() {
    let spec = |class: Option<&str>| json!({"storageClassName": "public", "volumeAttributesClassName": class});
    let changed = |from, to| classes().with_pair(&claim(spec(to)), json!({"spec": spec(from)}));
    let patch = changed(None, Some("public")).last_patch(&CLAIM, "app/a");
    assert_eq!(patch, json!({"spec": {"volumeAttributesClassName": "public"}}));
    let refused = changed(Some("public"), Some("private"));
    assert_eq!(refused.plan(&CLAIM, "app/a"), "");
    assert!(refused.claim_reports().contains("--allow-storage-classes"));

    let failed = json!({"status": {"modifyVolumeStatus": {"status": "Infeasible"}}});
    let cancelled = edited(&claim(spec(None)), failed.clone());
    let copy = edited(&failed, json!({"spec": spec(Some("public"))}));
    assert_eq!(classes().with_pair(&cancelled, copy).plan(&CLAIM, "app/a"), PATCH_COPY);

    let shown = json!({"status": {
        "modifyVolumeStatus": {"status": "InProgress"},
        "conditions": [{"type": "Resizing"}, {"type": "Own"}],
    }});
    let copy = json!({"status": {
        "allocatedResources": {"storage": "2Gi"},
        "conditions": [{"type": "NodeResizeError", "message": "team-app/a is full"}, {"type": "Other"}],
    }});
    let expected = json!({
        "allocatedResources": {"storage": "2Gi"},
        "modifyVolumeStatus": null,
        "conditions": [{"type": "Own"}, {"type": "NodeResizeError", "message": "app/a is full"}],
    });
    let clusters = classes().with_pair(&edited(&claim(spec(None)), shown), copy);
    assert_eq!(clusters.last_patch(&CLAIM, "app/a"), expected);
}

/// The volume that the tenant's claim `app/old` has released.
fn source() -> Value {
    let annotations =
        json!({keys::RETAINED_BY: "tenant", keys::RETAINED_FOR: "tenants/vc team-app/old"});
    json!({
        "metadata": {"name": "disk", "uid": "v", "annotations": annotations},
        "spec": {
            "storageClassName": "private",
            "capacity": {"storage": "2Gi"},
            "persistentVolumeReclaimPolicy": "Retain",
            "claimRef": {"namespace": "team-app", "name": "old", "uid": "gone"},
        },
        "status": {"phase": "Released"},
    })
}

fn view(claim: Value) -> Value {
    let mut view = source();
    view.set(ANNOTATIONS, json!({keys::UID: "v", keys::RETAINED_BY: "tenant"}));
    view.set("spec.claimRef", claim);
    view
}

fn released() -> Value {
    view(json!({"namespace": "app", "name": "old", "uid": "0"}))
}

fn with_volume(source: &Value, view: &Value) -> Clusters {
    classes().with_default_class().with(Super, &VOLUME, source).with(Tenant, &VOLUME, view)
}

#[test]
fn a_new_claim_waits_for_a_freed_volume_that_fits() {
    let (freed, bare) = (with_volume(&source(), &view(Value::Null)), claim(json!({})));
    let asking = |spec| freed.with_claim(&claim(spec));
    let kept = with_volume(&source(), &released()).with_claim(&bare);
    let reserved = view(json!({"namespace": "app", "name": "a"}));
    let reserve = &format!("patch Tenant PersistentVolume, {AWAIT_BINDER}");
    check(
        &CLAIM,
        "app/a",
        [
            ("it fits", asking(json!({})), reserve),
            ("it is not freed", kept.clone(), CREATE),
            ("it has just been", kept.with_uncached(Tenant, &VOLUME, &view(Value::Null)), reserve),
            ("it is reserved", with_volume(&source(), &reserved).with_claim(&bare), AWAIT_BINDER),
            (
                "the binder needs no help",
                asking(json!({"volumeName": "disk", "storageClassName": "private"})),
                AWAIT_BINDER,
            ),
            ("it has another class", asking(json!({"storageClassName": "public"})), CREATE),
            ("it has another mode", asking(json!({"accessModes": ["ReadWriteMany"]})), CREATE),
            (
                "it is too small",
                asking(json!({"resources": {"requests": {"storage": "3G"}}})),
                CREATE,
            ),
        ],
    );
}

#[test]
fn a_retained_volume_moves_only_to_a_claim_of_its_own_tenant() {
    let bound =
        edited(&claim(json!({"volumeName": "disk"})), json!({"status": {"phase": "Bound"}}));
    let view = view(json!({"namespace": "app", "name": "a", "uid": "1"}));
    let with_source = |fields| with_volume(&edited(&source(), fields), &view);
    let own = with_source(json!({}));
    let recorded = |owner| json!({"metadata": {"annotations": {keys::RETAINED_FOR: owner}}});
    let theirs = with_source(json!({"spec": {"claimRef": {"namespace": "other-app"}}}));
    let naming = |name: Option<&str>| json!({"spec": {"volumeName": name}});
    let old = json!({"metadata": {"namespace": "team-app", "name": "old", "uid": "gone"}});
    let reserved =
        json!({"spec": {"claimRef": {"name": "a", "uid": null}}, "status": {"phase": "Available"}});
    let refused = "fail: spec.volumeName could reach";
    check(
        &CLAIM,
        "app/a",
        [
            (
                "it has no copy",
                own.with_claim(&bound),
                &format!("{PATCH_SOURCE}, fail: disk is being reserved"),
            ),
            (
                "the binder has seen the reservation",
                with_source(reserved).with_claim(&bound),
                CREATE,
            ),
            (
                "its copy is pending",
                own.with_pair(&bound, naming(None)),
                &format!("{PATCH_COPY}, {PATCH_SOURCE}"),
            ),
            (
                "the old copy is still there",
                own.with_pair(&bound, json!({})).with_uncached(Super, &CLAIM, &old),
                "",
            ),
            ("it is another's", theirs.with_claim(&bound), refused),
            (
                "another had that Namespace",
                with_source(recorded("tenants/other team-app/old")).with_claim(&bound),
                refused,
            ),
        ],
    );
    let claim_ref =
        &own.with_pair(&bound, json!({})).last_patch(&CLAIM, "app/a")["spec"]["claimRef"];
    assert_eq!((claim_ref.text("name"), claim_ref.text("uid")), ("a", "copy"));

    let deleted = with_source(json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}));
    for clusters in [
        own.with_pair(&bound, naming(Some("new"))),
        theirs.with_pair(&bound, naming(None)),
        deleted.with_pair(&bound, json!({})),
    ] {
        assert_eq!(clusters.plan(&CLAIM, "app/a"), "");
        assert!(clusters.claim_reports().contains("pods do not get the volume disk"));
    }
}

#[test]
fn a_released_volume_is_deleted_only_if_its_tenant_sees_it_released() {
    let deleting = |view: Value| {
        let view = edited(&view, json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}));
        with_volume(&source(), &view)
    };
    let without_namespace = json!({
        "metadata": {"annotations": {keys::RETAINED_FOR: "tenants/vc lost/old"}},
        "spec": {"claimRef": {"namespace": "lost"}},
    });
    let old = edited(&claim(json!({})), json!({"metadata": {"name": "old"}}));
    let lagging = with_volume(&source(), &view(Value::Null))
        .with_pair(&terminating(&old, 0), json!({"metadata": {"uid": "gone"}}));
    check(
        &VOLUME,
        "disk",
        [
            ("it is released", with_volume(&source(), &released()), ""),
            ("it is freed", with_volume(&source(), &view(Value::Null)), ""),
            (
                "its Namespace is gone",
                with_volume(&edited(&source(), without_namespace), &released()),
                "",
            ),
            ("the tenant has deleted its view", classes().with(Super, &VOLUME, &source()), ""),
            ("it is freed, and the cache of claims lags", lagging, ""),
            ("it sets Delete", deleting(released()), PATCH_SOURCE),
            ("it sets Delete for the next claim", deleting(view(Value::Null)), ""),
        ],
    );
}

#[test]
fn a_claims_copy_is_deleted_only_if_its_deletion_was_seen() {
    let bare = original(json!({"spec": {"volumeName": ""}}));
    let claim = edited(&bare, json!({"metadata": {"finalizers": [keys::FINALIZER]}}));
    let vanished = Clusters::default().with(Super, &CLAIM, &copy_of(&claim));
    let with = |claim: &Value| vanished.clone().with(Tenant, &CLAIM, claim);
    let forced_out = Clusters { last_seen: Some(terminating(&claim, 0)), ..vanished.clone() };

    let bound = edited(&copy_of(&claim), json!({"spec": {"volumeName": "disk"}}));
    let volume = |policy| {
        let spec = json!({"claimRef": {"uid": "copy"}, "persistentVolumeReclaimPolicy": policy});
        json!({"metadata": {"name": "disk", "annotations": {keys::UID: "v"}}, "spec": spec})
    };
    let retained =
        forced_out.clone().with(Super, &CLAIM, &bound).with(Super, &VOLUME, &volume("Delete"));
    let retained = retained.with_uncached(Tenant, &VOLUME, &volume("Retain"));
    let restored = Clusters { last_seen: None, ..retained.clone() };
    let by_tenant = json!({"metadata": {"annotations": {keys::RETAINED_BY: "tenant"}}});
    let released =
        restored.clone().with(Super, &VOLUME, &edited(&volume("Retain"), by_tenant.clone()));
    let released = released.with_uncached(Tenant, &VOLUME, &edited(&volume("Delete"), by_tenant));
    let (patch, delete) =
        ("patch Super PersistentVolumeClaim", "delete Super PersistentVolumeClaim");
    check(
        &CLAIM,
        "app/a",
        [
            ("it lives", with(&claim), ""),
            ("it lacks our finalizer", with(&bare), "patch Tenant PersistentVolumeClaim"),
            ("it has vanished", vanished.clone(), "hold"),
            (
                "it is terminating",
                with(&terminating(&claim, 0)),
                &format!("{patch}, patch Tenant PersistentVolumeClaim"),
            ),
            ("it was forced out", forced_out.clone(), &format!("{patch}, {delete}")),
            (
                "Retain has just been set",
                retained,
                &format!("{patch}, patch Super PersistentVolume, {delete}"),
            ),
            ("an older backup says Delete", released, "hold"),
            ("a restore has undone both", restored, "patch Super PersistentVolume, hold"),
            (
                "it is back with a new uid",
                with(&edited(&claim, json!({"metadata": {"uid": "2"}}))),
                patch,
            ),
        ],
    );
    let new = Clusters::default().with(Tenant, &CLAIM, &original(json!({})));
    let create = "create Super PersistentVolumeClaim";
    assert_eq!(new.plan(&CLAIM, "app/a"), format!("patch Tenant PersistentVolumeClaim, {create}"));
    let rejected = new.rejected("").plan(&CLAIM, "app/a");
    assert_eq!(rejected, format!("fail: in the tenant: cannot patch it: no | {create}"));
}

#[test]
fn a_tenant_cannot_claim_foreign_storage() {
    let volume = |name, claim| json!({"metadata": {"name": name}, "spec": {"claimRef": claim}});
    let clusters = Clusters::default()
        .with(Super, &VOLUME, &volume("free", Value::Null))
        .with(Super, &VOLUME, &volume("theirs", json!({"namespace": "other-app", "name": "a"})))
        .with(Super, &VOLUME, &volume("retained", json!({"namespace": "team-app", "name": "a"})));
    let claiming = |spec| {
        let claim = original(json!({"metadata": {"finalizers": [keys::FINALIZER]}, "spec": spec}));
        clusters.clone().with(Tenant, &CLAIM, &claim)
    };
    let named = |name| claiming(json!({"volumeName": name}));
    let selecting = claiming(json!({"selector": {"matchLabels": {"a": "b"}}}));
    let allowed = |clusters| Clusters { flags: vec!["--allow-volume-selection"], ..clusters };
    let create = "create Super PersistentVolumeClaim";
    check(
        &CLAIM,
        "app/a",
        [
            ("it names a free volume", named("free"), "fail: spec.volumeName could reach"),
            ("it names another's", named("theirs"), "fail: spec.volumeName could reach"),
            ("it selects", selecting.clone(), "fail: spec.selector could reach"),
            ("it names its own", named("retained"), create),
            ("naming is allowed", allowed(named("free")), create),
            ("selecting is allowed", allowed(selecting), create),
        ],
    );
}
