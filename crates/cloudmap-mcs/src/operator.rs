//! Puts the parts together.

use std::sync::Arc;

use mc_runtime::Runtime;

use crate::cloudmap::Access;
use crate::context::Context;
use crate::flags::Options;
use crate::import::Purpose;
use crate::{claim_controller, export, gc, heartbeat, import};

pub(crate) async fn set_up(
    runtime: &mut Runtime,
    access: &Access,
    options: Options,
) -> anyhow::Result<()> {
    let context = &Context::set_up(runtime, access, options.pace).await?;
    let local = export::set_up(runtime, context, &options.export);
    let livenesses = heartbeat::set_up(runtime, context, options.heartbeat_timeout.0);
    let purpose = Purpose::Operate(options.import_layout, livenesses, Arc::clone(&local));
    let imports = import::set_up(runtime, context, purpose);
    claim_controller::set_up(runtime, context, (&local, &imports), options.pace);
    if let Some(after) = options.remove_empty_after.0 {
        gc::set_up(runtime, context, after);
    }
    Ok(())
}
