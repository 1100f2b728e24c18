//! The test bed: real Kubernetes control planes on loopback, and stand-ins for Cloud Map and Istio.
//!
//! A [`Bed`] owns a scratch folder and every process started in it. A [`Cluster`] is an API
//! server in a bed, and an [`Operator`] one of our binaries holding its chart's token. For
//! clusters with nodes, see [`nodes`].

pub mod antrea_mc;
mod api_server;
mod bed;
pub mod bench;
pub mod chaos;
pub mod cloudmap_mcs;
mod cluster;
pub mod emulator;
mod etcd;
pub mod ingress_controller;
pub mod kubean_infomanifest;
mod kubelet;
mod mcs_routing;
pub mod nodes;
mod objects;
mod operator;
mod pki;
mod pool;
mod process;
pub mod programs;
mod recreate;
mod release;
mod step;
pub mod upstream;
pub mod vc_syncer;
mod wait;
mod webhooks;

pub use bed::{Bed, free_port};
pub use cluster::{Cluster, ClusterOptions};
pub use etcd::Snapshot;
pub use kubelet::Kubelet;
pub use objects::{Kind, documents, kinds};
pub use operator::{Launcher, Operator, http_get};
pub use pki::{Authority, Issued};
pub use process::{Output, Process, run};
pub use release::{Release, chart, crds_of, helm_template, token};
pub use step::Step;
pub use wait::{after_heavy_work, eventually, retry, until_eq};
