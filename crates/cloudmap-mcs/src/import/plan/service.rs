//! The changes to one derived Service.

use mc_core::derived::{DerivedService, Routing};
use mc_core::labels;
use mc_core::model::{Port, ServiceType, TrafficPolicy, same_ports};
use mc_runtime::cache::ObjectVersion;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::{DesiredImport, Role, ServicePlan};

impl DesiredImport<'_> {
    /// The ports of a Service in `role`.
    pub(super) fn ports(&self, role: Role) -> Vec<Port> {
        let mut ports = role.source().map_or(&self.service.ports, |source| &source.ports).clone();
        // One cluster's sole port may have no name. Beside the ports of others it needs one.
        if let [unnamed, others @ ..] = &mut ports[..]
            && unnamed.name.is_empty()
            && !others.is_empty()
        {
            unnamed.name = "unnamed".to_owned();
            while others.iter().any(|other| other.name == unnamed.name) {
                unnamed.name += "0";
            }
        }
        ports
    }

    fn routing(&self, role: Role) -> Routing {
        let service_type = self.service.service_type;
        let settings = self.service.settings.filter(|_| service_type != ServiceType::Headless);
        // `Local` would cut off every client if all ready pods are in other clusters.
        let has_own_pods = matches!(role, Role::Whole) && self.has_own_ready();
        let policy = settings.filter(|_| has_own_pods).map(|s| s.traffic_policy);
        Routing {
            service_type,
            ports: self.ports(role),
            families: self.families(role).to_vec(),
            affinity: settings.map(|settings| settings.affinity).unwrap_or_default(),
            traffic_policy: policy.unwrap_or(TrafficPolicy::Cluster),
        }
    }

    pub(in crate::import) fn service_changes(
        &self,
        service_plan: &ServicePlan,
        import: &ObjectVersion,
    ) -> Vec<Change> {
        let derived = DerivedService {
            import: self.key,
            cluster: service_plan.role.cluster(),
            name: &service_plan.name,
        };
        let routing = self.routing(service_plan.role);
        let mut spec = routing.spec();
        // A Service cannot gain or lose its cluster IP, nor change its name.
        let fitting =
            service_plan.current.as_ref().filter(|s| s.service_type == routing.service_type);
        let Some(current) = fitting else {
            if let Some(first) = service_plan.inherited.first() {
                (spec.cluster_ip, spec.cluster_ips) =
                    (Some(first.clone()), Some(service_plan.inherited.clone()));
            }
            let going = service_plan.current.iter().chain(&service_plan.predecessor);
            let delete = going.map(|service| Change::Delete(service.target.clone()));
            return delete.chain([Change::create(&derived.service(&import.uid, spec))]).collect();
        };

        let mut patch = Value::Null;
        let cluster = derived.cluster.map(|cluster| cluster.as_str());
        if current.controller.as_ref().is_none_or(|owner| owner.uid != import.uid)
            || current.import_label.as_ref() != Some(&self.key.name)
            || current.cluster_label.as_deref() != cluster
        {
            patch["metadata"] = json!({
                "labels": {labels::IMPORT_NAME: self.key.name, labels::SOURCE_CLUSTER: cluster},
                "ownerReferences": [derived.owner(&import.uid)],
            });
        }
        if !same_ports(&current.ports, &routing.ports) {
            patch["spec"]["ports"] = json!(spec.ports);
        }
        if current.affinity != routing.affinity {
            patch["spec"]["sessionAffinity"] = json!(spec.session_affinity);
            patch["spec"]["sessionAffinityConfig"] = json!(spec.session_affinity_config);
        }
        if current.traffic_policy != routing.traffic_policy {
            patch["spec"]["internalTrafficPolicy"] = json!(spec.internal_traffic_policy);
        }
        // A second family is added where the cluster has one, and never taken away again.
        if current.single_stack && routing.families.iter().any(|f| !current.families.contains(f)) {
            patch["spec"]["ipFamilyPolicy"] = "PreferDualStack".into();
        }
        Vec::from_iter((!patch.is_null()).then(|| Change::Patch(current.target.clone(), patch)))
    }

    /// Patches `trafficDistribution` separately. An older API server refuses the newer values, and
    /// that must not block the other changes.
    pub(in crate::import) fn distribution_change(
        &self,
        service_plan: &ServicePlan,
    ) -> Option<Change> {
        let settings = self.service.settings.filter(|_| matches!(service_plan.role, Role::Whole));
        let desired = settings.and_then(|settings| settings.traffic_distribution.as_ref());
        let current =
            service_plan.current.as_ref().filter(|s| s.traffic_distribution.as_ref() != desired)?;
        Some(Change::Patch(
            current.target.clone(),
            json!({"spec": {"trafficDistribution": desired}}),
        ))
    }
}
