//! What every call goes through: a rate limit, a counter and, for a write, the [`Writer`].
//!
//! [`Writer`]: mc_runtime::writer::Writer

use std::sync::LazyLock;

use aws_sdk_servicediscovery::Error as Sdk;
use aws_sdk_servicediscovery::error::SdkError;
use mc_runtime::writer::External;
use prometheus::IntCounterVec;

use super::rates::Call;
use super::{CloudMap, Error};

static CALLS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Calls to Cloud Map; the SDK's own retries count as one.";
    mc_runtime::counter("cloudmap_mcs_calls_total", help, &["operation", "result"])
});

impl CloudMap {
    /// The SDK's futures are large, so `send` creates one only after the rate limit allows the
    /// call.
    pub(super) async fn read<T, E, Sent: Future<Output = Result<T, SdkError<E>>>>(
        &self,
        call: Call,
        send: impl FnOnce() -> Sent,
    ) -> Result<T, Error>
    where
        E: std::error::Error + 'static,
        Sdk: From<SdkError<E>>,
    {
        let _turn = self.limits.wait(call).await;
        counted(call, Box::pin(send())).await
    }

    /// Returns `None` in a dry run.
    pub(super) async fn write<T, E, Sent: Future<Output = Result<T, SdkError<E>>>>(
        &self,
        call: Call,
        change: External<'_>,
        send: impl FnOnce() -> Sent,
    ) -> Result<Option<T>, Error>
    where
        E: std::error::Error + 'static,
        Sdk: From<SdkError<E>>,
    {
        // The wait comes first, so that the writer checks the lease at the last moment.
        let _turn = if self.writer.is_dry_run() { None } else { self.limits.wait(call).await };
        self.writer.external(change, counted(call, Box::pin(send()))).await
    }
}

async fn counted<T, E>(
    call: Call,
    send: impl Future<Output = Result<T, SdkError<E>>>,
) -> Result<T, Error>
where
    E: std::error::Error + 'static,
    Sdk: From<SdkError<E>>,
{
    let reply = send.await;
    CALLS.with_label_values(&[call.name(), if reply.is_ok() { "ok" } else { "error" }]).inc();
    reply.map_err(|error| Error::from_sdk(call, error))
}
