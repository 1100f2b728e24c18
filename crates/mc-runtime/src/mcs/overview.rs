//! What `status` shows of the registry and the peers, and how that bears on each row.

use std::fmt::Display;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use mc_core::import::only_silent;
use mc_core::trace::Registry;
use serde::Serialize;

use super::Peer;
use super::trace::operator_problem;
use crate::Runtime;

/// The state of the operator, the registry and the peers.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    operator_problem: Option<String>,
    registry: Health,
    peers: Vec<Peer>,
    #[serde(skip)]
    own_set: String,
}

#[derive(Default, Serialize)]
struct Health {
    /// `None` if it was not checked.
    healthy: Option<bool>,
    problem: Option<String>,
}

/// Whether an export or an import works.
#[derive(Default, Serialize)]
pub struct Readiness {
    ready: bool,
    /// Whether it may work all the same.
    unknown: bool,
    problem: Option<String>,
}

impl Overview {
    /// `peers` are those of the registry, or why it has given none. The operator holds `lease`.
    pub async fn new(
        runtime: &Runtime,
        lease: &str,
        (cluster, own_set): (String, String),
        peers: Result<Vec<Peer>, Registry>,
    ) -> Self {
        let (healthy, problem, peers) = match peers {
            Err(Registry::NotChecked(why)) => (None, Some(why), Vec::new()),
            Err(Registry::Failing(why)) => (Some(false), Some(why), Vec::new()),
            peers => (Some(true), None, peers.unwrap_or_default()),
        };
        let silence = Peer::own_silence(&peers, (&cluster, &own_set));
        let operator_problem = operator_problem(runtime, lease).await.or(silence);
        Self { operator_problem, registry: Health { healthy, problem }, peers, own_set }
    }

    /// Makes a row that looks ready unknown, if nothing keeps it up to date or all of the clusters
    /// that are `serving` it are silent.
    pub fn doubt(&self, readiness: Readiness, serving: &[&str]) -> Readiness {
        let is_silent = |cluster: &&str| {
            self.peers
                .iter()
                .any(|it| it.silent && it.cluster == *cluster && it.cluster_set == self.own_set)
        };
        let failure = self.registry.problem.as_ref().filter(|_| self.registry.healthy.is_some());
        let mut silent = serving.to_vec();
        silent.sort_unstable();
        silent.dedup();
        let why = match (&self.operator_problem, failure) {
            _ if !readiness.ready => return readiness,
            (Some(_), _) => "no operator is working".to_owned(),
            (_, Some(why)) => format!("it may be out of date: {why}"),
            _ if !silent.is_empty() && silent.iter().all(is_silent) => only_silent(&silent),
            _ => return readiness,
        };
        Readiness { ready: false, unknown: true, problem: Some(why) }
    }

    /// Lays it out. `registry` is what to call the registry.
    pub fn text(&self, registry: &str) -> String {
        let operator = self.operator_problem.as_ref().map(|why| format!("Operator: {why}\n"));
        let health = match (self.registry.healthy, self.registry.problem.as_deref()) {
            (None, why) => format!("not checked, since {}\n", why.unwrap_or_default()),
            (_, Some(why)) => format!("failing: {why}\n"),
            _ if self.peers.is_empty() => "healthy, and has no cluster\n".to_owned(),
            _ => format!("healthy\n\n{}", Peer::table(&self.peers, &self.own_set)),
        };
        format!("{}{registry}: {health}", operator.unwrap_or_default())
    }
}

impl Readiness {
    /// It works.
    pub const YES: Self = Self { ready: true, unknown: false, problem: None };

    /// It does not work.
    pub fn no(why: &(impl Display + ?Sized)) -> Self {
        Self { problem: Some(why.to_string()), ..Self::default() }
    }

    /// What a condition says.
    pub fn of(condition: &Condition) -> Self {
        match &*condition.status {
            "True" => Self::YES,
            status => Self { unknown: status == "Unknown", ..Self::no(&condition.message) },
        }
    }

    /// The cells of the columns READY and WHY NOT.
    pub fn cells(&self) -> [String; 2] {
        let word = if self.ready {
            "yes"
        } else if self.unknown {
            "unknown"
        } else {
            "no"
        };
        [word.to_owned(), self.problem.clone().unwrap_or_default()]
    }
}
