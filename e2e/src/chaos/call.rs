//! One call through a proxy: what sort it is, and the errors that its server could give.

use axum::body::{Body, Bytes};
use axum::http::request::Parts;
use axum::http::{Method, Request, Response, StatusCode, header};
use serde_json::{Value, json};

#[derive(Clone)]
pub(super) struct Call {
    pub head: Parts,
    pub body: Bytes,
}

impl Call {
    pub(super) fn path(&self) -> &str {
        self.head.uri.path()
    }

    /// The name of the Cloud Map operation, if this is a call to Cloud Map.
    pub(super) fn operation(&self) -> Option<&str> {
        self.head.headers.get("x-amz-target")?.to_str().ok()?.rsplit('.').next()
    }

    pub(super) fn is_write(&self) -> bool {
        match self.operation() {
            Some(name) => !["List", "Get", "Discover"].iter().any(|read| name.starts_with(read)),
            None => self.head.method != Method::GET,
        }
    }

    pub(super) fn is_watch(&self) -> bool {
        self.parameter("watch").is_some()
    }

    pub(super) fn is_list(&self) -> bool {
        self.parameter("limit").is_some()
    }

    pub(super) fn is_streamed_list(&self) -> bool {
        self.parameter("sendInitialEvents").is_some()
    }

    pub(super) fn is_about_a_lease(&self) -> bool {
        self.path().contains("/leases")
    }

    pub(super) fn releases_a_lease(&self) -> bool {
        self.is_about_a_lease() && self.says(r#""holderIdentity":"""#)
    }

    pub(super) fn is_heartbeat(&self) -> bool {
        self.is_about_a_lease() || (self.head.method == Method::PATCH && self.says("touch-ts"))
    }

    pub(super) fn says(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.body).contains(text)
    }

    /// The path and selectors, which a list shares with the watch that follows it.
    pub(super) fn selection(&self) -> String {
        let selectors = ["labelSelector", "fieldSelector"].map(|name| self.parameter(name));
        format!("{} {selectors:?}", self.path())
    }

    pub(super) fn to_request(&self) -> Request<kube::client::Body> {
        let mut request = Request::from_parts(self.head.clone(), self.body.clone().into());
        for name in [header::HOST, header::CONTENT_LENGTH] {
            request.headers_mut().remove(name);
        }
        request
    }

    /// An error response for `code`, in the format of the server being called.
    pub(super) fn refuse(&self, code: u16) -> Response<Body> {
        let (reason, exception) = match code {
            401 => ("Unauthorized", "ExpiredTokenException"),
            409 => ("Conflict", "DuplicateRequest"),
            410 => ("Expired", ""),
            429 => ("TooManyRequests", "ThrottlingException"),
            _ => ("InternalError", "InternalFailure"),
        };
        match self.operation() {
            Some(_) => reply(
                if code < 500 { 400 } else { code },
                &json!({"__type": exception, "message": "an injected fault"}),
            ),
            None => reply(code, &status(code, reason)),
        }
    }

    fn parameter(&self, name: &str) -> Option<&str> {
        let mut pairs = self.head.uri.query()?.split('&').filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value)
    }
}

pub(super) fn status(code: u16, reason: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
        "code": code, "reason": reason, "message": "an injected fault",
    })
}

pub(super) fn reply(code: u16, body: &Value) -> Response<Body> {
    let mut response = Response::new(Body::from(format!("{body}\n")));
    *response.status_mut() = StatusCode::from_u16(code).unwrap_or_default();
    response
}
