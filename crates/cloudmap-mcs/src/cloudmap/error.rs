//! What went wrong with a call, in words that name the fix.
//!
//! A message holds nothing that differs between tries, and names a service only if the
//! problem is that service's own. Equal messages are logged once.

use std::error::Error as StdError;

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_servicediscovery::Error as Sdk;
use aws_sdk_servicediscovery::error::{ProvideErrorMetadata, SdkError};
use mc_runtime::queue::Pending;
use mc_runtime::writer::WriteError;

use super::rates::Call;

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The namespace, service or operation does not exist.
    #[error("Cloud Map does not show it yet")]
    NotFound(#[source] Pending),
    /// The instance is gone, or its registration has not propagated yet.
    #[error("Cloud Map does not show the instance yet")]
    NoInstance,
    #[error("it exists already in Cloud Map")]
    Exists { id: Option<String>, arn: Option<String> },
    /// Another operation on the same thing is still running.
    #[error("an earlier Cloud Map operation on it is still running")]
    Busy { operation: Option<String> },
    #[error("it is not empty")]
    InUse,
    #[error("{0}")]
    Quota(String),
    #[error(
        "Cloud Map is throttling this account; calls are retried more slowly, and a lower \
         --rate-limit or a longer --poll-interval makes fewer"
    )]
    Throttled,
    #[error("IAM denies servicediscovery:{0}; allow it in the role's policy")]
    Denied(&'static str),
    #[error(
        "the account {owner} shares no Cloud Map namespace named {name} with this one; create and \
         share it there, or correct --namespace-owner"
    )]
    NotShared { owner: String, name: String },
    #[error(
        "no AWS credentials: give the service account an IAM role, by IRSA or EKS Pod Identity, or \
         set AWS_PROFILE or AWS_ACCESS_KEY_ID"
    )]
    NoCredentials,
    #[error("{0}")]
    Failed(String),
    #[error("cannot write to Cloud Map")]
    Write(#[from] WriteError),
}

impl Error {
    pub(crate) fn not_found(what: impl Into<String>) -> Self {
        Self::NotFound(Pending(what.into()))
    }

    /// Whether only an administrator can make the call work.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::Denied(_) | Self::NotShared { .. } | Self::Quota(_))
    }

    /// The SDK accepts an empty body as a reply, which would read as an empty list or a finished
    /// write.
    pub(super) fn empty_answer() -> Self {
        Self::Failed("an answer is empty; check AWS_ENDPOINT_URL".to_owned())
    }

    pub(super) fn from_sdk<E>(call: Call, error: SdkError<E>) -> Self
    where
        E: StdError + 'static,
        Sdk: From<SdkError<E>>,
    {
        let status = match &error {
            SdkError::ServiceError(reply) => reply.raw().status().as_u16(),
            _ => return explain_silence(&error),
        };
        match Sdk::from(error) {
            Sdk::NamespaceNotFound(_) => Self::not_found("no such namespace"),
            Sdk::ServiceNotFound(_) => Self::not_found("no such service"),
            Sdk::InstanceNotFound(_) => Self::NoInstance,
            Sdk::OperationNotFound(_) => Self::not_found("no such operation"),
            Sdk::NamespaceAlreadyExists(found) => {
                Self::Exists { id: found.namespace_id, arn: None }
            }
            Sdk::ServiceAlreadyExists(found) => {
                Self::Exists { id: found.service_id, arn: found.service_arn }
            }
            Sdk::DuplicateRequest(other) => Self::Busy { operation: other.duplicate_operation_id },
            Sdk::ResourceInUse(_)
                if matches!(call, Call::DeleteService | Call::DeleteNamespace) =>
            {
                Self::InUse
            }
            Sdk::ResourceLimitExceeded(_) => Self::Quota(explain_quota(call).to_owned()),
            other => match other.code() {
                Some("AccessDeniedException") => Self::Denied(call.name()),
                Some("ThrottlingException" | "RequestLimitExceeded") => Self::Throttled,
                _ => Self::Failed(explain_refusal(call, status, &other)),
            },
        }
    }
}

/// For reads after which a missing service is as good as an empty one.
pub(crate) fn or_empty<T: Default>(read: Result<T, Error>) -> Result<T, Error> {
    match read {
        Err(Error::NotFound(_)) => Ok(T::default()),
        read => read,
    }
}

fn explain_silence(error: &(dyn StdError + 'static)) -> Error {
    let causes = || std::iter::successors(Some(error), |&error| error.source());
    let root = causes().last().unwrap_or(error).to_string();
    Error::Failed(match causes().find_map(|cause| cause.downcast_ref()) {
        Some(CredentialsError::CredentialsNotLoaded(_)) => return Error::NoCredentials,
        Some(_) if root.contains("sts:TagSession") => {
            "STS denies sts:TagSession, which EKS Pod Identity needs in order to assume a role; allow it beside sts:AssumeRole, in the pod's role and in the other role's trust policy".to_owned()
        }
        Some(_) => {
            format!("cannot get AWS credentials: {root}; check the IAM role and its trust policy")
        }
        None => format!(
            "cannot reach Cloud Map: {root}; check the network, the Region and AWS_ENDPOINT_URL \
             (imports stay meanwhile)"
        ),
    })
}

fn explain_quota(call: Call) -> &'static str {
    match call {
        Call::CreateHttpNamespace => {
            "the Cloud Map quota of namespaces is reached; delete unused ones, or raise it in \
             Service Quotas"
        }
        Call::RegisterInstance => {
            "a Cloud Map quota of instances is reached; export fewer pods or ports (a service \
             holds 1,000 over all clusters), or raise the quota per namespace in Service Quotas"
        }
        _ => "a Cloud Map quota is reached; delete unused services, or raise it in Service Quotas",
    }
}

fn explain_refusal(call: Call, status: u16, error: &Sdk) -> String {
    let (call, message) = (call.name(), error.message().unwrap_or_default());
    match error.code().unwrap_or_default() {
        code @ ("UnrecognizedClientException"
        | "InvalidSignatureException"
        | "ExpiredTokenException") => {
            format!("AWS rejects our credentials ({code}); renew them, and check the clock")
        }
        _ if status >= 500 => {
            format!("Cloud Map is failing (HTTP {status}); calls are retried, and imports stay")
        }
        "" => format!("the answer (HTTP {status}) is not Cloud Map's; check AWS_ENDPOINT_URL"),
        code => format!("Cloud Map refused {call}: {code}: {message}"),
    }
}
