//! The events in the body of a watch. kube's reader keeps a buffer for each watch, of 8 KiB at least,
//! and a syncer has twenty watches for each tenant.

use axum::body::Bytes;
use http_body_util::BodyExt;
use kube::api::WatchEvent;
use kube::client::Body;

use super::RawObject;
use crate::transport::is_dropped;

pub(super) struct Lines {
    body: Body,
    /// What the last frame has after the previous line.
    unread: Bytes,
}

impl Lines {
    pub(super) fn new(body: Body) -> Self {
        Self { body, unread: Bytes::new() }
    }

    /// `None` once the watch has ended. A lost connection ends it too, and is no outage: opening the
    /// watch again shows if there is one.
    pub(super) async fn next(&mut self) -> kube::Result<Option<WatchEvent<RawObject>>> {
        let mut line = Vec::new();
        while !line.ends_with(b"\n") {
            if self.unread.is_empty() {
                self.unread = match self.body.frame().await {
                    Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
                    Some(Err(error)) if !is_dropped(&error) => return Err(error),
                    _ => return Ok(None),
                };
            }
            // This finds the line break with `memchr`, and cannot fail on a slice.
            let length = std::io::BufRead::read_until(&mut &self.unread[..], b'\n', &mut line);
            self.unread = self.unread.slice(length.unwrap_or_default()..);
        }
        serde_json::from_slice(&line).map(Some).map_err(kube::Error::SerdeError)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use axum::http::{Request, Response};
    use futures::stream;
    use http_body_util::StreamBody;
    use hyper::body::Frame;
    use kube::Client;

    use super::*;

    #[tokio::test]
    async fn an_event_may_span_frames_and_a_cut_one_is_dropped() {
        let event =
            |name| format!(r#"{{"type":"ADDED","object":{{"metadata":{{"name":"{name}"}}}}}}"#);
        let text = format!("{}\n{}\n{}", event("a"), event("b"), &event("c")[..20]);
        for size in [1, 7, text.len()] {
            let chunks = Vec::from_iter(text.as_bytes().chunks(size).map(Bytes::copy_from_slice));
            let answer = move |_| {
                let frames =
                    chunks.clone().into_iter().map(|it| Ok::<_, Infallible>(Frame::data(it)));
                async { Ok::<_, Infallible>(Response::new(StreamBody::new(stream::iter(frames)))) }
            };
            let client = Client::new(tower::service_fn(answer), "");
            let mut lines =
                Lines::new(client.send(Request::new(Body::empty())).await.unwrap().into_body());
            let mut names = Vec::new();
            while let Some(WatchEvent::Added(object)) = lines.next().await.unwrap() {
                names.push(object.meta.name);
            }
            assert_eq!(names, ["a", "b"]);
        }
    }
}
