//! The two ingress classes, and the controller that each replaces.

use clap::ValueEnum;
use mc_runtime::cache::Watch;

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Class {
    /// istio.ingress.networking.knative.dev, in place of net-istio
    Istio,
    /// gateway-api.ingress.networking.knative.dev, in place of net-gateway-api
    GatewayApi,
}

/// The classes that the command line allows.
#[derive(Clone, Debug)]
pub(crate) struct Classes(Vec<Class>);

impl Class {
    pub(crate) const ALL: [Self; 2] = [Self::Istio, Self::GatewayApi];

    /// The value of an Ingress's class annotation.
    pub(crate) fn annotation(self) -> &'static str {
        match self {
            Self::Istio => "istio.ingress.networking.knative.dev",
            Self::GatewayApi => "gateway-api.ingress.networking.knative.dev",
        }
    }

    /// The project that we replace.
    pub(crate) fn upstream(self) -> &'static str {
        match self {
            Self::Istio => "net-istio",
            Self::GatewayApi => "net-gateway-api",
        }
    }

    /// The first of upstream's Leases under the default settings.
    pub(crate) const fn first_lease(self) -> &'static str {
        match self {
            Self::Istio => {
                "net-istio-controller.knative.dev.net-istio.pkg.reconciler.ingress.reconciler.00-of-01"
            }
            Self::GatewayApi => {
                "net-gateway-api-controller.knative.dev.net-gateway-api.pkg.reconciler.ingress.reconciler.00-of-01"
            }
        }
    }

    pub(crate) fn other(self) -> Self {
        if self == Self::Istio { Self::GatewayApi } else { Self::Istio }
    }
}

impl Classes {
    pub(crate) fn new(named: &[Class]) -> Self {
        Self(Class::ALL.into_iter().filter(|class| named.contains(class)).collect())
    }

    pub(crate) fn has(&self, class: Class) -> bool {
        self.0.contains(&class)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Class> {
        self.0.iter().copied()
    }

    /// The class whose webhooks are served.
    pub(crate) fn first(&self) -> Class {
        self.iter().next().unwrap_or(Class::Istio)
    }

    /// A watch of a kind that `class` writes. Only the sole class cannot do without its kinds.
    pub(crate) fn watch(&self, class: Class, watch: Watch) -> Watch {
        let watch = watch.only_if(self.has(class));
        if self.0.len() > 1 { watch.optional().if_permitted() } else { watch }
    }
}
