//! Labels and annotations.

/// On a copy, its tenant's cluster key. A pod and a Namespace have it as a label too.
pub const CLUSTER: &str = "tenancy.x-k8s.io/cluster";
/// On a copy, the namespace of its original.
pub const NAMESPACE: &str = "tenancy.x-k8s.io/namespace";
/// On a copy, the uid of its original.
pub const UID: &str = "tenancy.x-k8s.io/uid";
/// On a copy, the owners of its original, as JSON.
pub const OWNERS: &str = "tenancy.x-k8s.io/ownerReferences";
/// On a copy, its VirtualCluster's name.
pub const VC_NAME: &str = "tenancy.x-k8s.io/vcname";
/// On a copy, its VirtualCluster's namespace.
pub const VC_NAMESPACE: &str = "tenancy.x-k8s.io/vcnamespace";
/// On a super Namespace, its VirtualCluster's uid.
pub const VC_UID: &str = "tenancy.x-k8s.io/vcuid";
/// Marks the Namespace of a control plane.
pub const ROOT_NAMESPACE: &str = "tenancy.x-k8s.io/vcrootns";
/// Marks a copy, under [`Gate::SuperClusterLabelling`](super::Gate::SuperClusterLabelling).
pub const CONTROLLED: &str = "tenancy.x-k8s.io/controlled";
/// On a Service's copy, the IP of its original.
pub const TENANT_IP: &str = "tenancy.x-k8s.io/clusterIP";
/// On a Service and its copy, the IP of the copy.
pub const SUPER_IP: &str = "transparency.tenancy.x-k8s.io/clusterIP";
/// On the copy of a legacy token Secret, the name of its original.
pub const SECRET_NAME: &str = "tenancy.x-k8s.io/secret.name";
/// Labels the copy of a legacy token Secret with the uid of its original.
pub const SECRET_UID: &str = "tenancy.x-k8s.io/secret.UID";
/// Marks a virtual node.
pub const VIRTUAL_NODE: &str = "tenancy.x-k8s.io/virtualnode";
/// Publishes a class or a CRD of the super cluster to every tenant.
pub const PUBLIC: &str = "tenancy.x-k8s.io/super.public";
/// On a pod, asks that its DNS settings stay.
pub const KEEP_DNS: &str = "tenancy.x-k8s.io/disable.dnsPolicyMutation";
/// On a pod, asks that it is not synced.
pub const IGNORE: &str = "tenancy.x-k8s.io/ignore-sync";
/// On a pod's copy, its Deployment's name; see [`pod::add_deployment`](super::pod::add_deployment).
pub const DEPLOYMENT_NAME: &str = "tenancy.x-k8s.io/extend.deployment.name";
/// On a pod's copy, its Deployment's uid.
pub const DEPLOYMENT_UID: &str = "tenancy.x-k8s.io/extend.deployment.uid";
/// On a VirtualCluster, its kubeconfig in base64.
pub const KUBECONFIG: &str = "tenancy.x-k8s.io/admin-kubeconfig";
/// On a VirtualCluster, the Secret that has its kubeconfig.
pub const KUBECONFIG_SECRET: &str = "tenancy.x-k8s.io/secret.admin-kubeconfig";

// The keys below are ours. Each has a format version, and a prefix that upstream never removes.

/// On a pod's copy, which of its scheduling gates are the tenant's, with commas between.
pub const GATES: &str = "tenancy.x-k8s.io/v1.scheduling-gates";
/// On a pod's copy, a hash of its original's initial resources. It is removed when those change.
pub const RESOURCES: &str = "tenancy.x-k8s.io/v1.resources";
/// On the copy of a pod with a `subdomain`, its hosts file.
pub const HOSTS: &str = "tenancy.x-k8s.io/v1.hosts";
/// Labels a Secret of tokens with the uid of the tenant's pod.
pub const TOKENS_OF: &str = "tenancy.x-k8s.io/v1.tokens-of";
/// On a Secret of tokens, the pod's name.
pub const POD: &str = "tenancy.x-k8s.io/v1.pod";
/// On a Secret of tokens, when to renew them.
pub const RENEW_AT: &str = "tenancy.x-k8s.io/v1.renew-at";
/// On a Secret of tokens, the uid of the tenant's ServiceAccount that they were issued for.
pub const ACCOUNT_UID: &str = "tenancy.x-k8s.io/v1.account-uid";
/// Marks a copy whose addresses have all passed the isolation rules.
pub const VETTED: &str = "tenancy.x-k8s.io/v1.vetted";
/// Marks a copy whose private addresses have been checked too, as where Nodes have no `podCIDRs`.
pub const VETTED_PRIVATE: &str = "tenancy.x-k8s.io/v1.vetted-private";
/// Marks a super Namespace whose pods accept no traffic from other tenants.
pub const ISOLATED: &str = "tenancy.x-k8s.io/v1.isolated";
/// Labels the NetworkPolicies that isolate a tenant.
pub const ISOLATION: &str = "tenancy.x-k8s.io/v1.isolation";
/// Labels the copy of a pod that one of its tenant's NetworkPolicies selects for ingress.
pub const HAS_POLICY: &str = "tenancy.x-k8s.io/v1.has-policy";
/// Labels the copy of a pod whose node has been cordoned for longer than `--drain-timeout`.
pub const DRAIN_OVERDUE: &str = "tenancy.x-k8s.io/v1.drain-overdue";
/// On a Service's copy, the node ports that its original last asked for, with commas between.
pub const NODE_PORTS: &str = "tenancy.x-k8s.io/v1.node-ports";
/// On a tenant's Service, its `managedFields` as JSON, while the syncer changes its spec.
pub const MANAGED_FIELDS: &str = "tenancy.x-k8s.io/v1.managed-fields";
/// On a Service's copy, the JSON of an original that was deleted to get the copy's IP. The syncer
/// reads and removes this annotation, but never sets it.
pub const REMAKING: &str = "tenancy.x-k8s.io/v1.remaking";
/// On a tenant's Service, its spec as JSON, while it changes to the IP of its copy.
pub const MIRRORING: &str = "tenancy.x-k8s.io/v1.mirroring";
/// On a tenant's Service, the IP that its manifest names, if it has got another.
pub const ASKED_IP: &str = "tenancy.x-k8s.io/v1.asked-ip";
/// On a tenant's Service, the `healthCheckNodePort` that its manifest names, if it has got another.
pub const ASKED_HEALTH_PORT: &str = "tenancy.x-k8s.io/v1.asked-health-check-port";
/// On a tenant's Service, its former `healthCheckNodePort`, while it changes to that of its copy.
pub const FORMER_HEALTH_PORT: &str = "tenancy.x-k8s.io/v1.former-health-check-port";
/// The finalizer on VirtualClusters, and on tenants' claims and custom resources, which lets the
/// syncer see their deletion.
pub const FINALIZER: &str = "tenancy.x-k8s.io/v1.vc-syncer";
/// Marks the copy of a claim or a custom resource that its tenant was seen to delete.
pub const DELETED: &str = "tenancy.x-k8s.io/v1.deleted";
/// On a volume and its view, who has chosen `Retain`: `tenant` or, on a view, `super`.
pub const RETAINED_BY: &str = "tenancy.x-k8s.io/v1.retained-by";
/// On a retained volume, whose data it has: a VirtualCluster, a space, and the claim's copy.
pub const RETAINED_FOR: &str = "tenancy.x-k8s.io/v1.retained-for";
/// On the syncer's Lease in a tenant, when another syncer has asked whether its holder is alive.
pub const CHALLENGED: &str = "tenancy.x-k8s.io/v1.challenged";
/// On a VirtualCluster whose tenant another syncer serves: the uid of the super cluster that stands
/// by, a space, and since when.
pub const STANDING_BY: &str = "tenancy.x-k8s.io/v1.standing-by";

/// Labels what the syncer has made for a control plane in the super cluster.
pub const CONTROL_PLANE: &str = "tenancy.x-k8s.io/v1.control-plane";
/// On a control plane's StatefulSet, the tags of its Kubernetes and its etcd, with a space between.
/// On its Namespace, those that it has last run.
pub const VERSIONS: &str = "tenancy.x-k8s.io/v1.versions";
/// On a control plane's Namespace, the range of its Service IPs.
pub const SERVICE_CIDR: &str = "tenancy.x-k8s.io/v1.service-cidr";
/// On a VirtualCluster, while a snapshot is written to its etcd.
pub const RESTORING: &str = "tenancy.x-k8s.io/v1.restoring";
/// On an object that is neither an original nor a copy, a hash of what the syncer last made it from.
pub const MANIFEST: &str = "tenancy.x-k8s.io/v1.manifest";
/// Labels a tenant's object that stands for something which the super cluster shares with it, and
/// the source of such a Secret.
pub const SHARED: &str = "tenancy.x-k8s.io/v1.shared";
/// On the copy of a custom resource, the generation of the original that it was made from.
pub const GENERATION: &str = "tenancy.x-k8s.io/v1.generation";

/// Whether the syncer may remove a key, whoever wrote it. A restore may lose the field managers.
pub fn is_ours(key: &str) -> bool {
    key.starts_with("tenancy.x-k8s.io/v1.") || key == SUPER_IP
}
