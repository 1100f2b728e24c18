//! Takes an object's name while a delete for it is on its way.

use anyhow::Result;
use axum::http::{Method, Request};
use kube::Client;
use serde_json::{Value, json};

const LABEL: &str = "replacement";

/// Somebody else's object, under a name that was the operator's a moment ago.
pub(super) struct Replacement<'a> {
    admin: &'a Client,
    path: &'a str,
    uid: Value,
}

pub(super) fn is_one(object: &Value) -> bool {
    object["metadata"]["labels"][LABEL].is_string()
}

impl<'a> Replacement<'a> {
    /// Replaces the object at `path`, unless it has finalizers or is a Namespace.
    pub(super) async fn strike(admin: &'a Client, path: &'a str) -> Result<Option<Self>> {
        let mut object = call(admin, Method::GET, path, &Value::Null).await?;
        let old = object["metadata"].take();
        if old["finalizers"].is_array() || object["kind"] == "Namespace" {
            return Ok(None);
        }
        Self { admin, path, uid: old["uid"].clone() }.leave().await?;
        object["metadata"] = json!({"name": old["name"], "labels": {LABEL: "true"}});
        if object["kind"] == "Service" {
            object["spec"] = json!({"ports": object["spec"]["ports"]});
        }
        let (kind, _) = path.rsplit_once('/').unwrap_or_default();
        let mut made = call(admin, Method::POST, kind, &object).await?;
        Ok(Some(Self { admin, path, uid: made["metadata"]["uid"].take() }))
    }

    pub(super) async fn leave(self) -> Result<()> {
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}});
        call(self.admin, Method::DELETE, self.path, &options).await.map(drop)
    }
}

async fn call(admin: &Client, method: Method, path: &str, body: &Value) -> Result<Value> {
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    let request = Request::builder().method(method).uri(path);
    Ok(admin.request(request.header("content-type", "application/json").body(body)?).await?)
}
