#!/bin/bash
# One-node Kubernetes clusters with a real kubelet, without Docker or a registry.
# The `node` provider of `cargo xtask e2e`; see docs/testbed.md. Needs root and cgroup v1.
#
#   node-cluster.sh up NAME INDEX [dual-stack]    INDEX (1-250) picks the address ranges
#   node-cluster.sh down NAME
#   node-cluster.sh run NAME CMD...        run CMD in the node's network, as cluster admin
#   node-cluster.sh import NAME ARCHIVE    load an OCI archive into the node
#   node-cluster.sh image NAME REF ROOTFS ENTRYPOINT    turn a folder into an image on the node
#
#   K8S_BIN     folder with etcd, coredns, kubectl, kubelet and kube-* (required)
#   BED_STATE   state folder; clusters that share it can reach each other (required)
#   ETCD        another etcd program; streaming lists need 3.5.13 or later
#   CNI_BIN     folder with the CNI plugins (default: Debian's)
#   PROXY_MODE  iptables (default) or nftables
#
# Node 10.200.INDEX.2, pods 10.244.INDEX.0/24, Services 10.96.INDEX.0/24; with dual-stack also
# fd00:200:INDEX::2, fd00:244:INDEX::/64 and fd00:96:INDEX::/112. All of it lives in
# network namespaces that have no link to the host and no default route. For CMD, $ROUTER_NETNS
# is the namespace of the router between the nodes.
set -euo pipefail

die() { echo "node-cluster: $*" >&2; exit 1; }
say() { printf '[%3ds] %s: %s\n' "$SECONDS" "$NAME" "$*"; }
usage() { sed -n '5,15s/^# \?//p' "$0" >&2; exit 2; }

(($# >= 2)) || usage
VERB=$1 NAME=$2
shift 2
[[ $NAME =~ ^[a-z][a-z0-9-]{0,29}$ ]] || die "NAME must be a short DNS label"
((EUID == 0)) || die "needs root"
K8S_BIN=$(realpath -e "${K8S_BIN:?folder with the Kubernetes programs}")
BED_STATE=$(realpath -m "${BED_STATE:?state folder}")
ETCD=$(realpath -e "${ETCD:-$K8S_BIN/etcd}")
CNI_BIN=${CNI_BIN:-/usr/lib/cni}
SELF=$(realpath "$0")
DIR=$BED_STATE/$NAME
HUB=bed-$(cksum <<<"$BED_STATE" | cut -d' ' -f1) # the router between this folder's clusters
NS=$HUB-$NAME                                    # names the node's network and cgroups
PATH=$K8S_BIN:$PATH:/usr/sbin:/sbin

addresses() {
    INDEX=$1
    HUB_IP=10.200.$INDEX.1 NODE_IP=10.200.$INDEX.2 PODS=10.244.$INDEX.0/24
    SERVICES=10.96.$INDEX.0/24 API_IP=10.96.$INDEX.1 DNS_IP=10.96.$INDEX.10
    HUB_IP6='' NODE_IP6='' PODS6='' SERVICES6=''
    if [[ -e $DIR/dual-stack ]]; then
        HUB_IP6=fd00:200:$INDEX::1 NODE_IP6=fd00:200:$INDEX::2
        PODS6=fd00:244:$INDEX::/64 SERVICES6=fd00:96:$INDEX::/112
    fi
}

# await SECONDS WHAT CMD...
await() {
    local end=$((SECONDS + $1)) what=$2
    shift 2
    until "$@" >/dev/null 2>&1; do
        if ((SECONDS >= end)); then
            tail -n 5 "$DIR"/log/*.log >&2 || true
            die "timed out waiting for $what"
        fi
        sleep 0.25
    done
}

# Prints the host pid of the node's init, if it still runs. A pid alone could have been reused.
node_pid() {
    local pid
    pid=$(cat "$DIR/pid" 2>/dev/null) && grep -qs "/$NS\$" "/proc/$pid/cgroup" && echo "$pid"
}

in_net() { KUBECONFIG=$DIR/admin.conf ROUTER_NETNS=/run/netns/$HUB nsenter --net="/run/netns/$NS" "$@"; }
in_node() { nsenter --target "$(node_pid)" --mount --net --pid "$@"; }
kube() { in_net kubectl --cache-dir "$DIR/cache" --request-timeout 10s "$@"; }

# cert FILE SUBJECT [SAN]: a key, a certificate and a kubeconfig that uses them.
cert() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$2" \
        -CA "$DIR/pki/ca.crt" -CAkey "$DIR/pki/ca.key" \
        -keyout "$DIR/pki/$1.key" -out "$DIR/pki/$1.crt" \
        -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=clientAuth,serverAuth \
        ${3:+-addext "subjectAltName=$3"} 2>>"$DIR/log/openssl.log"
    cat >"$DIR/$1.conf" <<END
apiVersion: v1
kind: Config
current-context: $NAME
contexts: [{name: $NAME, context: {cluster: $NAME, user: $NAME}}]
clusters: [{name: $NAME, cluster: {server: "https://$NODE_IP:6443", certificate-authority: "$DIR/pki/ca.crt"}}]
users: [{name: $NAME, user: {client-certificate: "$DIR/pki/$1.crt", client-key: "$DIR/pki/$1.key"}}]
END
}

write_pki() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
        -subj "/CN=$NAME-ca" -keyout "$DIR/pki/ca.key" -out "$DIR/pki/ca.crt" 2>>"$DIR/log/openssl.log"
    openssl ecparam -name prime256v1 -genkey -noout -out "$DIR/pki/sa.key"
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=front-proxy \
        -keyout "$DIR/pki/front-proxy.key" -out "$DIR/pki/front-proxy.crt" 2>>"$DIR/log/openssl.log"
    cert admin /O=system:masters/CN=admin
    cert apiserver /CN=kube-apiserver \
        "IP:$NODE_IP,IP:$API_IP,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
    cert kubelet "/O=system:nodes/CN=system:node:$NAME" "IP:$NODE_IP"
    for part in controller-manager scheduler proxy; do cert "$part" "/CN=system:kube-$part"; done
}

write_config() {
    cat >"$DIR/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:bed"
  restrict_oom_score_adj = true
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "$CNI_BIN"
    conf_dir = "$DIR/cni"
END
    local ranges
    ranges=$(jq -nc '[$ARGS.positional[] | [{subnet: .}]]' --args "$PODS" ${PODS6:+"$PODS6"})
    cat >"$DIR/cni/10-bed.conflist" <<END
{"cniVersion": "1.0.0", "name": "bed", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "ranges": $ranges}}]}
END
    cat >"$DIR/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: "$DIR/pki/ca.crt"}}
tlsCertFile: "$DIR/pki/kubelet.crt"
tlsPrivateKeyFile: "$DIR/pki/kubelet.key"
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
clusterDomain: cluster.local
clusterDNS: [$DNS_IP]
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
END
    cat >"$DIR/proxy.yaml" <<END
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: "$DIR/proxy.conf"}
mode: ${PROXY_MODE:-iptables}
clusterCIDR: "$PODS${PODS6:+,$PODS6}"
oomScoreAdj: 0
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
END
}

make_network() {
    if [[ ! -e /run/netns/$HUB ]]; then
        ip netns add "$HUB"
        ip netns exec "$HUB" sysctl -qw net.ipv4.ip_forward=1
    fi
    ip netns add "$NS"
    ip -n "$HUB" -batch - <<END
link add node$INDEX type veth peer name eth0 netns $NS
addr add $HUB_IP/24 dev node$INDEX
link set node$INDEX up
route add $PODS via $NODE_IP
END
    # The last route lets the node itself (API server to webhook) open connections to Services.
    ip -n "$NS" -batch - <<END
link set lo up
addr add $NODE_IP/24 dev eth0
link set eth0 up
route add 10.200.0.0/16 via $HUB_IP
route add 10.244.0.0/16 via $HUB_IP
route add $SERVICES via $HUB_IP
END
    in_net sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
    # A connection that reuses the port of an unanswered one takes its route, for 120 s by default.
    in_net sysctl -qew net.netfilter.nf_conntrack_tcp_timeout_syn_sent=12
    [[ $NODE_IP6 ]] || return 0
    ip netns exec "$HUB" sysctl -qw net.ipv6.conf.all.forwarding=1
    ip -n "$HUB" -batch - <<END
addr add $HUB_IP6/64 dev node$INDEX nodad
route add $PODS6 via $NODE_IP6
END
    ip -n "$NS" -batch - <<END
addr add $NODE_IP6/64 dev eth0 nodad
route add fd00::/16 via $HUB_IP6
END
    in_net sysctl -qw net.ipv6.conf.all.forwarding=1 net.bridge.bridge-nf-call-ip6tables=1
}

# One cgroup in each v1 hierarchy, below the caller's own, so that its limits keep applying.
make_cgroups() {
    local controllers path parent
    while IFS=: read -r _ controllers path; do
        [[ $controllers ]] || continue
        parent=/sys/fs/cgroup/${controllers#name=}${path%/}
        echo "$controllers $parent/$NS" >>"$DIR/cgroups"
        mkdir "$parent/$NS"
        if [[ $controllers == cpuset ]]; then
            for file in cpuset.cpus cpuset.mems; do cat "$parent/$file" >"$parent/$NS/$file"; done
        fi
    done </proc/self/cgroup
}

# Joins the cgroups first: they become the root of the new cgroup namespace.
enter() {
    local path
    while read -r _ path; do echo $$ >"$path/cgroup.procs"; done <"$DIR/cgroups"
    exec nsenter --net="/run/netns/$NS" \
        unshare --mount --propagation private --pid --fork --kill-child --cgroup --uts --ipc \
        "$SELF" _init "$NAME"
}

start() { "$@" >"$DIR/log/${1##*/}.log" 2>&1 & }

# On an etcd without reliable watch progress, the WatchList gate breaks even plain watches.
watch_list_works() {
    local version
    version=$("$ETCD" --version | awk 'NR == 1 {print $3}')
    if printf '%s\n' 3.5.13 "$version" | sort -CV; then echo true; else echo false; fi
}

# Pid 1 of the node.
init() {
    (($$ == 1)) || die "_init is internal"
    local pid controllers setting
    read -r pid _ </proc/self/stat # still the host's /proc, so this is the host's number for us
    echo "$pid" >"$DIR/pid"
    addresses "$(cat "$DIR/index")"
    hostname "$NAME"

    mount -t proc proc /proc
    mount -t tmpfs tmpfs /run
    mount --bind "$DIR/lib" /var/lib
    mount --bind "$DIR/log" /var/log
    echo "nameserver 127.0.0.1" >"$DIR/resolv.conf"
    mount --bind "$DIR/resolv.conf" /etc/resolv.conf

    # Read-only /sys, in which only our own cgroup subtree shows.
    umount --recursive --lazy /sys
    mount -t sysfs -o ro sysfs /sys
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while read -r controllers _; do
        mkdir "/sys/fs/cgroup/${controllers#name=}"
        mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
    done <"$DIR/cgroups"

    # Read-only sysctls but for the namespaced net.*; plain files hold the values kubelet wants.
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net
    mount -o remount,bind,ro /proc/sys
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        install -D -m 644 <(echo "${setting#*=}") "/run/sysctl/${setting%=*}"
        mount --bind "/run/sysctl/${setting%=*}" "/proc/sys/${setting%=*}"
    done
    mount --make-rshared / # among the node's own mounts only: they were made private above

    cd "$DIR"
    start containerd --config containerd.toml
    start "$ETCD" --data-dir /run/etcd --logger zap
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 --feature-gates "WatchList=$(watch_list_works)" \
        --advertise-address "$NODE_IP" --service-cluster-ip-range "$SERVICES${SERVICES6:+,$SERVICES6}" \
        --tls-cert-file pki/apiserver.crt --tls-private-key-file pki/apiserver.key \
        --client-ca-file pki/ca.crt --authorization-mode Node,RBAC \
        --enable-admission-plugins NodeRestriction --allow-privileged \
        --service-account-issuer https://kubernetes.default.svc.cluster.local \
        --service-account-key-file pki/sa.key --service-account-signing-key-file pki/sa.key \
        --proxy-client-cert-file pki/front-proxy.crt --proxy-client-key-file pki/front-proxy.key \
        --requestheader-client-ca-file pki/front-proxy.crt --requestheader-allowed-names front-proxy \
        --requestheader-username-headers X-Remote-User --requestheader-group-headers X-Remote-Group \
        --requestheader-extra-headers-prefix X-Remote-Extra- \
        --kubelet-client-certificate pki/admin.crt --kubelet-client-key pki/admin.key \
        --kubelet-certificate-authority pki/ca.crt --kubelet-preferred-address-types InternalIP
    await 90 "the API server" kubectl --kubeconfig admin.conf --cache-dir cache get --raw /readyz
    start kube-controller-manager --kubeconfig controller-manager.conf --secure-port 0 \
        --leader-elect=false --use-service-account-credentials --root-ca-file pki/ca.crt \
        --service-account-private-key-file pki/sa.key --flex-volume-plugin-dir /var/lib/kubelet/volume-plugins
    start kube-scheduler --kubeconfig scheduler.conf --secure-port 0 --leader-elect=false
    # Without a minimum age, a garbage collection during a restart removes the previous container.
    start kubelet --kubeconfig kubelet.conf --config kubelet.yaml --node-ip "$NODE_IP${NODE_IP6:+,$NODE_IP6}" \
        --minimum-container-ttl-duration 2m
    start kube-proxy --config proxy.yaml
    exec catatonit -P # reaps orphans
}

import() { in_node ctr -n k8s.io images import - >/dev/null; }

# image REF ROOTFS ENTRYPOINT: a one-layer OCI archive, imported into the node's containerd.
image() {
    local ref=$1 rootfs=$2 entrypoint=$3 oci layer config manifest
    oci=$(mktemp -d "$DIR/oci.XXXXXX")
    mkdir -p "$oci/blobs/sha256"
    blob() { # MEDIA_TYPE, content on stdin; prints the descriptor
        local sum
        sum=$(tee "$oci/new" | openssl sha256 -r | cut -d' ' -f1)
        mv "$oci/new" "$oci/blobs/sha256/$sum"
        jq -nc --arg t "application/vnd.oci.image.$1" --arg d "sha256:$sum" \
            --argjson s "$(stat -c %s "$oci/blobs/sha256/$sum")" '{mediaType: $t, digest: $d, size: $s}'
    }
    layer=$(tar -C "$rootfs" --sort=name --mtime=@0 --owner=0 --group=0 -c . | blob layer.v1.tar)
    config=$(jq -nc --argjson l "$layer" --arg e "$entrypoint" --arg a "$(dpkg --print-architecture)" \
        '{architecture: $a, os: "linux", rootfs: {type: "layers", diff_ids: [$l.digest]},
          config: {Entrypoint: ($e | split(" ")), Env: ["PATH=/bin"]}}' | blob config.v1+json)
    manifest=$(jq -nc --argjson l "$layer" --argjson c "$config" \
        '{schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json",
          config: $c, layers: [$l]}' | blob manifest.v1+json)
    jq -nc --argjson m "$manifest" --arg r "$ref" \
        '{schemaVersion: 2, manifests: [$m + {annotations: {"io.containerd.image.name": $r}}]}' >"$oci/index.json"
    echo '{"imageLayoutVersion": "1.0.0"}' >"$oci/oci-layout"
    tar -C "$oci" -c oci-layout index.json blobs | import
    rm -r "$oci"
}

base_images() {
    local root=$DIR/rootfs applet
    install -D "$(command -v catatonit)" "$root/pause/pause"
    image localhost/pause:bed "$root/pause" "/pause -P"

    install -D "$(command -v busybox)" "$root/busybox/bin/busybox"
    install -d -m 1777 "$root/busybox/tmp"
    for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "$root/busybox/bin/$applet"; done
    image localhost/busybox:bed "$root/busybox" /bin/sh

    install -D "$K8S_BIN/coredns" "$root/coredns/coredns"
    image localhost/coredns:bed "$root/coredns" /coredns
    rm -r "$root"
}

# CoreDNS forwards nowhere: a name outside the cluster gets NXDOMAIN.
dns_manifest() {
    cat <<END
apiVersion: v1
kind: ServiceAccount
metadata: {name: coredns}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: coredns}
rules:
- {apiGroups: [""], resources: [endpoints, services, pods, namespaces], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: coredns}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: coredns}
subjects: [{kind: ServiceAccount, name: coredns, namespace: kube-system}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: coredns}
data:
  Corefile: |
    cluster.local in-addr.arpa {
      errors
      ready
      kubernetes cluster.local in-addr.arpa {
        pods insecure
      }
    }
    . {
      template ANY ANY {
        rcode NXDOMAIN
      }
    }
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns}
spec:
  clusterIP: $DNS_IP
  selector: {k8s-app: kube-dns}
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns}
spec:
  selector: {matchLabels: {k8s-app: kube-dns}}
  template:
    metadata: {labels: {k8s-app: kube-dns}}
    spec:
      serviceAccountName: coredns
      containers:
      - name: coredns
        image: localhost/coredns:bed
        imagePullPolicy: Never
        args: [-conf, /etc/coredns/Corefile]
        readinessProbe: {httpGet: {path: /ready, port: 8181}, periodSeconds: 1}
        volumeMounts: [{name: config, mountPath: /etc/coredns}]
      volumes: [{name: config, configMap: {name: coredns}}]
END
}

dns_answers() { in_net timeout 1 busybox nslookup -type=a kubernetes.default.svc.cluster.local "$DNS_IP"; }

up() {
    [[ ${1:-} =~ ^[1-9][0-9]{0,2}$ && $1 -le 250 ]] || die "INDEX must be 1-250"
    [[ -d /sys/fs/cgroup/memory ]] || die "only cgroup v1 hosts are supported"
    for path in "$BED_STATE" "$K8S_BIN" "$ETCD" "$CNI_BIN" "$SELF"; do
        [[ ! $path =~ ^/(run|var/lib|var/log)(/|$) ]] || die "the node's own mounts would hide $path"
    done
    for tool in coredns kubectl kubelet kube-{apiserver,controller-manager,scheduler,proxy} \
        containerd ctr runc iptables ip sysctl busybox catatonit jq openssl "$CNI_BIN/bridge"; do
        command -v "$tool" >/dev/null || die "$tool is missing"
    done
    for tool in busybox catatonit coredns; do
        ! ldd "$(command -v "$tool")" 2>/dev/null | grep -q '=>' || die "$tool goes into an image, and must be static"
    done
    [[ ! -e $DIR ]] || die "$DIR exists; run 'down $NAME' first"
    ! grep -qsx "$1" "$BED_STATE"/*/index || die "INDEX $1 is in use"
    [[ ${2:-dual-stack} == dual-stack ]] || usage
    umask 022
    mkdir -p "$DIR"/{pki,cni,lib,log}
    chmod 700 "$DIR"
    [[ ! ${2:-} ]] || touch "$DIR/dual-stack"
    addresses "$1"
    echo "$INDEX" >"$DIR/index"
    write_pki
    write_config
    (flock 9 && make_network) 9<"$BED_STATE"
    make_cgroups
    env -i PATH="$PATH" K8S_BIN="$K8S_BIN" BED_STATE="$BED_STATE" ETCD="$ETCD" \
        setsid --fork "$SELF" _enter "$NAME" </dev/null >"$DIR/log/init.log" 2>&1

    await 10 "the node" node_pid
    await 30 containerd in_node test -S /run/containerd/containerd.sock
    base_images
    say "images imported"
    await 90 "the API server" kube get --raw /readyz
    say "API server ready"
    dns_manifest | kube -n kube-system apply -f - >/dev/null
    await 60 "the node to be Ready" kube wait --for condition=Ready "node/$NAME" --timeout 5s
    say "node Ready"
    await 90 "cluster DNS" dns_answers
    await 30 "the default service account" kube get serviceaccount default
    say "DNS answers; try: $0 run $NAME kubectl get pods -A"
}

remove_cgroup() { [[ ! -d $1 ]] || find "$1" -depth -type d -exec rmdir {} +; }

# Also cleans up after an `up` that failed half-way.
down() {
    local pid path
    [[ -e $DIR/index ]] || { say "no such cluster"; return; }
    addresses "$(cat "$DIR/index")"
    # The end of pid 1 ends every process of the node, and its mounts go with them.
    if pid=$(node_pid); then kill -KILL "$pid"; fi
    if [[ -e $DIR/cgroups ]]; then
        while read -r _ path; do await 30 "cgroup $path to empty" remove_cgroup "$path"; done <"$DIR/cgroups"
    fi
    (
        flock 9
        ip -n "$HUB" link del "node$INDEX" 2>/dev/null || true
        [[ ! -e /run/netns/$NS ]] || ip netns del "$NS"
        rm -rf --one-file-system "$DIR"
        compgen -G "$BED_STATE/*/index" >/dev/null || [[ ! -e /run/netns/$HUB ]] || ip netns del "$HUB"
    ) 9<"$BED_STATE"
    say "removed"
}

case $VERB in
up) up "$@" ;;
down) down ;;
import)
    (($# == 1)) || usage
    import <"$1"
    ;;
run | image)
    node_pid >/dev/null || die "$NAME is not running"
    if [[ $VERB == run ]] && (($# > 0)); then in_net "$@"; elif (($# == 3)); then image "$@"; else usage; fi
    ;;
_enter) enter ;;
_init) init ;;
*) usage ;;
esac
