//! Why a read or a write has failed, and which failures are transient.

use kube::core::Status;
use mc_core::ObjectKey;

use crate::connect::{explain, is_denied};
use crate::transport::is_dropped;

/// Where permissions on owners are enforced, an API server says this of an owner whose CRD is new.
/// It learns of new kinds every 30 s.
const UNKNOWN_OWNER_KIND: &str = "cannot find RESTMapping";

/// Why a cache cannot answer a read. It never means that there are no objects.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CacheError {
    /// The objects have not been listed yet.
    #[error("the cache is not synced")]
    NotSynced,
    /// The object exists but cannot be decoded or projected.
    #[error("cannot read {object}: {cause}; correct or delete it")]
    Undecodable {
        /// Its kind and key.
        object: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The API server closed the connection during a call.
    #[error("{0}")]
    Dropped(String),
    /// A call to the API server failed.
    #[error("{0}")]
    Api(String),
}

/// Why a write did not happen, or may not have.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum WriteError {
    /// The object is no longer as the plan saw it, or after a dropped connection may not be.
    #[error("{0}")]
    Stale(String),
    /// The lease has run out, or the process is shutting down.
    #[error("not writing: this process is not the leader")]
    NotLeader,
    /// There was no answer. The write may have happened all the same.
    #[error("a write got no answer in time")]
    TimedOut,
    /// The API server does not accept this object: it is invalid, or a policy or quota forbids it.
    #[error("{0}")]
    Rejected(Rejection),
    /// Somebody has undone the same write several times, so it was not sent. A later
    /// retry sends it.
    #[error("{0}")]
    Damped(String),
    /// The write could not be sent, or failed for a reason other than the object's content.
    #[error("{0}")]
    Failed(String),
}

/// An API server's answer to a write that it does not accept.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("cannot {verb} {object}: {}", status.message)]
pub struct Rejection {
    /// `create`, `patch`, `patch-status` or `delete`, or the like for a subresource.
    pub verb: String,
    /// The object's kind and key.
    pub object: String,
    /// The answer.
    pub status: Box<Status>,
}

/// An error for a reconcile that must wait for something which is on its way.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Pending(pub String);

impl CacheError {
    pub(crate) fn undecodable(kind: &str, key: &ObjectKey, cause: &str) -> Self {
        // serde's error quotes the offending value, which must not leak from a Secret.
        let cause = if kind == "Secret" { "it is malformed" } else { cause };
        Self::Undecodable { object: format!("{kind} {key}"), cause: cause.to_owned() }
    }
}

impl From<kube::Error> for CacheError {
    fn from(error: kube::Error) -> Self {
        if is_dropped(&error) { Self::Dropped(explain(&error)) } else { Self::Api(explain(&error)) }
    }
}

impl WriteError {
    pub(crate) fn of_call(verb: &str, object: String, error: kube::Error) -> Self {
        if is_dropped(&error) {
            return Self::Stale(explain(&error));
        }
        // Problems that all objects share are worded alike, so that they are logged once.
        let is_shared = is_denied(&error);
        let status = match error {
            kube::Error::Api(status) if !is_shared => status,
            error => return Self::Failed(explain(&error)),
        };
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        let is_namespace_terminating = causes.any(|cause| cause.reason == "NamespaceTerminating");
        let rejection = Rejection { verb: verb.to_owned(), object, status };
        match rejection.status.code {
            404 | 409 => Self::Stale(rejection.to_string()),
            403 if is_namespace_terminating => Self::Stale(rejection.to_string()),
            403 if rejection.status.message.contains(UNKNOWN_OWNER_KIND) => {
                Self::Stale(rejection.to_string())
            }
            400 | 403 | 413 | 422 => Self::Rejected(rejection),
            _ => Self::Failed(rejection.to_string()),
        }
    }
}

impl Rejection {
    /// The rejection that has caused `error`, if one has.
    pub fn of(error: &anyhow::Error) -> Option<&Self> {
        match error.downcast_ref() {
            Some(WriteError::Rejected(rejection)) => Some(rejection),
            _ => None,
        }
    }

    /// What validation says of the first field whose path begins with `prefix`. An admission policy
    /// names no field.
    pub fn invalid_field(&self, prefix: &str) -> Option<&str> {
        let mut causes = self.status.details.iter().flat_map(|details| &details.causes);
        let cause = causes.find(|cause| !cause.field.is_empty() && cause.field.starts_with(prefix));
        cause.map(|cause| cause.message.as_str())
    }
}

/// Whether `error` only says that a reconcile lost a race, which the next one will not. Such
/// errors are retried quietly, and do not belong in a condition.
pub fn is_transient(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        matches!(cause.downcast_ref(), Some(WriteError::Stale(_) | WriteError::NotLeader))
            || matches!(cause.downcast_ref(), Some(CacheError::NotSynced | CacheError::Dropped(_)))
            || cause.is::<Pending>()
    })
}

/// Whether a transient `error` may take half a minute to pass.
pub(crate) fn is_slow_to_pass(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(WriteError::Stale(why)) if why.contains(UNKNOWN_OWNER_KIND))
}

/// Whether a write failed because the object is too large. The API server, its etcd client and etcd
/// each have a limit, and only the message identifies these errors.
pub fn is_too_large(error: &anyhow::Error) -> bool {
    ["too large", "larger than max"].iter().any(|words| has_failed_with(error, words))
}

/// Whether an admission webhook has denied a write. The webhook chooses the status code, so only
/// the message identifies this error.
pub fn is_denied_by_webhook(error: &anyhow::Error) -> bool {
    has_failed_with(error, "denied the request")
}

fn has_failed_with(error: &anyhow::Error, words: &str) -> bool {
    match error.downcast_ref() {
        Some(WriteError::Failed(message)) => message.contains(words),
        Some(WriteError::Rejected(rejection)) => rejection.status.message.contains(words),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn error(code: u16, cause: &Value) -> anyhow::Error {
        let status = json!({"code": code, "message": "no", "details": {"causes": [cause]}});
        let error = kube::Error::Api(serde_json::from_value(status).unwrap());
        WriteError::of_call("create", "Service a/b".to_owned(), error).into()
    }

    #[test]
    fn an_owner_whose_crd_is_new_is_waited_for() {
        let message = "services \"a\" is forbidden: cannot set blockOwnerDeletion in this case \
                       because cannot find RESTMapping for APIVersion a.test/v1 Kind Owner";
        let answer = kube::Error::Api(Status::failure(message, "Forbidden").with_code(403).boxed());
        let early = WriteError::of_call("create", "Service a/b".to_owned(), answer);
        let early = anyhow::Error::from(early).context("importing");
        assert!(is_transient(&early) && is_slow_to_pass(&early));
        assert!(!is_slow_to_pass(&error(409, &json!({}))));
    }

    #[test]
    fn a_failure_is_told_by_its_code_and_causes() {
        assert!(is_transient(&error(403, &json!({"reason": "NamespaceTerminating"}))));
        assert!(is_transient(&error(409, &json!({}))));
        assert!(Rejection::of(&error(500, &json!({}))).is_none());

        let invalid = error(422, &json!({"field": "spec.clusterIPs", "message": "taken"}));
        assert_eq!(invalid.to_string(), "cannot create Service a/b: no");
        let field = |prefix| Rejection::of(&invalid).unwrap().invalid_field(prefix);
        assert_eq!([field("spec.clusterIP"), field("spec.ports")], [Some("taken"), None]);
        let by_policy = error(422, &json!({"message": "denied"}));
        assert_eq!(Rejection::of(&by_policy).unwrap().invalid_field(""), None);
    }
}
