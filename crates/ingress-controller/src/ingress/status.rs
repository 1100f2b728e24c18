//! The status that a reconcile leaves.

use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use mc_core::conditions::Transition;

use crate::api::{Address, Condition, ConditionStatus, LoadBalancer, Status, Visibility};
use crate::config::{Config, GatewayApi};
use crate::translate::Translation;

const BALANCER: &str = "LoadBalancerReady";
const NETWORK: &str = "NetworkConfigured";
const WAITING: &str = "Waiting for load balancer to be ready";

pub(super) enum Outcome {
    Served(Served),
    /// The children are written, and the probes have not passed. The text says why, if known.
    Probing(Option<String>),
    /// The gateway does not take a route or a listener.
    Refused {
        reason: String,
        message: String,
    },
    Failed(Fault),
}

/// A status with nothing but its load balancers.
pub(super) struct Served(Status);

pub(super) struct Fault {
    pub cause: String,
    /// Something else has a child's name.
    pub is_foreign: bool,
    /// The failed write was to a VirtualService.
    pub in_routes: bool,
}

pub(super) fn served(translation: &Translation) -> Served {
    // Knative Serving refuses more than one address.
    let balancer = |side| {
        let host = translation.selected(side).first().map(|gateway| gateway.host.clone());
        let address = Address {
            mesh_only: host.is_none(),
            domain_internal: host.unwrap_or_default(),
            ..Address::default()
        };
        Some(LoadBalancer { ingress: vec![address] })
    };
    let mut status = Status {
        public_load_balancer: balancer(Visibility::Public),
        private_load_balancer: balancer(Visibility::ClusterLocal),
        ..Status::default()
    };
    translation.ingress.accessor().complete_status(&mut status, &translation.ingress.spec);
    Served(status)
}

/// A Gateway is reached by its Service, or without one at its `address`.
pub(super) fn served_by_gateways(
    all_config: &Config,
    config: &GatewayApi,
    address: impl Fn(Visibility) -> Option<String>,
) -> Served {
    let balancer = |side| {
        let service = config.of(side).service.as_ref();
        let host = service.map(|key| all_config.settings.service_host(&key.namespace, &key.name));
        let address = match host.or_else(|| address(side))? {
            ip if ip.parse::<IpAddr>().is_ok() => Address { ip, ..Address::default() },
            domain_internal => Address { domain_internal, ..Address::default() },
        };
        Some(LoadBalancer { ingress: vec![address] })
    };
    Served(Status {
        public_load_balancer: balancer(Visibility::Public),
        private_load_balancer: balancer(Visibility::ClusterLocal),
        ..Status::default()
    })
}

impl Served {
    /// Whether `status` sends Knative's traffic to the same gateways.
    pub(super) fn matches(&self, status: &Status) -> bool {
        // A Gateway that the Ingress does not use may have no address.
        let agrees = |ours: &Option<LoadBalancer>, theirs| ours.is_none() || ours == theirs;
        agrees(&self.0.public_load_balancer, &status.public_load_balancer)
            && agrees(&self.0.private_load_balancer, &status.private_load_balancer)
    }

    /// Whether `status` names another gateway Service, or the mesh in place of one. The cluster's
    /// domain is ignored.
    pub(super) fn leads_elsewhere(&self, status: &Status) -> bool {
        let services = |status: &Status| {
            [&status.public_load_balancer, &status.private_load_balancer].map(|balancer| {
                let host = &balancer.as_ref()?.ingress.first()?.domain_internal;
                Some(Vec::from_iter(host.split('.').take(2)).join("."))
            })
        };
        let mut pairs = services(status).into_iter().zip(services(&self.0));
        pairs.any(|(current, desired)| current.is_some() && current != desired)
    }
}

pub(super) fn after(
    old: &Status,
    generation: Option<i64>,
    outcome: &Outcome,
    now: Timestamp,
) -> Status {
    // An old condition is kept only if it is for this generation and is not False.
    let unchanged = |kind| {
        let holds = |condition: &&Condition| {
            old.observed_generation == generation && condition.status != ConditionStatus::False
        };
        old.condition(kind)
            .filter(holds)
            .cloned()
            .unwrap_or_else(|| condition(kind, ConditionStatus::Unknown, "", ""))
    };
    let is_true = |kind| condition(kind, ConditionStatus::True, "", "");
    let ours = match outcome {
        Outcome::Served(_) => [BALANCER, NETWORK, Status::READY].map(is_true),
        Outcome::Probing(why) => {
            // After a restart, keep the previous reason until the probes report a new one.
            let known =
                Some(unchanged(BALANCER).message).filter(|message| message.starts_with(WAITING));
            let message = why.as_ref().map(|why| format!("{WAITING}: {why}")).or(known);
            let waiting = |kind| {
                condition(
                    kind,
                    ConditionStatus::Unknown,
                    "Uninitialized",
                    message.as_deref().unwrap_or(WAITING),
                )
            };
            [waiting(BALANCER), is_true(NETWORK), waiting(Status::READY)]
        }
        // It is not False, since a Service or a listener is often only late.
        Outcome::Refused { reason, message } => [BALANCER, NETWORK, Status::READY]
            .map(|kind| condition(kind, ConditionStatus::Unknown, reason, message)),
        Outcome::Failed(Fault { cause, is_foreign, in_routes }) => {
            let false_if = |fails: bool, kind, reason| {
                if fails {
                    condition(kind, ConditionStatus::False, reason, cause)
                } else {
                    unchanged(kind)
                }
            };
            let ready = if *is_foreign || *in_routes {
                ConditionStatus::False
            } else {
                ConditionStatus::Unknown
            };
            let message = format!("Ingress reconciliation failed: {cause}");
            [
                false_if(*in_routes, BALANCER, "ReconcileVirtualServiceFailed"),
                false_if(*is_foreign, NETWORK, "NotOwned"),
                condition(Status::READY, ready, "ReconcileIngressFailed", &message),
            ]
        }
    };
    let others =
        old.conditions.iter().filter(|other| ours.iter().all(|ours| ours.kind != other.kind));
    let mut conditions: Vec<_> = others.cloned().collect();
    conditions.extend(ours.map(|new| new.replacing(&old.conditions, now)));
    conditions.sort_by(|a, b| a.kind.cmp(&b.kind));
    let mut new =
        if let Outcome::Served(Served(balancers)) = outcome { balancers } else { old }.clone();
    // A patch would not remove them.
    new.public_load_balancer = new.public_load_balancer.or(old.public_load_balancer.clone());
    new.private_load_balancer = new.private_load_balancer.or(old.private_load_balancer.clone());
    Status { conditions, observed_generation: generation, ..new }
}

fn condition(kind: &str, status: ConditionStatus, reason: &str, message: &str) -> Condition {
    let [kind, reason, message] = [kind, reason, message].map(str::to_owned);
    Condition { kind, status, reason, message, ..Condition::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(old: &Status, generation: i64, outcome: &Outcome, second: i64) -> Status {
        after(old, Some(generation), outcome, Timestamp::from_second(second).unwrap())
    }

    fn ready() -> Status {
        step(&Status::default(), 1, &Outcome::Served(Served(Status::default())), 0)
    }

    fn failure(is_foreign: bool, in_routes: bool) -> Outcome {
        Outcome::Failed(Fault { cause: "why".to_owned(), is_foreign, in_routes })
    }

    fn brief(status: &Status) -> String {
        let brief = |it: &Condition| format!("{:?} {}", it.status, it.reason).trim().to_owned();
        Vec::from_iter(status.conditions.iter().map(brief)).join(", ")
    }

    #[test]
    fn each_outcome_has_knatives_conditions() {
        assert_eq!(brief(&ready()), "True, True, True");
        for (outcome, expected) in [
            (Outcome::Probing(None), "Unknown Uninitialized, True, Unknown Uninitialized"),
            (failure(false, false), "True, True, Unknown ReconcileIngressFailed"),
            (
                failure(false, true),
                "False ReconcileVirtualServiceFailed, True, False ReconcileIngressFailed",
            ),
            (
                failure(true, true),
                "False ReconcileVirtualServiceFailed, False NotOwned, False ReconcileIngressFailed",
            ),
        ] {
            let once = step(&ready(), 1, &outcome, 1);
            assert_eq!(brief(&once), expected);
            assert_eq!(step(&once, 1, &outcome, 2), once, "a second run changes nothing");
        }
    }

    #[test]
    fn a_new_generation_does_not_inherit_a_ready_load_balancer() {
        let status = step(&ready(), 2, &failure(false, false), 1);
        assert_eq!(brief(&status), "Unknown, Unknown, Unknown ReconcileIngressFailed");
        assert_eq!(status.observed_generation, Some(2));
    }

    #[test]
    fn only_a_changed_condition_gets_a_new_time() {
        let status = step(&ready(), 2, &Outcome::Probing(None), 61);
        let times = Vec::from_iter(
            status.conditions.iter().flat_map(|it| it.last_transition_time.as_deref()),
        );
        assert_eq!(times, ["1970-01-01T00:01:01Z", "1970-01-01T00:00:00Z", "1970-01-01T00:01:01Z"]);
    }

    #[test]
    fn the_cause_of_a_wait_outlives_a_restart_but_not_a_generation() {
        let held = step(&ready(), 2, &Outcome::Probing(Some("a pod".to_owned())), 1);
        assert_eq!(held.conditions[2].message, format!("{WAITING}: a pod"));
        assert_eq!(step(&held, 2, &Outcome::Probing(None), 2), held);
        assert_eq!(step(&held, 3, &Outcome::Probing(None), 2).conditions[2].message, WAITING);
    }
}
