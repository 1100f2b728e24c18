use serde::{Deserialize, Serialize};

/// Makes matching calls go wrong.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// What happens to them.
    pub effect: Effect,
    /// Only calls of this operation, such as `RegisterInstance`.
    pub operation: Option<String>,
    /// Only calls about a service of this name.
    pub service: Option<String>,
    /// Only calls about an instance with this id.
    pub instance: Option<String>,
    /// Only this many more calls.
    pub times: Option<u32>,
}

/// How a call goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    /// `RequestLimitExceeded` for discovery, `ThrottlingException` for the rest.
    Throttle,
    /// HTTP 500.
    ServerError,
    /// `AccessDeniedException`.
    Deny,
    /// No answer, ever.
    Hang,
    /// The call takes effect, and is answered with HTTP 500.
    LoseReply,
    /// The call has no effect, and is answered with an empty object.
    EmptyReply,
    /// `InstanceNotFound`, as for a registration that has not propagated yet.
    NotPropagated,
    /// Discovery answers as it would have before the last change that moved the revision.
    OlderAnswer,
    /// Discovery answers with no instance and the revision 0, as for a service that it does not know.
    UnknownService,
    /// The call is accepted, and its operation ends in `FAIL`.
    FailOperation,
    /// The call is accepted, and its operation stays pending until the faults are replaced.
    StallOperation,
}

impl Fault {
    /// `effect` on every call.
    pub fn all(effect: Effect) -> Self {
        Self { effect, operation: None, service: None, instance: None, times: None }
    }

    /// `effect` on every call of `operation`.
    pub fn on(operation: &str, effect: Effect) -> Self {
        Self { operation: Some(operation.to_owned()), ..Self::all(effect) }
    }

    /// Limits the fault to one service.
    pub fn for_service(self, name: &str) -> Self {
        Self { service: Some(name.to_owned()), ..self }
    }

    /// Limits the fault to one instance, and so to the cluster that writes it.
    pub fn for_instance(self, id: &str) -> Self {
        Self { instance: Some(id.to_owned()), ..self }
    }

    /// Limits the fault to the next `times` matching calls.
    pub fn times(self, times: u32) -> Self {
        Self { times: Some(times), ..self }
    }

    /// The effect on this call, if the fault matches it. A match uses up one of `times`.
    pub(super) fn strike(
        &mut self,
        operation: &str,
        service: Option<&str>,
        instance: Option<&str>,
    ) -> Option<Effect> {
        let matches = self.operation.as_deref().is_none_or(|only| only == operation)
            && self.service.as_deref().is_none_or(|only| Some(only) == service)
            && self.instance.as_deref().is_none_or(|only| Some(only) == instance);
        if matches && let Some(times) = &mut self.times {
            *times = times.checked_sub(1)?;
        }
        matches.then_some(self.effect)
    }
}
