//! Which classes are served now: those whose CRDs exist and may be read, and whose Leases we hold.

use std::sync::Arc;

use mc_runtime::Runtime;
use mc_runtime::cache::Availability;

use crate::api::Class;
use crate::config::LiveConfig;

pub(super) struct Outputs {
    pub kinds: Kinds,
    /// For each of [`Class::ALL`].
    leases: [Availability; 2],
}

/// The kinds that each class needs.
#[derive(Clone)]
pub(super) struct Kinds(pub Vec<(Class, Availability)>);

impl Kinds {
    pub(super) fn exist_for(&self, class: Class) -> bool {
        self.0.iter().all(|(of, kind)| *of != class || kind.is_available())
    }
}

impl Outputs {
    /// The Leases of the class `first` are held even if no class has its kinds.
    pub(super) fn new(
        runtime: &mut Runtime,
        kinds: Kinds,
        first: Class,
        config: &Arc<LiveConfig>,
    ) -> Self {
        let leases = Class::ALL.map(|class| {
            let (kinds, config) = (kinds.clone(), Arc::clone(config));
            runtime.hold_leases(move || {
                let is_wanted =
                    kinds.exist_for(class) || class == first && !kinds.exist_for(class.other());
                if is_wanted { config.leases(class) } else { Vec::new() }
            })
        });
        Self { kinds, leases }
    }

    /// Until they are held, the class is left to the controller that we replace.
    pub(super) fn leases(&self, class: Class) -> &Availability {
        &self.leases[class as usize]
    }

    pub(super) fn serves(&self, class: Class) -> bool {
        self.kinds.exist_for(class) && self.leases(class).is_available()
    }

    pub(super) fn on_change(&self, enqueue: impl Fn() + Clone + Send + Sync + 'static) {
        let kinds = self.kinds.0.iter().map(|(_, kind)| kind);
        kinds.chain(&self.leases).for_each(|it| it.on_change(enqueue.clone()));
    }
}
