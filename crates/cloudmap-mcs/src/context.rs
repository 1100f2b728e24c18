//! What every controller shares.

use std::sync::Arc;

use mc_runtime::Runtime;
use parking_lot::Mutex;

use crate::claim::{Directory, IdOwnership};
use crate::cloudmap::{Access, CloudMap};
use crate::identity::Properties;
use crate::mirror::{Mirror, Pace};

pub(crate) struct Context {
    pub cloud_map: Arc<CloudMap>,
    pub properties: Properties,
    pub mirror: Arc<Mirror>,
    pub directory: Directory,
    pub id_ownership: IdOwnership,
    pub pace: Pace,
    /// Whether Cloud Map refuses the writes of our heartbeat. `None` until that is settled.
    pub is_heartbeat_refused: Mutex<Option<bool>>,
}

impl Context {
    pub(crate) async fn set_up(
        runtime: &mut Runtime,
        access: &Access,
        pace: Pace,
    ) -> anyhow::Result<Arc<Self>> {
        let cloud_map = Arc::new(CloudMap::connect(access, runtime.writer().clone()).await?);
        let properties = Properties::watch(runtime);
        let mirror = Mirror::set_up(runtime, &cloud_map, &properties, pace);
        let (directory, id_ownership) = (Directory::new(&cloud_map), IdOwnership::watch(runtime));
        id_ownership.on_change({
            let mirror = Arc::clone(&mirror);
            move || mirror.enqueue_all()
        });
        Ok(Arc::new(Self {
            cloud_map,
            properties,
            mirror,
            directory,
            id_ownership,
            pace,
            is_heartbeat_refused: Mutex::default(),
        }))
    }
}
