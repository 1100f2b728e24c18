use std::fmt;

use serde_json::{Value, json};

pub(super) type Reply<T = Value> = Result<T, ApiError>;

/// An error as Cloud Map sends it.
#[derive(Debug)]
pub(super) struct ApiError {
    pub status: u16,
    pub body: Value,
}

impl ApiError {
    pub(super) fn new(code: &str, message: impl fmt::Display) -> Self {
        Self { status: 400, body: json!({"__type": code, "Message": message.to_string()}) }
    }

    pub(super) fn invalid(message: impl fmt::Display) -> Self {
        Self::new("InvalidInput", message)
    }

    pub(super) fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.body[field] = value.into();
        self
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.body.fmt(f)
    }
}

impl std::error::Error for ApiError {}
