//! Splits a watch into its events, and bounds the responses of a remote cluster, whose API server may
//! be anybody's program. kube reads a body to its end.
//!
//! No response is decompressed, since we never ask for gzip.

mod density;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use axum::body::{Bytes, HttpBody};
use axum::http::{Request, Response, StatusCode};
use futures::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use kube::core::Status;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::BoxError;

/// Room for any one object. An API server accepts 3 MiB, and may write each byte as six.
const MAX_BYTES: usize = 20 << 20;

/// Room for the maps and arrays of 90,000 addresses, which is more than etcd stores in one object.
const MAX_DECODED: usize = 64 << 20;

/// A response or watch event over this size needs a permit to be read further.
const LARGE: usize = 1 << 20;

/// How many large ones are read from one cluster at a time. The others wait in their sockets.
const LARGE_AT_A_TIME: usize = 2;

/// Errors are kept and logged, so an error's body over this size loses its details.
const LONG_ERROR: usize = 64 << 10;

/// The most bytes of an error's message that are kept.
const LONGEST_MESSAGE: usize = 4 << 10;

pub(crate) type BoundedBody = UnsyncBoxBody<Bytes, BoxError>;

/// As a request's extension, it lowers the most bytes that the response may have.
#[derive(Clone, Copy)]
pub(crate) struct MaxBytes(pub usize);

#[derive(Debug, thiserror::Error)]
#[error(
    "the API server's answer to {call} {excess} {} MiB; delete the object that is so large, or check what answers at that address",
    limit >> 20
)]
pub(crate) struct TooLarge {
    call: String,
    excess: &'static str,
    limit: usize,
}

/// What the calls to one cluster share.
#[derive(Clone)]
pub(crate) struct Bounds(Arc<Semaphore>);

impl Bounds {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(LARGE_AT_A_TIME)))
    }

    /// The reader for the response to `request`.
    pub(crate) fn reader<B>(&self, request: &Request<B>) -> Reader {
        let is_watch = is_watch(request);
        let verb = if is_watch { "WATCH" } else { request.method().as_str() };
        Reader {
            call: format!("{verb} {}", request.uri().path()),
            is_watch,
            max_bytes: request.extensions().get().map_or(MAX_BYTES, |&MaxBytes(most)| most),
            max_decoded: MAX_DECODED,
            permits: Arc::clone(&self.0),
            permit: None,
            buffer: Vec::new(),
        }
    }
}

/// The reader for a trusted server, if `request` is a watch. It refuses nothing.
pub(crate) fn splitter<B>(request: &Request<B>) -> Option<Reader> {
    let reader = is_watch(request).then(|| Bounds::new().reader(request))?;
    Some(Reader { max_bytes: usize::MAX, max_decoded: usize::MAX, ..reader })
}

fn is_watch<B>(request: &Request<B>) -> bool {
    request.uri().query().unwrap_or_default().split('&').any(|pair| pair == "watch=true")
}

/// Reads one response.
pub(crate) struct Reader {
    call: String,
    is_watch: bool,
    max_bytes: usize,
    max_decoded: usize,
    permits: Arc<Semaphore>,
    permit: Option<OwnedSemaphorePermit>,
    buffer: Vec<u8>,
}

impl Reader {
    /// Reads the whole body, or for a watch returns a body that yields whole lines.
    pub(crate) async fn read<B>(
        mut self,
        response: Response<B>,
    ) -> Result<Response<BoundedBody>, BoxError>
    where
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
    {
        let (mut head, mut body) = response.into_parts();
        let is_error = head.status.is_client_error() || head.status.is_server_error();
        if self.is_watch && !is_error {
            return Ok(Response::from_parts(head, self.lines(body)));
        }
        self.check_length(body.size_hint().lower().try_into().unwrap_or(usize::MAX))?;
        while let Some(data) = next_data(&mut body).await? {
            self.append(&data).await?;
        }
        let mut whole = self.take()?;
        if is_error && whole.len() > LONG_ERROR {
            whole = serde_json::to_vec(&brief_status(head.status, &whole))?.into();
        }
        // The caller may await something else before it decodes the body.
        if let Some(permit) = self.permit {
            head.extensions.insert(Arc::new(permit));
        }
        Ok(Response::from_parts(head, Full::new(whole).map_err(BoxError::from).boxed_unsync()))
    }

    fn lines<B>(self, body: B) -> BoundedBody
    where
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
    {
        let next = async |(mut reader, mut body, mut unread): (Self, B, Bytes)| {
            let line = reader.next_line(&mut body, &mut unread).await?;
            Ok::<_, BoxError>(line.map(|line| (Frame::data(line), (reader, body, unread))))
        };
        StreamBody::new(stream::try_unfold((self, body, Bytes::new()), next)).boxed_unsync()
    }

    /// `unread` is what the last frame of `body` had after the previous line.
    async fn next_line<B>(
        &mut self,
        body: &mut B,
        unread: &mut Bytes,
    ) -> Result<Option<Bytes>, BoxError>
    where
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Unpin,
    {
        while !self.buffer.ends_with(b"\n") {
            if unread.is_empty() {
                match next_data(body).await {
                    Ok(Some(data)) => *unread = data,
                    // A lost connection is no outage. Opening the watch again shows if there is one.
                    Ok(None) | Err(_) => return Ok(None),
                }
            }
            // This finds the line break with `memchr`, and cannot fail on a slice.
            let length = std::io::BufRead::skip_until(&mut &unread[..], b'\n')?;
            self.append(&unread.split_to(length)).await?;
        }
        self.permit = None;
        Ok(Some(self.take()?))
    }

    async fn append(&mut self, data: &[u8]) -> Result<(), BoxError> {
        let length = self.buffer.len() + data.len();
        self.check_length(length)?;
        if length > LARGE && self.permit.is_none() {
            self.permit = Some(Arc::clone(&self.permits).acquire_owned().await?);
        }
        self.buffer.extend_from_slice(data);
        Ok(())
    }

    fn check_length(&self, length: usize) -> Result<(), TooLarge> {
        if length > self.max_bytes {
            return Err(TooLarge {
                call: self.call.clone(),
                excess: "is over",
                limit: self.max_bytes,
            });
        }
        Ok(())
    }

    fn take(&mut self) -> Result<Bytes, TooLarge> {
        if density::exceeds(&self.buffer, self.max_decoded) {
            return Err(TooLarge {
                call: self.call.clone(),
                excess: "would decode to over",
                limit: self.max_decoded,
            });
        }
        Ok(std::mem::take(&mut self.buffer).into())
    }
}

async fn next_data<B>(body: &mut B) -> Result<Option<Bytes>, BoxError>
where
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let frame = body.frame().await.transpose().map_err(Into::into)?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

/// The code, the reason and the start of the message of an error. Validation quotes whole values.
fn brief_status(code: StatusCode, body: &[u8]) -> Status {
    let status = serde_json::from_slice::<Status>(body);
    let status = status.unwrap_or_else(|_| Status::failure(&String::from_utf8_lossy(body), ""));
    Status::failure(&shorten(&status.message), &shorten(&status.reason)).with_code(code.as_u16())
}

/// The start of a message that a server has chosen.
pub(crate) fn shorten(message: &str) -> String {
    match message.split_at(message.floor_char_boundary(LONGEST_MESSAGE)) {
        (whole, "") => whole.to_owned(),
        (start, _) => format!("{start}..."),
    }
}
