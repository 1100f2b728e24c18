//! What every call goes through: a rate limit, a counter and, for a write, the [`Writer`].
//!
//! [`Writer`]: mc_runtime::writer::Writer

use std::sync::LazyLock;
use std::time::Duration;

use aws_sdk_servicediscovery::Error as Sdk;
use aws_sdk_servicediscovery::error::SdkError;
use aws_sdk_servicediscovery::types::OperationStatus;
use mc_runtime::writer::External;
use prometheus::IntCounterVec;
use tokio::time::{Instant, sleep};

use super::rates::Call;
use super::{CloudMap, Error};

/// After this an operation's outcome is left to the next run to find out.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(60);

static CALLS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Calls to Cloud Map; the SDK's own retries count as one.";
    mc_runtime::counter("cloudmap_mcs_calls_total", help, &["operation", "result"])
});

impl CloudMap {
    /// The SDK's futures are large, so `send` makes one only when it is its turn.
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

    /// Waits for an asynchronous operation, if there is one, in a namespace that `owner` owns.
    pub(super) async fn finish(
        &self,
        operation: Option<String>,
        owner: Option<&str>,
    ) -> Result<(), Error> {
        let Some(operation) = &operation else { return Ok(()) };
        let send = || {
            let request = self.client.get_operation().operation_id(operation);
            request.set_owner_account(owner.map(str::to_owned)).send()
        };
        let started = Instant::now();
        while started.elapsed() < OPERATION_TIMEOUT {
            // Waiting half as long again each time adds at most half to the operation's time.
            sleep(
                (started.elapsed() / 2).clamp(Duration::from_millis(200), Duration::from_secs(3)),
            )
            .await;
            let state = match self.read(Call::GetOperation, send).await {
                Err(Error::NotFound(_)) => None,
                reply => reply?.operation,
            };
            match state {
                Some(state) if state.status == Some(OperationStatus::Success) => return Ok(()),
                Some(state) if state.status == Some(OperationStatus::Fail) => {
                    let (code, message) = (state.error_code(), state.error_message());
                    return Err(Error::Failed(format!(
                        "a Cloud Map operation failed: {}: {}",
                        code.unwrap_or_default(),
                        message.unwrap_or_default()
                    )));
                }
                _ => {}
            }
        }
        Err(Error::Failed("a Cloud Map operation is taking over a minute; still trying".to_owned()))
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
