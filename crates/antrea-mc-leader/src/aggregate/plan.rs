//! Computes the desired imports of one group, from all of its exports each time.

use std::collections::BTreeMap;

use antrea_mc_api::exchange::{ExchangeResource, Payload, ResourceKind, Subject};
use mc_core::conditions::ConditionUpdate;
use mc_core::liveness::Liveness;
use mc_core::model::Port;

use super::service;

/// The desired imports by import name, and the outcomes by export name.
#[derive(Debug, Default)]
pub(super) struct Aggregation {
    /// An existing import that is missing here is deleted.
    pub imports: BTreeMap<String, Wanted>,
    /// An export that is missing here has no outcome yet, and keeps its status.
    pub outcomes: BTreeMap<String, Result<(), String>>,
    /// The Conflict condition of the exports of a Service's spec.
    pub conflict: Option<ConditionUpdate>,
}

/// The members that an import is built from, each with whether it is silent.
pub(super) type Sources = BTreeMap<String, bool>;

#[derive(Debug, PartialEq)]
pub(super) enum Wanted {
    /// Leave the import unchanged, since the exports that it needs are malformed or lost.
    AsItIs,
    /// The import's subject and payload, and its sources.
    With(Subject, Payload, Sources),
}

/// `liveness` has the members that are not known to be alive.
pub(super) fn aggregate(
    exports: &[&ExchangeResource],
    imports: &[&ExchangeResource],
    liveness: &BTreeMap<String, Liveness>,
) -> Aggregation {
    let mut exports = Vec::from_iter(
        exports
            .iter()
            .copied()
            .filter(|export| !export.is_deleting && export.resource_kind().is_some()),
    );
    exports.sort_by_key(|export| (export.created, &export.name));
    let mut aggregate = Aggregation::default();
    for export in exports.clone() {
        if let Err(mistake) = &export.payload {
            aggregate.outcomes.insert(export.name.clone(), Err(mistake.clone()));
            aggregate.imports.extend(export.import_name().map(|name| (name, Wanted::AsItIs)));
        }
    }
    exports.retain(|export| export.payload.is_ok());
    aggregate.settle_name(&mut exports, imports);
    match exports.first().and_then(|export| export.resource_kind()) {
        Some(ResourceKind::Service | ResourceKind::Endpoints) => {
            aggregate.service(&exports, imports, liveness)
        }
        Some(ResourceKind::LabelIdentity) => aggregate.label(&exports),
        _ => aggregate.oldest(&exports),
    }
    aggregate
}

fn subject_name(resource: &ExchangeResource) -> Option<(&str, &str)> {
    resource.subject.as_ref().map(|subject| (&*subject.namespace, &*subject.name))
}

impl Aggregation {
    /// Whether `import` is to go, or to lose a member that it is built from.
    pub(super) fn withdraws_from(&self, import: &ExchangeResource) -> bool {
        match self.imports.get(&import.name) {
            None => true,
            Some(Wanted::AsItIs) => false,
            Some(Wanted::With(.., members)) => {
                import.sources.iter().any(|source| !members.contains_key(&source.cluster))
            }
        }
    }

    /// Resolves a name collision such as that of `a/b-c` and `a-b/c`. The subject that already has
    /// the import keeps it; otherwise the oldest export wins.
    fn settle_name(&mut self, exports: &mut Vec<&ExchangeResource>, imports: &[&ExchangeResource]) {
        let has_import = |export: &&&ExchangeResource| {
            imports.iter().any(|import| subject_name(import) == subject_name(export))
        };
        let Some(holder) = exports.iter().find(has_import).or(exports.first()).copied() else {
            return;
        };
        let (namespace, name) = subject_name(holder).unwrap_or_default();
        let is_named = |export: &ExchangeResource| {
            !matches!(
                export.resource_kind(),
                Some(ResourceKind::ClusterInfo | ResourceKind::LabelIdentity)
            )
        };
        for loser in exports.extract_if(.., |export| {
            is_named(export) && subject_name(export) != subject_name(holder)
        }) {
            self.set_outcome(
                loser,
                Err(format!(
                    "its import would have the same name as that of {namespace}/{name}; rename one"
                )),
            );
        }
    }

    /// Aggregates a Service. The import keeps its ports while any member still exports them, since
    /// clients use them. Otherwise the oldest export's ports win.
    fn service(
        &mut self,
        exports: &[&ExchangeResource],
        imports: &[&ExchangeResource],
        liveness: &BTreeMap<String, Liveness>,
    ) {
        let (services, endpoints): (Vec<&ExchangeResource>, Vec<&ExchangeResource>) = exports
            .iter()
            .partition(|export| export.resource_kind() == Some(ResourceKind::Service));
        let is_current = |export: &&&ExchangeResource| {
            imports.iter().any(|import| has_same_ports(import, export))
        };
        let Some(winner) = services.iter().find(is_current).or(services.first()) else {
            // A malformed Service export must not cause the Endpoints import to be deleted.
            let is_held = self.imports.keys().any(|name| name.ends_with("-service"));
            self.imports.extend(
                endpoints
                    .iter()
                    .filter(|_| is_held)
                    .filter_map(|export| Some((export.import_name()?, Wanted::AsItIs))),
            );
            return;
        };
        let conflict = format!(
            "its ports differ from those that {} exports: {}",
            winner.cluster,
            spelled(winner)
        );
        let agrees = BTreeMap::from_iter(
            services.iter().map(|export| (&export.cluster, has_same_ports(export, winner))),
        );
        for export in exports {
            if let Some(agrees) = agrees.get(&export.cluster) {
                self.set_outcome(export, if *agrees { Ok(()) } else { Err(conflict.clone()) });
            }
        }
        self.conflict = Some(service::conflict(&services));
        let [services, endpoints] = [&services, &endpoints].map(|all| {
            Vec::from_iter(
                all.iter().copied().filter(|export| agrees.get(&export.cluster) == Some(&true)),
            )
        });
        let spec = service::spec(&services).map(|spec| Payload::Service(spec.into()));
        self.want(&services, spec, None);
        let source = |export: &&ExchangeResource| {
            let member = &export.cluster;
            let was_silent =
                imports.iter().flat_map(|it| it.silent_sources()).any(|it| it == member);
            (member.clone(), liveness.get(member).is_some_and(|it| it.is_silent(!was_silent)))
        };
        let sources = Sources::from_iter(endpoints.iter().map(source));
        let subsets = Payload::Endpoints(service::subsets(&endpoints, &sources));
        self.want(&endpoints, Some(subsets), Some(sources));
    }

    /// Aggregates a label. It checks the exports' names, since the webhook may not be running.
    fn label(&mut self, exports: &[&ExchangeResource]) {
        let (good, bad): (Vec<&ExchangeResource>, Vec<&ExchangeResource>) =
            exports.iter().partition(|export| export.export_name().as_ref() == Some(&export.name));
        good.iter().for_each(|export| self.set_outcome(export, Ok(())));
        bad.iter().for_each(|export| {
            self.set_outcome(
                export,
                Err("it is not named after its member and its label's hash".to_owned()),
            )
        });
        self.want(&good, None, None);
    }

    fn oldest(&mut self, exports: &[&ExchangeResource]) {
        let Some((oldest, others)) = exports.split_first() else { return };
        self.set_outcome(oldest, Ok(()));
        others.iter().for_each(|other| {
            self.set_outcome(
                other,
                Err(format!("the older export {} is for the same import", oldest.name)),
            )
        });
        self.want(&[oldest], None, None);
    }

    fn set_outcome(&mut self, export: &ExchangeResource, outcome: Result<(), String>) {
        self.outcomes.insert(export.name.clone(), outcome);
    }

    /// Adds the import that `exports` make, if there are any. `payload` defaults to the first's,
    /// and `sources` to their members.
    fn want(
        &mut self,
        exports: &[&ExchangeResource],
        payload: Option<Payload>,
        sources: Option<Sources>,
    ) {
        let Some(first) = exports.first() else { return };
        if let (Some(name), Some(subject), Some(payload)) = (
            first.import_name(),
            first.subject.clone(),
            payload.or_else(|| first.payload.clone().ok()),
        ) {
            let members = || exports.iter().map(|export| (export.cluster.clone(), false)).collect();
            self.imports
                .insert(name, Wanted::With(subject, payload, sources.unwrap_or_else(members)));
        }
    }
}

fn has_same_ports(one: &ExchangeResource, other: &ExchangeResource) -> bool {
    one.service().zip(other.service()).is_some_and(|(one, other)| one.has_ports(&other.ports))
}

fn spelled(export: &ExchangeResource) -> String {
    let ports = export.service().map_or(&[][..], |spec| &spec.ports);
    let port = |port: &Port| {
        format!("{} {}/{}", port.name, port.number, port.protocol).trim_start().to_owned()
    };
    Vec::from_iter(ports.iter().map(port)).join(", ")
}

#[cfg(test)]
mod tests {
    use mc_runtime::cache::Meta;
    use serde_json::{Value, json};

    use super::*;

    fn resource(name: &str, second: u8, spec: &Value) -> ExchangeResource {
        let meta: Meta = serde_json::from_value(
            json!({"name": name, "creationTimestamp": format!("2026-01-01T00:00:0{second}Z")}),
        )
        .unwrap();
        ExchangeResource::new(
            meta,
            serde_json::from_str(&json!({"spec": spec}).to_string()).unwrap(),
        )
    }

    /// A member's two exports of `app/web`. Its one address ends in `second`, its age.
    fn exports(cluster: &str, second: u8, ports: &[u16]) -> Vec<ExchangeResource> {
        let ports = Value::from_iter(
            ports.iter().map(|port| json!({"name": format!("p{port}"), "port": port})),
        );
        let subsets =
            json!([{"addresses": [{"ip": format!("10.0.0.{second}")}], "ports": [{"port": 80}]}]);
        let payloads = [
            ("Service", "service", json!({"serviceSpec": {"ports": ports}})),
            ("Endpoints", "endpoints", json!({"subsets": subsets})),
        ];
        let export = |(kind, key, payload): (&str, &str, Value)| {
            let spec = json!({"clusterID": cluster, "kind": kind, "namespace": "app", "name": "web", key: payload});
            resource(&format!("{cluster}-{key}"), second, &spec)
        };
        payloads.map(export).into()
    }

    /// Each import with its members, and the exports that fail.
    fn brief(exports: &[Vec<ExchangeResource>], imports: &[ExchangeResource]) -> String {
        let aggregate = aggregate(
            &Vec::from_iter(exports.iter().flatten()),
            &Vec::from_iter(imports),
            &BTreeMap::new(),
        );
        let import = |(name, wanted): (&String, &Wanted)| match wanted {
            Wanted::AsItIs => format!("{name} stays"),
            Wanted::With(_, _, members) => {
                format!("{name} of {}", Vec::from_iter(members.keys().cloned()).join("+"))
            }
        };
        let failed = aggregate
            .outcomes
            .iter()
            .filter(|(_, outcome)| outcome.is_err())
            .map(|(name, _)| format!("{name} fails"));
        Vec::from_iter(aggregate.imports.iter().map(import).chain(failed)).join(", ")
    }

    #[test]
    fn only_members_that_agree_on_the_ports_in_any_order_are_merged() {
        let all =
            [exports("c", 3, &[81]), exports("b", 2, &[443, 80]), exports("a", 1, &[80, 443])];
        assert_eq!(
            brief(&all, &[]),
            "app-web-endpoints of a+b, app-web-service of a+b, c-endpoints fails, c-service fails"
        );
    }

    #[test]
    fn the_imports_ports_stay_while_anybody_has_them() {
        let import = [exports("", 1, &[80]).remove(0)];
        let one_moved = brief(&[exports("a", 1, &[81]), exports("b", 2, &[80])], &import);
        assert_eq!(
            one_moved,
            "app-web-endpoints of b, app-web-service of b, a-endpoints fails, a-service fails"
        );
        let both_moved = brief(&[exports("a", 1, &[81]), exports("b", 2, &[81])], &import);
        assert_eq!(both_moved, "app-web-endpoints of a+b, app-web-service of a+b");
    }

    #[test]
    fn a_silent_members_endpoints_go_only_while_another_has_ready_ones() {
        let imported = |all: &[Vec<ExchangeResource>], b: Liveness, was_silent: bool| {
            let mut import = exports("", 1, &[80]).remove(1);
            let silent = json!({"clusterID": "b", "conditions": [{"reason": antrea_mc_api::exchange::SILENT}]});
            import.sources.extend(serde_json::from_value(silent).ok().filter(|_| was_silent));
            let all = Vec::from_iter(all.iter().flatten());
            match &aggregate(&all, &[&import], &[("b".to_owned(), b)].into()).imports["app-web-endpoints"]
            {
                Wanted::With(_, Payload::Endpoints(subsets), _) => String::from_iter(
                    subsets.iter().map(|(common, _)| common.cluster.as_ref().unwrap().as_str()),
                ),
                other => panic!("{other:?}"),
            }
        };
        let mut all = [exports("a", 1, &[80]), exports("b", 2, &[80])];
        assert_eq!(imported(&all, Liveness::Stopped, false), "a");
        assert_eq!(imported(&all, Liveness::Doubtful, false), "ab");
        assert_eq!(imported(&all, Liveness::Doubtful, true), "a");
        all[0][1].payload = Ok(Payload::Endpoints(Default::default()));
        assert_eq!(imported(&all, Liveness::Stopped, true), "b");
    }

    #[test]
    fn a_malformed_export_loses_nothing_and_a_deleted_one_counts_for_nothing() {
        assert_eq!(
            brief(&[exports("a", 1, &[])], &[]),
            "app-web-endpoints stays, app-web-service stays, a-service fails"
        );
        let mut leaving = exports("a", 1, &[80]);
        leaving[0].is_deleting = true;
        assert_eq!(brief(&[leaving], &[]), "");
    }

    #[test]
    fn a_name_belongs_to_whoever_has_its_import() {
        let titled = |cluster, second, namespace: &str, name: &str| {
            let mut export = exports(cluster, second, &[80]).remove(0);
            export.subject = Some(Subject {
                resource_kind: ResourceKind::Service,
                namespace: namespace.to_owned(),
                name: name.to_owned(),
            });
            export
        };
        let both = [vec![titled("a", 1, "x", "y-z"), titled("b", 2, "x-y", "z")]];
        assert_eq!(brief(&both, &[]), "x-y-z-service of a, b-service fails");
        assert_eq!(
            brief(&both, &[titled("", 1, "x-y", "z")]),
            "x-y-z-service of b, a-service fails"
        );
    }

    #[test]
    fn of_two_policies_with_one_name_the_older_wins() {
        let policy = |name, second| {
            resource(
                name,
                second,
                &json!({"kind": "AntreaClusterNetworkPolicy", "name": "iso", "clusterNetworkPolicy": {"priority": second}}),
            )
        };
        assert_eq!(
            brief(&[vec![policy("a", 2), policy("b", 1)]], &[]),
            "iso-antreaclusternetworkpolicy of , a fails"
        );
    }
}
