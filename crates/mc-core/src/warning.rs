/// Something that the owner of an object should know. It becomes a Warning Event on that object,
/// or the reason and message of a condition.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Warning {
    /// The cause as one CamelCase word.
    pub reason: &'static str,
    /// What is wrong, and how to fix it.
    pub message: String,
}

impl Warning {
    /// Makes a warning from its two parts.
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}
