//! The `status` command. While the leader is away it shows what this cluster knows.

mod overview;
mod survey;

use antrea_mc_api::cluster_set::ClusterSets;
use mc_core::ObjectKey;
use mc_core::trace::{Registry, Trace};
use mc_runtime::output::Format;
use mc_runtime::{Runtime, mcs};

use self::survey::Survey;
use crate::flags::Options;
use crate::member::NAME;
use crate::watched::{IMPORTED_SERVICE, ImportKey, Imported};

pub(crate) async fn print(
    runtime: &mut Runtime,
    options: &Options,
    service: Option<&ObjectKey>,
    format: Format,
) -> anyhow::Result<()> {
    let Some(key) = service else { return overview::print(runtime, options, format).await };
    let (sets, imported) = (ClusterSets::watch(runtime), Imported::watch(runtime));
    runtime.sync().await?;
    let mut local = mcs::read_local(runtime, key, NAME, IMPORTED_SERVICE).await?;
    let service = imported.primary(&ImportKey::Service(key.clone())).ok().flatten();
    local.hold = service.filter(|it| it.is_held).map(|it| it.hold_note());
    let registry = match Survey::take(runtime, sets.current()?.as_deref(), Some(key)).await {
        Ok(survey) => {
            local.operator_problem = local.operator_problem.or(survey.own_silence());
            Registry::Exports(survey.exporters())
        }
        Err(unavailable) => unavailable,
    };
    mcs::print_trace(Trace::of(key, &local, &registry), format)
}
