//! Labels and annotations that other programs read, so their spelling is fixed.

/// On an EndpointSlice: the Service that it backs.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";

/// On an EndpointSlice: the controller that maintains it.
pub const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";

/// On a derived Service or its slices: the name of the ServiceImport.
pub const IMPORT_NAME: &str = "multicluster.kubernetes.io/service-name";

/// On a derived Service or its slices: the exporting cluster.
pub const SOURCE_CLUSTER: &str = "multicluster.kubernetes.io/source-cluster";

/// On a ServiceImport: the one Service behind it, to which a gateway can send its routes.
pub const DERIVED_SERVICE: &str = "multicluster.kubernetes.io/derived-service";

/// On a ServiceImport: the derived Service of each exporting cluster, as JSON.
pub const DERIVED_SERVICE_ANNOTATION: &str = "multicluster.k8s.aws/derived-service";
