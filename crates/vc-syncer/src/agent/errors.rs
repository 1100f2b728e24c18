//! Turns an error from the super cluster into the text that a kubelet would have answered. The
//! tenant's API server takes the body for that text, and wraps it in a `Status` of its own.

use http::StatusCode;
use kube::core::Status;

use super::route::Route;

/// The pod's copy, whose names mean nothing in the tenant.
pub(super) struct PodCopy {
    pub namespace: String,
    pub uid: String,
    pub original_uid: String,
}

/// The body to answer with, in place of `body`.
pub(super) fn for_tenant(
    route: &Route<'_>,
    copy: &PodCopy,
    code: StatusCode,
    body: &[u8],
) -> String {
    let text = String::from_utf8_lossy(body);
    // For a stream, an API server passes a kubelet's text on unchanged. Its own `Status`, such as
    // for a kubelet that is down, is one that clients decode.
    let status = serde_json::from_str::<Status>(&text).ok().filter(|_| route.is_for_logs());
    let message = status.map(|status| kubelet_text(route.pod, code, &status.message));
    rename(route, copy, message.as_deref().unwrap_or(&text))
}

/// Takes off what an API server puts around a kubelet's answer to a request for logs.
fn kubelet_text(pod: &str, code: StatusCode, message: &str) -> String {
    let bare = message.strip_suffix(&format!(" ( pods/log {pod})")).unwrap_or(message);
    let text = match code.as_u16() {
        500 => bare.strip_prefix("Internal error occurred: ").map(str::to_owned),
        // Go's quoting is JSON's, but for rare escapes.
        501.. => bare
            .strip_prefix("an error on the server (")
            .and_then(|rest| rest.strip_suffix(") has prevented the request from succeeding"))
            .and_then(|quoted| serde_json::from_str(quoted).ok()),
        _ => None,
    };
    text.unwrap_or_else(|| bare.to_owned())
}

/// Replaces the copy's namespace and uid with the original's, wherever one is a whole name.
fn rename(route: &Route<'_>, copy: &PodCopy, text: &str) -> String {
    let ends_name = |letter: char| !letter.is_ascii_alphanumeric() && letter != '-';
    let is_ambiguous = |name| name == route.pod || Some(name) == route.container;
    let parts = text.split_inclusive(ends_name).flat_map(|part| {
        let (name, end) = part.split_at(part.trim_end_matches(ends_name).len());
        match name {
            _ if name == copy.uid => [&copy.original_uid, end],
            _ if name == copy.namespace && !is_ambiguous(name) => [route.namespace, end],
            _ => [name, end],
        }
    });
    parts.collect()
}

#[cfg(test)]
mod tests {
    use http::Method;
    use serde_json::json;

    use super::*;

    fn check(path: &str, code: u16, body: &str) -> String {
        let route = Route::parse(&Method::GET, path, "").unwrap();
        let [namespace, uid, original_uid] = ["team-x", "1-1", "2-2"].map(str::to_owned);
        let copy = PodCopy { namespace, uid, original_uid };
        for_tenant(&route, &copy, StatusCode::from_u16(code).unwrap(), body.as_bytes())
    }

    #[test]
    fn a_status_is_unwrapped_for_logs_alone() {
        let status = json!({"kind": "Status", "code": 500, "message": "no route"}).to_string();
        assert_eq!(check("/containerLogs/x/web/main", 500, &status), "no route");
        assert_eq!(check("/containerLogs/x/web/main", 500, "no route"), "no route");
        assert_eq!(check("/exec/x/web/main", 500, &status), status);
    }

    #[test]
    fn only_whole_names_are_replaced() {
        let text = "web_team-x(1-1) é team-x-2 11-1 team-x";
        assert_eq!(check("/exec/x/web/main", 404, text), "web_x(2-2) é team-x-2 11-1 x");
        assert_eq!(check("/exec/x/team-x/main", 404, "pod team-x"), "pod team-x");
    }
}
