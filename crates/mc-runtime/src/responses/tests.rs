use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{FutureExt, Stream, StreamExt};
use serde_json::json;

use super::*;

const WATCH: &str = "/pods?watch=true";
const CHUNK: usize = 64 << 10;

async fn read(
    bounds: &Bounds,
    (path, code): (&str, u16),
    chunks: impl Stream<Item = Vec<u8>> + Send + Unpin + 'static,
) -> Result<Response<BoundedBody>, BoxError> {
    let body = StreamBody::new(chunks.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk.into()))));
    let response = Response::builder().status(code).body(body).unwrap();
    bounds.reader(&Request::get(path).body(()).unwrap()).read(response).await
}

/// The frames that kube gets when the server sends `text` in chunks of `size`.
async fn frames(call: (&str, u16), text: &str, size: usize) -> Result<Vec<Bytes>, BoxError> {
    let chunks = Vec::from_iter(text.as_bytes().chunks(size).map(<[u8]>::to_vec));
    let mut body = read(&Bounds::new(), call, stream::iter(chunks)).await?.into_body();
    let mut frames = Vec::new();
    while let Some(data) = next_data(&mut body).await? {
        frames.push(data);
    }
    Ok(frames)
}

#[tokio::test]
async fn an_endless_body_or_line_is_read_no_further_than_the_limit() {
    for call in [("/pods", 200), ("/pods", 500), (WATCH, 200), (WATCH, 403)] {
        let sent = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&sent);
        let endless = stream::repeat_with(move || {
            counter.fetch_add(CHUNK, Ordering::Relaxed);
            vec![b' '; CHUNK]
        });
        let outcome = async { read(&Bounds::new(), call, endless).await?.collect().await }.await;
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("/pods is over 20 MiB"), "{error}");
        assert_eq!(sent.load(Ordering::Relaxed), MAX_BYTES + CHUNK);
    }
}

#[tokio::test]
async fn the_largest_and_densest_objects_pass_and_denser_json_does_not() {
    let escaped = format!(r#"{{"args":["{}"]}}"#, r"\u003c".repeat(3 << 20)) + "\n";
    let address = r#"{"ip":"10.0.0.1"},"#;
    let addresses = |count| format!(r#"{{"addresses":[{}{{}}]}}"#, address.repeat(count)) + "\n";
    for call in [("/pods/a", 200), (WATCH, 200)] {
        // etcd stores 1.5 MiB.
        for object in [&escaped, &addresses((3 << 19) / address.len())] {
            assert!(frames(call, object, CHUNK).await.unwrap() == [object.as_bytes()]);
        }
        let error = frames(call, &addresses(100_000), CHUNK).await.unwrap_err().to_string();
        assert!(error.contains("would decode to over 64 MiB"), "{error}");
    }
}

#[tokio::test]
async fn a_watch_is_bounded_by_the_line_and_ends_after_a_huge_one() {
    for size in 1..=9 {
        assert_eq!(
            frames((WATCH, 200), "a\n\nbcd\ne", size).await.unwrap(),
            ["a\n", "\n", "bcd\n"],
            "an event that is cut off is dropped"
        );
    }
    let line = |length| " ".repeat(length) + "\n";
    assert_eq!(frames((WATCH, 200), &line(2 * LARGE).repeat(15), CHUNK).await.unwrap().len(), 15);
}

#[tokio::test]
async fn large_responses_take_turns_and_small_ones_do_not() {
    let bounds = Bounds::new();
    let get = |length| read(&bounds, ("/pods", 200), stream::iter([vec![b' '; length]]));
    let (first, _second) = (get(LARGE + 1).await.unwrap(), get(LARGE + 1).await.unwrap());
    let mut third = Box::pin(get(LARGE + 1));
    assert!((&mut third).now_or_never().is_none());
    get(LARGE).await.unwrap();
    drop(first);
    third.await.unwrap();
}

#[tokio::test]
async fn a_long_error_keeps_its_code_and_the_start_of_its_message() {
    let message = "é".repeat(LONG_ERROR);
    let invalid = json!({"code": 422, "reason": "Invalid", "message": message}).to_string();
    for (body, reason) in [(&invalid, "Invalid"), (&message, "")] {
        let brief = frames(("/pods", 422), body, CHUNK).await.unwrap();
        let status: Status = serde_json::from_slice(&brief[0]).unwrap();
        assert_eq!((status.code, &*status.reason), (422, reason));
        assert_eq!(status.message, "é".repeat(LONGEST_MESSAGE / 2) + "...");
    }
}

#[tokio::test]
async fn a_trusted_servers_events_may_be_of_any_size_and_density() {
    let line = format!("[{}{{}}]{}\n", "{},".repeat(200_000), " ".repeat(MAX_BYTES));
    let reader = splitter(&Request::get(WATCH).body(()).unwrap()).unwrap();
    let response = reader.read(Response::new(Full::new(Bytes::from(line.clone())))).await;
    assert!(response.unwrap().collect().await.unwrap().to_bytes() == line);
}
