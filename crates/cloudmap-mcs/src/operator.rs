//! Puts the parts together.

use std::sync::Arc;

use mc_runtime::Runtime;

use crate::claim::{Directory, Tenure};
use crate::cloudmap::{Access, CloudMap};
use crate::flags::Options;
use crate::identity::Properties;
use crate::import::Purpose;
use crate::mirror::{Mirror, Pace};
use crate::{claim, export, heartbeat, import, tidy};

/// What every part needs.
pub(crate) struct Shared {
    pub cloud_map: Arc<CloudMap>,
    pub properties: Properties,
    pub mirror: Arc<Mirror>,
    pub directory: Directory,
    pub tenure: Tenure,
    pub pace: Pace,
}

impl Shared {
    pub(crate) async fn set_up(
        runtime: &mut Runtime,
        access: &Access,
        pace: Pace,
    ) -> anyhow::Result<Arc<Self>> {
        let cloud_map = Arc::new(CloudMap::connect(access, runtime.writer().clone()).await?);
        let properties = Properties::watch(runtime);
        let mirror = Mirror::set_up(runtime, &cloud_map, &properties, pace);
        let (directory, tenure) = (Directory::new(&cloud_map), Tenure::watch(runtime));
        tenure.on_change({
            let mirror = Arc::clone(&mirror);
            move || mirror.wake_all()
        });
        Ok(Arc::new(Self { cloud_map, properties, mirror, directory, tenure, pace }))
    }
}

pub(crate) async fn set_up(
    runtime: &mut Runtime,
    access: &Access,
    options: Options,
) -> anyhow::Result<()> {
    let shared = &Shared::set_up(runtime, access, options.pace).await?;
    let local = export::set_up(runtime, shared, &options);
    let pulses = heartbeat::set_up(runtime, shared, options.heartbeat_timeout);
    let purpose = Purpose::Operate(options.import_layout, pulses, Arc::clone(&local));
    let imports = import::set_up(runtime, shared, purpose);
    claim::set_up(runtime, shared, (&local, &imports), options.pace);
    if let Some(after) = options.remove_empty_after {
        tidy::set_up(runtime, shared, after);
    }
    Ok(())
}
