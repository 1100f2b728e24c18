//! The connections under a Kubernetes client. kube's own leave Nagle's algorithm on, which holds
//! the first call on each for 40 ms, and a write after an idle spell needs a new connection.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::http::header::RETRY_AFTER;
use axum::http::{Method, Request, Response, Uri};
use http_body_util::Either;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Builder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use secrecy::ExposeSecret;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};

use crate::responses::{Bounds, splitter};

/// A silent connection is probed after this long, and given up after twice as long.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// The longest `Retry-After` that is honoured, since the pause counts towards the call's deadline.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// With HTTP/1, each watch has a connection, which keeps the buffer that its list has grown.
/// hyper's would grow to 400 KiB.
const READ_BUFFER: usize = 32 << 10;

/// How much of one HTTP/2 response may wait in memory to be read.
#[cfg(feature = "http2")]
const STREAM_WINDOW: u32 = 128 << 10;

/// How the calls to one cluster use connections.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Connections {
    /// HTTP/1.
    OneForEachCall,
    /// HTTP/2, with the feature `http2` and a server that has it.
    Shared,
}

/// Marks a request that heeds `Retry-After`. A lease or a watch has its own pace.
#[derive(Clone)]
pub(crate) struct HonoursRetryAfter;

/// Boxed, so that the binary has the HTTP client once, and not again for proxies.
type Dialer = BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>;

/// Builds a client that repeats only a read whose connection was dropped: queues, watches and the
/// elector retry the rest at their own pace. With `bounds`, it refuses responses that are too large.
pub(crate) fn client(
    config: Config,
    bounds: Option<Bounds>,
    connections: Connections,
) -> anyhow::Result<Client> {
    // kube's layers would panic on a bad scheme or a malformed token.
    ensure!(
        matches!(config.cluster_url.scheme_str(), Some("https" | "http")),
        "the server's address must begin with https://"
    );
    let token = config.auth_info.token.as_ref().map_or("", ExposeSecret::expose_secret);
    ensure!(
        token.bytes().all(|byte| matches!(byte, b' '..=b'~')),
        "the token is malformed: it has a line break, or a character outside ASCII"
    );

    let mut tls = TimeoutConnector::new(connector(&config, connections)?);
    tls.set_connect_timeout(config.connect_timeout);
    tls.set_write_timeout(config.write_timeout);
    let pool = pool().build(tls);
    // The first call goes alone, or each that begins with it would open a connection too.
    let first = Arc::new(Semaphore::new(1));
    if connections == Connections::OneForEachCall {
        first.close();
    }
    let send = service_fn(move |request: Request<_>| {
        let is_patient = request.extensions().get::<HonoursRetryAfter>().is_some();
        let reader = bounds.as_ref().map(|it| it.reader(&request)).or_else(|| splitter(&request));
        let (response, first) = (pool.request(request), Arc::clone(&first));
        async move {
            let _alone = first.acquire().await;
            let response = response.await;
            first.close();
            let response = response?;
            // Delaying the response slows down only the worker that made the request.
            if let Some(pause) = pause_after(&response).filter(|_| is_patient) {
                tokio::time::sleep(pause).await;
            }
            Ok::<_, BoxError>(match reader {
                Some(reader) => reader.read(response).await?.map(Either::Left),
                None => response.map(Either::Right),
            })
        }
    });
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(move |request| read_again_if_dropped(send.clone(), request));
    Ok(Client::new(service, config.default_namespace))
}

/// Only a new connection shows whether the server is really gone.
async fn read_again_if_dropped<S>(send: S, request: Request<Body>) -> Result<S::Response, BoxError>
where
    S: Service<Request<Body>, Error = BoxError> + Clone,
{
    let (head, body) = request.into_parts();
    let again =
        (head.method == Method::GET).then(|| Request::from_parts(head.clone(), Body::empty()));
    match (send.clone().oneshot(Request::from_parts(head, body)).await, again) {
        (Err(error), Some(again)) if is_dropped(&*error) => send.oneshot(again).await,
        (answer, _) => answer,
    }
}

/// Whether the server closed the connection during a call. It may close an idle connection just as
/// we reuse it, so a single drop is no sign of trouble.
pub(crate) fn is_dropped(error: &(dyn Error + 'static)) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};

    let is_cut =
        |error: &io::Error| [BrokenPipe, ConnectionReset, UnexpectedEof].contains(&error.kind());
    // A failure to connect has no error of hyper's among its causes.
    causes(error).filter_map(|cause| cause.downcast_ref::<hyper::Error>()).any(|error| {
        error.is_incomplete_message()
            || error.is_canceled()
            || causes(error).any(|cause| cause.downcast_ref().is_some_and(is_cut))
    })
}

pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

fn pool() -> Builder {
    let mut pool = Builder::new(TokioExecutor::new());
    pool.pool_timer(TokioTimer::new()).http1_max_buf_size(READ_BUFFER);
    #[cfg(feature = "http2")]
    pool.timer(TokioTimer::new())
        .http2_initial_stream_window_size(STREAM_WINDOW)
        // A Go server flushes each frame, so a list costs both sides less in large ones.
        .http2_max_frame_size(STREAM_WINDOW / 2)
        // Room for all of an API server's 100 streams, so that unread ones hold up no other.
        .http2_initial_connection_window_size(128 * STREAM_WINDOW)
        // TCP sends no keepalive while a request is unacknowledged.
        .http2_keep_alive_interval(KEEPALIVE)
        .http2_keep_alive_timeout(KEEPALIVE);
    pool
}

fn connector(config: &Config, connections: Connections) -> anyhow::Result<HttpsConnector<Dialer>> {
    let mut tls = HttpsConnectorBuilder::new()
        .with_tls_config(config.rustls_client_config()?)
        .https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        let name = name.try_into().context("`tls-server-name` is not a host name")?;
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    Ok(match connections {
        #[cfg(feature = "http2")]
        Connections::Shared => tls.enable_all_versions().wrap_connector(dialer(config)?),
        _ => tls.enable_http1().wrap_connector(dialer(config)?),
    })
}

/// How long an overloaded server asks to be left alone.
fn pause_after<B>(response: &Response<B>) -> Option<Duration> {
    let seconds = response.headers().get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    (!response.status().is_success()).then(|| Duration::from_secs(seconds).min(LONGEST_PAUSE))
}

fn dialer(config: &Config) -> anyhow::Result<Dialer> {
    // The URL may have a password in it, so this does not quote it.
    const BAD_PROXY: &str = "the proxy in HTTPS_PROXY or `proxy-url` must begin with http://";

    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // Only keepalives distinguish a watch whose server has vanished from a quiet watch.
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE / 3));
    tcp.set_keepalive_retries(Some(3));
    let Some(url) = &config.proxy_url else {
        return Ok(Dialer::new(tcp.map_err(BoxError::from)));
    };
    let proxies = Matcher::builder().all(url.to_string()).build();
    let proxy = proxies.intercept(&config.cluster_url).context(BAD_PROXY)?;
    ensure!(proxy.uri().scheme_str() == Some("http"), BAD_PROXY);
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(password) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(password.clone());
    }
    // Only an error's last cause is reported, so put the whole chain into one message.
    let address = proxy.uri().clone();
    Ok(Dialer::new(tunnel.map_err(move |error| {
        let cause = anyhow::Error::from(error);
        format!("the proxy {address} fails: {cause:#}; check HTTPS_PROXY and NO_PROXY").into()
    })))
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;
    use tokio::io::{AsyncBufReadExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;

    fn config(server: &str, proxy: Option<&str>) -> Config {
        let mut config = Config::new(server.parse().unwrap());
        config.proxy_url = proxy.map(|url| url.parse().unwrap());
        config.root_cert = Some(Vec::new());
        config
    }

    fn client(config: Config) -> anyhow::Result<Client> {
        super::client(config, None, Connections::OneForEachCall)
    }

    #[tokio::test]
    async fn small_writes_are_not_held_back() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = config(&format!("https://{}", listener.local_addr().unwrap()), None);
        let socket = dialer(&config).unwrap().oneshot(config.cluster_url).await.unwrap();
        assert!(socket.inner().nodelay().unwrap());
    }

    #[tokio::test]
    async fn a_proxy_is_asked_for_a_tunnel_with_its_password() {
        let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://me:p%40ss@{}", proxy.local_addr().unwrap());
        let client = client(config("https://127.0.0.1:6443", Some(&url))).unwrap();
        let call = tokio::spawn(async move { client.apiserver_version().await });

        let mut lines = BufReader::new(proxy.accept().await.unwrap().0).lines();
        let mut head = Vec::new();
        while let Some(line) = lines.next_line().await.unwrap().filter(|line| !line.is_empty()) {
            head.push(line);
        }
        assert_eq!(head[0], "CONNECT 127.0.0.1:6443 HTTP/1.1");
        assert!(head.iter().any(|line| line.ends_with(": Basic bWU6cEBzcw==")), "{head:?}");

        drop(lines);
        let problem = crate::connect::explain(&call.await.unwrap().unwrap_err());
        assert!(problem.contains("the proxy http://127.0.0.1:"), "{problem}");
    }

    #[tokio::test]
    async fn a_write_that_is_told_to_wait_does() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = client(config(&format!("http://{}", listener.local_addr().unwrap()), None));
        let refuse = async || (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")]);
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(refuse)).into_future());

        let began = std::time::Instant::now();
        let error = client
            .unwrap()
            .request_text(Request::post("/").extension(HonoursRetryAfter).body(Vec::new()).unwrap())
            .await;
        assert!(matches!(error, Err(kube::Error::Api(status)) if status.code == 429));
        assert!(began.elapsed() >= Duration::from_secs(1));
    }

    #[tokio::test]
    async fn only_a_read_is_sent_again_after_a_dropped_connection_and_only_once() {
        for (method, drops, is_answered) in
            [("GET", 1, true), ("GET", 2, false), ("POST", 1, false)]
        {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let client =
                client(config(&format!("http://{}", listener.local_addr().unwrap()), None));
            tokio::spawn(async move {
                for _ in 0..drops {
                    // Closing a socket with unread data resets it.
                    listener.accept().await.unwrap().0.peek(&mut [0]).await.unwrap();
                }
                axum::serve(listener, axum::Router::new().fallback(async || "ok")).await
            });
            let request = Request::builder().method(method).uri("/").body(Vec::new()).unwrap();
            let answer = client.unwrap().request_text(request).await;
            assert_eq!(answer.is_ok(), is_answered, "{method} after {drops}");
            assert!(answer.err().is_none_or(|error| is_dropped(&error)));
        }
    }

    #[test]
    fn only_a_refusal_with_seconds_makes_a_pause_and_not_a_long_one() {
        for (code, header, seconds) in
            [(429, "2", Some(2)), (503, "3600", Some(8)), (429, "soon", None), (201, "2", None)]
        {
            let response = Response::builder().status(code).header(RETRY_AFTER, header).body(());
            assert_eq!(pause_after(&response.unwrap()), seconds.map(Duration::from_secs));
        }
    }

    #[test]
    fn what_cannot_go_into_a_request_is_refused() {
        for (server, token, cause) in [
            ("127.0.0.1:6443", "abc", "https://"),
            ("https://127.0.0.1", "abc\n", "line break"),
            ("https://127.0.0.1", "abcé", "outside ASCII"),
        ] {
            let mut config = config(server, None);
            config.auth_info.token = Some(token.into());
            let error = client(config).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.contains("abc"), "{error}");
        }
    }

    #[test]
    fn another_kind_of_proxy_is_refused_without_its_password() {
        for url in ["socks5://me:secret@127.0.0.1:1080", "ftp://me:secret@127.0.0.1"] {
            let error = dialer(&config("https://127.0.0.1", Some(url))).unwrap_err().to_string();
            assert!(error.contains("http://") && !error.contains("secret"), "{error}");
        }
    }
}
