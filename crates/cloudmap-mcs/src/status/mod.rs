//! The `status` command. Without AWS credentials it shows what the cluster knows.

mod overview;
mod survey;

use mc_core::trace::{Registry, Trace};
use mc_core::{ObjectKey, labels};
use mc_runtime::output::Format;
use mc_runtime::{Runtime, mcs};

use self::survey::Survey;
use crate::cloudmap::Access;
use crate::identity::{LEASE, Properties};
use crate::import::Caches;

pub(crate) async fn print(
    runtime: &mut Runtime,
    access: &Access,
    service: Option<&ObjectKey>,
    format: Format,
) -> anyhow::Result<()> {
    let Some(key) = service else { return overview::print(runtime, access, format).await };
    let (properties, caches) = (Properties::watch(runtime), Caches::watch(runtime));
    runtime.sync().await?;
    let mut local =
        mcs::read_local(runtime, key, LEASE, labels::DERIVED_SERVICE_ANNOTATION).await?;
    let import = caches.imports.get(key).ok().flatten();
    local.hold = import.and_then(|import| import.sources.hold_note(key));
    let registry = match properties.identity() {
        Ok(identity) => match Survey::take(access, runtime.writer(), Some(key)).await {
            Ok(survey) => {
                let own = (identity.cluster.as_str(), identity.clusterset.as_str());
                local.operator_problem =
                    local.operator_problem.or(mcs::Peer::own_silence(&survey.peers(), own));
                Registry::Exports(survey.exporters(key, &identity))
            }
            Err(unavailable) => unavailable,
        },
        Err(error) => {
            local.operator_problem = Some(format!("{error:#}"));
            Registry::NotChecked("this cluster has no identity".to_owned())
        }
    };
    mcs::print_trace(Trace::of(key, &local, &registry), format)
}
