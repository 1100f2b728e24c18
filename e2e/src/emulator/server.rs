//! AWS's JSON 1.1 protocol, and two routes of our own to steer the emulator from outside.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{Path, State as Extract};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use super::error::{ApiError, Reply};
use super::state::State;

type Shared = Extract<Arc<Mutex<State>>>;

/// Serves until the returned sender is dropped.
pub(super) fn serve(listener: TcpListener, state: Arc<Mutex<State>>) -> oneshot::Sender<()> {
    let routes = Router::new()
        .route("/", post(call))
        .route("/{endpoint}/", post(call_at_endpoint))
        .route("/emulator/v1/calls", get(calls))
        .route("/emulator/v1/faults", put(set_faults))
        .with_state(state);
    let (serving, stopped) = oneshot::channel();
    let server =
        axum::serve(listener, routes).with_graceful_shutdown(async { drop(stopped.await) });
    tokio::spawn(server.into_future());
    serving
}

/// As with VPC endpoints, `data-servicediscovery` takes only discovery calls, and any other none.
async fn call_at_endpoint(
    Path(endpoint): Path<String>,
    state: Shared,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let is_discovery =
        parse(&headers, &body).is_ok_and(|(operation, _)| operation.starts_with("Discover"));
    if is_discovery != (endpoint == "data-servicediscovery") {
        return StatusCode::NOT_FOUND.into_response();
    }
    call(state, headers, body).await
}

async fn call(Extract(state): Shared, headers: HeaderMap, body: Bytes) -> Response {
    state.lock().signers.extend(signer(&headers));
    let reply = match parse(&headers, &body) {
        Ok((operation, input)) => state.lock().serve(operation, &input),
        Err(refusal) => Some(Err(refusal)),
    };
    let (status, body) = match reply {
        Some(Ok(body)) => (200, body),
        Some(Err(ApiError { status, body })) => (status, body),
        None => std::future::pending().await,
    };
    let status = StatusCode::from_u16(status).unwrap_or_default();
    (status, [(header::CONTENT_TYPE, "application/x-amz-json-1.1")], body.to_string())
        .into_response()
}

fn signer(headers: &HeaderMap) -> Option<String> {
    let (_, scope) =
        headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once("Credential=")?;
    let [key, _date, region, ..] = scope.split('/').collect::<Vec<_>>()[..] else { return None };
    Some(format!("{key}/{region}"))
}

/// Any signature will do, but there must be one.
fn parse<'a>(headers: &'a HeaderMap, body: &[u8]) -> Reply<(&'a str, Value)> {
    if !headers.contains_key(header::AUTHORIZATION) {
        return Err(ApiError::new(
            "MissingAuthenticationTokenException",
            "the request is not signed",
        ));
    }
    let target = headers.get("x-amz-target").and_then(|target| target.to_str().ok());
    let operation = target.and_then(|target| target.strip_prefix("Route53AutoNaming_v20170314."));
    let unknown =
        || ApiError::new("UnknownOperationException", "only Cloud Map's JSON protocol is served");
    let input = serde_json::from_slice(body)
        .map_err(|error| ApiError::new("SerializationException", error));
    Ok((operation.ok_or_else(unknown)?, input?))
}

async fn calls(Extract(state): Shared) -> String {
    format!("{:#}\n", json!(state.lock().calls))
}

async fn set_faults(Extract(state): Shared, body: Bytes) -> Result<(), (StatusCode, String)> {
    let refuse =
        |error| (StatusCode::BAD_REQUEST, format!("expected a JSON list of faults: {error}\n"));
    state.lock().faults = serde_json::from_slice(&body).map_err(refuse)?;
    Ok(())
}
