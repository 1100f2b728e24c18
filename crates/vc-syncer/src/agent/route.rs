//! Parses the kubelet's URLs and rewrites them for the copy. Nothing is forwarded unparsed.

use http::{Method, StatusCode};
use mc_core::names::{is_dns_label, is_dns_subdomain};

/// A request for one pod.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Route<'a> {
    pub action: &'a str,
    pub namespace: &'a str,
    pub pod: &'a str,
    pub uid: Option<&'a str>,
    pub container: Option<&'a str>,
    query: Vec<(String, String)>,
}

const LOG_OPTIONS: [&str; 8] = [
    "follow",
    "previous",
    "timestamps",
    "sinceSeconds",
    "sinceTime",
    "tailLines",
    "limitBytes",
    "stream",
];

/// The kubelet's name for each stream, and the API server's.
const STREAMS: [(&str, &str); 4] =
    [("input", "stdin"), ("output", "stdout"), ("error", "stderr"), ("tty", "tty")];

impl<'a> Route<'a> {
    pub(super) fn parse(
        method: &Method,
        path: &'a str,
        query: &str,
    ) -> Result<Self, (StatusCode, &'static str)> {
        let segments = Vec::from_iter(path.split('/').skip(1));
        let (action, namespace, pod, uid, container) = match segments[..] {
            [action @ ("containerLogs" | "exec" | "attach"), namespace, pod, container] => {
                (action, namespace, pod, None, Some(container))
            }
            [action @ ("exec" | "attach"), namespace, pod, uid, container] => {
                (action, namespace, pod, Some(uid), Some(container))
            }
            [action @ "portForward", namespace, pod] => (action, namespace, pod, None, None),
            [action @ "portForward", namespace, pod, uid] => {
                (action, namespace, pod, Some(uid), None)
            }
            ["pods" | "logs" | "run", ..] => {
                return Err((StatusCode::FORBIDDEN, "this would show more than one tenant's pod"));
            }
            _ => {
                return Err((
                    StatusCode::NOT_FOUND,
                    "a virtual node serves only logs, exec, attach and port-forward",
                ));
            }
        };
        if method != Method::GET && (method != Method::POST || action == "containerLogs") {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "this method is not served here"));
        }
        if !is_dns_label(namespace) || !is_dns_subdomain(pod) || !container.is_none_or(is_dns_label)
        {
            return Err((
                StatusCode::BAD_REQUEST,
                "the path has a name that Kubernetes does not allow",
            ));
        }
        let is_known = |name: &str| match action {
            "containerLogs" => LOG_OPTIONS.contains(&name),
            "portForward" => name == "port",
            _ => {
                STREAMS.iter().any(|(stream, _)| *stream == name)
                    || (action, name) == ("exec", "command")
            }
        };
        let query = form_urlencoded::parse(query.as_bytes())
            .into_owned()
            .filter(|(name, _)| is_known(name))
            .collect();
        Ok(Self { action, namespace, pod, uid, container, query })
    }

    pub(super) fn is_for_logs(&self) -> bool {
        self.action == "containerLogs"
    }

    /// The URL of this request at a kubelet, for the copy in `namespace` with this uid.
    pub(super) fn at_kubelet(&self, namespace: &str, uid: &str) -> String {
        let uid = (!self.is_for_logs()).then_some(uid);
        let path = Vec::from_iter(
            [self.action, namespace, self.pod].into_iter().chain(uid).chain(self.container),
        );
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.query).finish();
        format!("/{}?{query}", path.join("/"))
    }

    /// The URL of this request at an API server, for the copy in `namespace`.
    pub(super) fn at_api_server(&self, namespace: &str) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        for (name, value) in &self.query {
            match STREAMS.iter().find(|(stream, _)| stream == name) {
                Some((_, stream)) => {
                    query.append_pair(stream, if value == "1" { "true" } else { "false" })
                }
                None => query.append_pair(if name == "port" { "ports" } else { name }, value),
            };
        }
        query.extend_pairs(self.container.map(|container| ("container", container)));
        let subresource =
            if self.is_for_logs() { "log".to_owned() } else { self.action.to_lowercase() };
        format!("/api/v1/namespaces/{namespace}/pods/{}/{subresource}?{}", self.pod, query.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(url: &str) -> Result<Route<'_>, u16> {
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        Route::parse(&Method::GET, path, query).map_err(|(status, _)| status.as_u16())
    }

    #[test]
    fn options_reach_the_api_server_with_their_meaning() {
        for (url, expected) in [
            (
                "/exec/web/a/main?command=sh&command=a%26b&output=1&tty=0&container=x",
                "exec?command=sh&command=a%26b&stdout=true&tty=false&container=main",
            ),
            (
                "/containerLogs/web/a/main?sinceSeconds=5&follow=true",
                "log?sinceSeconds=5&follow=true&container=main",
            ),
            ("/attach/web/a/uid/main?input=1&command=sh", "attach?stdin=true&container=main"),
            ("/portForward/web/a/uid?port=80", "portforward?ports=80"),
        ] {
            assert_eq!(
                route(url).unwrap().at_api_server("team-web"),
                format!("/api/v1/namespaces/team-web/pods/a/{expected}")
            );
        }
    }

    #[test]
    fn a_kubelet_is_told_the_uid_of_the_copy() {
        assert_eq!(
            route("/exec/web/a/theirs/main?tty=1").unwrap().at_kubelet("team-web", "ours"),
            "/exec/team-web/a/ours/main?tty=1"
        );
        assert_eq!(
            route("/containerLogs/web/a/main").unwrap().at_kubelet("team-web", "ours"),
            "/containerLogs/team-web/a/main?"
        );
    }

    #[test]
    fn nothing_else_is_served() {
        for (url, status) in [
            ("/pods", 403),
            ("/logs/syslog", 403),
            ("/run/web/a/main", 403),
            ("/metrics", 404),
            ("/exec/web/a", 404),
            ("/containerLogs/../a/main", 400),
            ("/containerLogs/web/a%2F..%2Fb/main", 400),
            ("/portForward//a", 400),
        ] {
            assert_eq!(route(url), Err(status), "{url}");
        }
    }

    #[test]
    fn fuzz_a_url() {
        let samples = [
            "/exec/web/a.b/uid/main?command=sh&tty=1",
            "/containerLogs/web/a/main?tailLines=5",
            "/portForward/web/a?port=80",
        ];
        mc_fuzz::text(&samples, |url| {
            let Ok(route) = route(url) else { return false };
            // Whatever was asked, it stays a request for that pod in the tenant's namespace.
            for (onward, before, after) in [
                (route.at_api_server("team"), "/api/v1/namespaces/team/pods".to_owned(), 1..=1),
                (route.at_kubelet("team", "ours"), format!("/{}/team", route.action), 1..=2),
            ] {
                let onward: http::Uri = onward.parse().unwrap();
                let rest = onward.path().strip_prefix(&format!("{before}/{}/", route.pod)).unwrap();
                assert!(
                    after.contains(&rest.split('/').count()) && rest.split('/').all(is_dns_label)
                );
                let names = form_urlencoded::parse(onward.query().unwrap_or_default().as_bytes());
                assert!(names.filter(|(name, _)| name == "container").count() <= 1);
            }
            true
        });
    }
}
