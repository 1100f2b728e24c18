//! The clusters and objects that the tables plan from. A step is written as its verb, side and kind.

use super::*;

pub(super) type Objects = BTreeMap<(Side, Kind, ObjectKey), Value>;

/// The tenant `team` and its super cluster.
#[derive(Clone, Default)]
pub(super) struct Clusters {
    pub cached: Objects,
    /// What the API servers have that the caches have yet to show.
    pub uncached: Objects,
    pub is_replaced: bool,
    /// Whether the cache of the pods' copies is being listed again.
    pub is_relisting: bool,
    pub namespace: Option<NamespaceState>,
    pub mirrors_service_ips: bool,
    pub is_isolated: bool,
    /// The flags of the isolation policy.
    pub flags: Vec<&'static str>,
    pub sharing: Option<Value>,
    pub custom_kinds: Vec<Kind>,
    pub last_seen: Option<Value>,
    pub rejections: Vec<Rejection>,
    pub state: SyncState,
}

fn key_of(object: &Value) -> ObjectKey {
    ObjectKey::new(object.namespace(), object.name())
}

impl Clusters {
    pub(super) fn with(mut self, side: Side, kind: Kind, object: &Value) -> Self {
        self.cached.insert((side, kind, key_of(object)), object.clone());
        self
    }

    pub(super) fn with_uncached(mut self, side: Side, kind: Kind, object: &Value) -> Self {
        self.uncached.insert((side, kind, key_of(object)), object.clone());
        self
    }

    /// `field` is empty for a rejection by an admission policy.
    pub(super) fn rejected(mut self, field: &str) -> Self {
        let status =
            json!({"code": 422, "message": "no", "details": {"causes": [{"field": field}]}});
        let status = serde_json::from_value(status).unwrap();
        self.rejections.push(Rejection { verb: "patch".into(), object: "it".into(), status });
        self
    }

    fn answer(&self, read: &LiveRead) -> Result<Answer, CacheError> {
        let all = self.uncached.iter().chain(&self.cached);
        let found: Vec<_> = match read {
            LiveRead::Get(side, kind, key) | LiveRead::GetFull(side, kind, key) => {
                all.filter(|(at, _)| **at == (*side, *kind, key.clone())).take(1).collect()
            }
            LiveRead::List(kind, namespace) => all
                .filter(|(at, _)| (at.0, at.1, &at.2.namespace) == (Super, *kind, namespace))
                .collect(),
            LiveRead::Identity if self.is_replaced => {
                return Err(CacheError::Api("replaced".into()));
            }
            _ => return Ok(Answer::Whether(true)),
        };
        Ok(Answer::Objects(
            found.into_iter().map(|(_, json)| Object::of_full(json.clone())).collect(),
        ))
    }

    pub(super) fn config(&self) -> TenantConfig {
        TenantConfig {
            conversion: conversion(),
            virtual_cluster: ObjectVersion {
                key: ObjectKey::new("tenants", "vc"),
                uid: "vc-uid".into(),
                resource_version: String::new(),
            },
            server: "192.0.2.1".into(),
            policy: Arc::new(Policy::parse_from([&["vc-syncer"], &self.flags[..]].concat())),
            sharing: Arc::new(Sharing::read(
                &self.sharing.as_ref().unwrap_or(&json!({})).to_string(),
            )),
            custom_kinds: self.custom_kinds.clone(),
            is_hosted: false,
            mirrors_service_ips: self.mirrors_service_ips,
            virtual_nodes: VirtualNodeConfig {
                labels: Vec::new(),
                taints: Vec::new(),
                agent_port: 10550,
            },
            virtual_node_linger: Duration::from_secs(1),
            check_interval: Duration::from_secs(60),
        }
    }

    pub(super) fn make_plan(&self, kind: Kind, key: &str) -> Plan {
        let (namespace, name) = key.split_once('/').unwrap_or(("", key));
        let (key, config) = (ObjectKey::new(namespace, name), self.config());
        let last_seen = self.last_seen.clone().map(Object::of_full);
        let mut live = LiveReads::new();
        loop {
            let input = Input {
                kind,
                key: &key,
                config: &config,
                namespace: self.namespace.unwrap_or(NamespaceState::Active),
                now: Timestamp::UNIX_EPOCH,
                instant: Instant::now(),
                state: &self.state,
                last_seen: last_seen.as_ref(),
                rejections: &self.rejections,
                caches: self,
                live: &live,
            };
            match Plan::make(&input) {
                Ok(plan) => break up_to_waits(plan),
                Err(read) => drop(live.insert(read.clone(), self.answer(&read))),
            }
        }
    }

    /// The object that the plan for `app/a` creates first.
    pub(super) fn created(&self, kind: Kind) -> Value {
        let steps = self.make_plan(kind, "app/a").sequences.into_iter().flat_map(|it| it.steps);
        let mut objects = steps.filter_map(|step| match step {
            Step::Write {
                change: Change::Create(object) | Change::CreateStrict(object), ..
            } => Some(object),
            _ => None,
        });
        objects.next().unwrap_or_default()
    }

    /// The reasons of the Events that the plan for `app/a` reports.
    pub(super) fn reported(&self, kind: Kind) -> Vec<&'static str> {
        let steps = self.make_plan(kind, "app/a").sequences.into_iter().flat_map(|it| it.steps);
        Vec::from_iter(steps.filter_map(|step| match step {
            Step::Report(warning) => Some(warning.reason),
            _ => None,
        }))
    }

    /// The steps for `key`, with a bar between sequences, if no write is refused.
    pub(super) fn plan(&self, kind: Kind, key: &str) -> String {
        let plan = self.make_plan(kind, key);
        let sequences = plan.sequences.iter().filter(|it| !it.is_fallback).map(|sequence| {
            let error = sequence.error.iter().map(|error| format!("fail: {error:#}"));
            Vec::from_iter(sequence.steps.iter().filter_map(describe).chain(error)).join(", ")
        });
        Vec::from_iter(sequences.filter(|steps| !steps.is_empty())).join(" | ")
    }
}

/// The executor ends a sequence at its first wait.
fn up_to_waits(mut plan: Plan) -> Plan {
    for sequence in &mut plan.sequences {
        if let Some(at) = sequence.steps.iter().position(|it| matches!(it, Step::WaitFor { .. })) {
            sequence.steps.truncate(at + 1);
            sequence.error = None;
        }
    }
    plan
}

fn describe(step: &Step) -> Option<String> {
    Some(match step {
        Step::Write { side, kind, change, .. } => {
            let verb = match change {
                Change::Create(_) | Change::CreateStrict(_) => "create".to_owned(),
                Change::Patch(..) | Change::PatchSubresource(..) => "patch".to_owned(),
                Change::PatchStatus(..) => "status".to_owned(),
                Change::Delete(_) => "delete".to_owned(),
                Change::DeleteWithGracePeriod(_, seconds) => format!("delete in {seconds}"),
            };
            format!("{verb} {side:?} {kind}")
        }
        Step::Require { .. } => "check the probe".to_owned(),
        Step::CheckQuota { .. } => "check the quota".to_owned(),
        Step::Bind { .. } => "bind".to_owned(),
        Step::RequestTokens { .. } => "request tokens".to_owned(),
        Step::StoreTokens(_) => "store tokens".to_owned(),
        Step::WaitFor { what, .. } => format!("wait for {what}"),
        Step::HoldDeletion { .. } => "hold".to_owned(),
        Step::Pause(_) => "pause".to_owned(),
        Step::Replan => "replan".to_owned(),
        _ => return None,
    })
}

impl Lookup for Clusters {
    fn list(&self, side: Side, kind: Kind, key: &ObjectKey) -> Result<Vec<Object>, CacheError> {
        Ok(Vec::from_iter(
            self.cached.get(&(side, kind, key.clone())).cloned().map(Object::of_full),
        ))
    }

    fn has(&self, side: Side, kind: Kind, key: &ObjectKey) -> bool {
        self.cached.contains_key(&(side, kind, key.clone()))
    }

    fn names(&self, side: Side, kind: Kind, namespace: Option<&str>) -> Vec<ObjectKey> {
        let keys =
            self.cached.keys().filter(|at| (at.0, at.1) == (side, kind)).map(|at| at.2.clone());
        keys.filter(|key| namespace.is_none_or(|namespace| key.namespace == namespace)).collect()
    }

    fn tenant_namespace(&self, super_namespace: &str) -> Result<Option<String>, CacheError> {
        Ok(super_namespace.strip_prefix("team-").map(str::to_owned))
    }

    fn tenant_namespaces(&self) -> Vec<String> {
        vec!["app".to_owned()]
    }

    fn has_pods_on(&self, node: &str) -> Result<bool, CacheError> {
        if self.is_relisting {
            return Err(CacheError::NotSynced);
        }
        Ok(self
            .cached
            .iter()
            .any(|(at, pod)| (at.0, at.1) == (Super, &POD) && pod.text("spec.nodeName") == node))
    }

    fn is_isolated(&self, _: &str) -> Result<bool, CacheError> {
        Ok(self.is_isolated)
    }

    fn state(&self, _: Kind, _: &ObjectKey) -> SyncState {
        SyncState::default()
    }
}

/// The tenant's object `app/a`, with the uid `1` and these `fields`.
pub(super) fn original(fields: Value) -> Value {
    edited(&json!({"metadata": {"namespace": "app", "name": "a", "uid": "1"}}), fields)
}

pub(super) fn copy_of(original: &Value) -> Value {
    edited(&conversion().super_object(original), json!({"metadata": {"uid": "copy"}}))
}

pub(super) fn edited(object: &Value, fields: Value) -> Value {
    let mut object = object.clone();
    merge(&mut object, fields);
    object
}

fn merge(object: &mut Value, fields: Value) {
    match (object, fields) {
        (Value::Object(object), Value::Object(fields)) => {
            fields
                .into_iter()
                .for_each(|(name, field)| merge(object.entry(name).or_insert(Value::Null), field));
        }
        (object, fields) => *object = fields,
    }
}

pub(super) fn terminating(object: &Value, seconds: u32) -> Value {
    edited(
        object,
        json!({"metadata": {"deletionTimestamp": "now", "deletionGracePeriodSeconds": seconds}}),
    )
}

#[track_caller]
pub(super) fn check<const N: usize>(kind: Kind, key: &str, cases: [(&str, Clusters, &str); N]) {
    for (what, clusters, expected) in cases {
        let planned = clusters.plan(kind, key);
        // A failure is given by its first words.
        let is_right = if expected.contains("fail: ") {
            planned.starts_with(expected)
        } else {
            planned == expected
        };
        assert!(is_right, "{what}: expected {expected:?}, planned {planned:?}");
    }
}
