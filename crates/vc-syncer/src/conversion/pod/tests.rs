use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::conversion::Gate;
use crate::fixtures::conversion;

fn service(name: &str, ip: &str, ports: &Value) -> Value {
    json!({"metadata": {"name": name}, "spec": {"clusterIP": ip, "ports": ports}})
}

fn pod(spec: &Value) -> Value {
    let mut pod = json!({"metadata": {"namespace": "web", "name": "a", "uid": "u1", "generation": 2}, "spec": spec});
    if !pod.has("spec.containers") {
        pod.set("spec.containers", [json!({"name": "main"})]);
    }
    pod
}

fn pod_context(conversion: &Conversion) -> PodContext<'_> {
    let namespace = |name, tier| json!({"metadata": {"name": name, "labels": {"tier": tier}}});
    PodContext {
        conversion,
        control_plane: service("apiserver-svc", "10.9.0.2", &json!([{"port": 6443}])),
        from_sources: [("main".into(), "KUBERNETES_PORT".into())].into(),
        nameserver: Some("10.9.0.10".into()),
        legacy_secrets: [("old-token".into(), "robot-token-abcde".into())].into(),
        namespaces: vec![namespace("web", "front"), namespace("db", "back")],
    }
}

/// The spec of the copy.
fn converted(spec: &Value) -> Value {
    convert(&pod_context(&conversion()), &pod(spec), &STEPS).unwrap()["spec"].take()
}

#[test]
fn what_admission_has_filled_in_goes_and_what_we_do_not_know_stays() {
    let sidecars = json!([{"name": "b", "restartPolicy": "Always"}, {"name": "a"}]);
    let spec = converted(
        &json!({"priority": 5, "overhead": {}, "preemptionPolicy": "Never", "subdomain": "s", "novel": 1, "initContainers": sidecars}),
    );
    assert!(
        ["priority", "overhead", "preemptionPolicy", "subdomain"]
            .iter()
            .all(|field| !spec.has(field))
    );
    assert_eq!((&spec["novel"], &spec["automountServiceAccountToken"]), (&json!(1), &json!(false)));
    assert_eq!(spec["initContainers"][0]["restartPolicy"], "Always");
}

#[test]
fn the_api_server_gets_variables_that_env_and_env_from_override() {
    let own = json!([{"name": "KUBERNETES_SERVICE_PORT", "value": "1"}, {"name": "HOME_NS", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}]);
    let spec = converted(&json!({"containers": [{"name": "main", "env": own}]}));
    let lines = Vec::from_iter(
        spec["containers"][0]
            .items("env")
            .iter()
            .map(|one| format!("{}={}", one.text("name"), one.text("value"))),
    );
    let expected = "KUBERNETES_PORT_6443_TCP=tcp://10.9.0.2:6443 KUBERNETES_PORT_6443_TCP_ADDR=10.9.0.2 \
        KUBERNETES_PORT_6443_TCP_PORT=6443 KUBERNETES_PORT_6443_TCP_PROTO=tcp \
        KUBERNETES_SERVICE_HOST=kubernetes KUBERNETES_SERVICE_PORT=1 HOME_NS=web";
    assert_eq!(lines.join(" "), expected);
    let names = [
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        "kubernetes.default.svc.cluster.local",
    ];
    assert_eq!(spec["hostAliases"], json!([{"ip": "10.9.0.2", "hostnames": names}]));
}

#[test]
fn a_token_is_readable_by_the_pods_user() {
    let sources = json!([{"serviceAccountToken": {"path": "token"}}]);
    for (security, expected) in [
        (json!({"runAsUser": 1000}), json!(0o444)),
        (json!({"runAsUser": 1000, "fsGroup": 1000}), Value::Null),
        (json!({}), Value::Null),
    ] {
        let volume = json!({"name": "v", "projected": {"defaultMode": 0o400, "sources": sources}});
        let spec = converted(&json!({"securityContext": security, "volumes": [volume]}));
        let source = &spec["volumes"][0]["projected"]["sources"][0];
        assert_eq!(source["secret"]["items"][0]["mode"], expected, "{security}");
    }
}

#[test]
fn a_pod_with_a_subdomain_gets_its_tenants_name_for_it() {
    let mut conversion = conversion();
    conversion.settings.hosts_image = Some("syncer".into());
    let convert = |spec| convert(&pod_context(&conversion), &pod(&spec), &STEPS);
    let spec = convert(
        json!({"hostname": "db-0", "subdomain": "db", "initContainers": [{"name": "own"}]}),
    );
    let spec = spec.unwrap()["spec"].take();
    let name = spec["initContainers"][0]["command"][2].as_str().unwrap();
    assert_eq!(
        hosts::with_full_name("127.0.0.1\tlocalhost\n10.1.0.2\tdb-0\n", name),
        "127.0.0.1\tlocalhost\n10.1.0.2\tdb-0.db.web.svc.cluster.local\tdb-0\n"
    );
    let containers =
        [&spec["initContainers"][0], &spec["initContainers"][1], &spec["containers"][0]];
    let mounts_it =
        containers.map(|it| it.item("volumeMounts", "mountPath", hosts::PATH).is_some());
    assert_eq!(mounts_it, [false, true, true]);
    assert!(!convert(json!({})).unwrap().has("spec.initContainers"));
    assert!(convert(json!({"subdomain": "db", "setHostnameAsFQDN": true})).is_err());
}

#[test]
fn a_hosts_file_adds_no_empty_dir_and_follows_the_pods_ips() {
    let mut conversion = conversion();
    conversion.settings.hosts_image = Some("syncer".into());
    let convert = |mut spec: Value| {
        (spec["hostname"], spec["subdomain"]) = (json!("db-0"), json!("db"));
        convert(&pod_context(&conversion), &pod(&spec), &STEPS).unwrap()
    };
    let is_writable =
        |copy: &Value| copy.item("spec.volumes", "name", hosts::NAME).unwrap().has("emptyDir");
    let is_outdated =
        |copy: &Value| hosts::is_outdated(copy.annotation(keys::HOSTS), &copy["status"]);
    let editor = json!({"name": "main", "args": ["echo 127.0.0.9 a >> /etc/hosts"]});
    assert!(is_writable(&convert(json!({"containers": [editor]}))));
    assert!(is_writable(&convert(json!({"volumes": [{"name": "own", "emptyDir": {}}]}))));

    let mut copy = convert(json!({"hostAliases": [{"ip": "127.0.0.9", "hostnames": ["a", "b"]}]}));
    assert!(!is_writable(&copy) && !is_outdated(&copy));
    for ip in ["10.1.0.20", "10.1.0.2"] {
        copy.set("status.podIPs", json!([{"ip": "fd00::2"}, {"ip": ip}]));
        assert!(is_outdated(&copy));
        copy.put(ANNOTATIONS, keys::HOSTS, hosts::file(&copy));
        let (file, names) = (copy.annotation(keys::HOSTS), "db-0.db.web.svc.cluster.local\tdb-0");
        let entries = format!("allrouters\nfd00::2\t{names}\n{ip}\t{names}\n127.0.0.9\ta\tb\n");
        assert!(file.contains(&entries) && file.contains("\n127.0.0.1\tlocalhost\n"), "{file}");
        assert!(hosts::is_for(file, &format!("fd00::2,{ip}")) && !is_outdated(&copy));
    }
}

#[test]
fn volumes_and_variables_name_the_copies() {
    let namespace = |path: &str| json!({"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": path}}]}});
    let spec = converted(&json!({
        "containers": [{
            "name": "main",
            "envFrom": [{"secretRef": {"name": "old-token"}}, {"configMapRef": {"name": "kube-root-ca.crt"}}],
            "volumeMounts": [{"name": "old-token"}],
        }],
        "volumes": [
            {"name": "api", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "kube-root-ca.crt"}}, namespace("metadata.namespace")]}},
            {"name": "old-token", "secret": {"secretName": "old-token"}},
            {"name": "kube-api-access-x", "emptyDir": {}},
            {"name": "data", "ephemeral": {"volumeClaimTemplate": {}}},
        ],
    }));
    let token =
        json!({"secret": {"name": "vc-token-u1", "items": [{"key": "api.0", "path": "token"}]}});
    assert_eq!(
        spec["volumes"],
        json!([
            {"name": "api", "projected": {"sources": [token, {"configMap": {"name": "tenant-kube-root-ca.crt"}}, namespace("metadata.annotations['tenancy.x-k8s.io/namespace']")]}},
            {"name": "robot-token-abcde", "secret": {"secretName": "robot-token-abcde"}},
            {"name": "kube-api-access-x", "emptyDir": {}},
            {"name": "data", "persistentVolumeClaim": {"claimName": "a-data"}},
        ])
    );
    let main = &spec["containers"][0];
    assert_eq!(
        main["envFrom"],
        json!([{"secretRef": {"name": "robot-token-abcde"}}, {"configMapRef": {"name": "tenant-kube-root-ca.crt"}}])
    );
    assert_eq!(main["volumeMounts"], json!([{"name": "robot-token-abcde"}]));
}

#[test]
fn an_affinity_sees_only_its_own_tenant() {
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let term = |term: Value| {
        converted(&json!({"affinity": {"podAntiAffinity": {required: [term]}}}))["affinity"]["podAntiAffinity"][required][0].take()
    };
    let ours = json!({"matchLabels": {keys::CLUSTER: "team"}});
    let tier = |tier| json!({"matchLabels": {"tier": tier}});
    assert_eq!(term(json!({})), json!({}));
    assert_eq!(
        term(
            json!({"labelSelector": {"matchLabels": {keys::CLUSTER: "other"}}, "namespaceSelector": {}})
        ),
        json!({"labelSelector": ours, "namespaceSelector": {}})
    );
    assert_eq!(
        term(json!({"labelSelector": {}, "namespaces": ["x"], "namespaceSelector": tier("back")})),
        json!({"labelSelector": ours, "namespaces": ["team-db", "team-x"]})
    );
    assert_eq!(term(json!({"labelSelector": {}, "namespaceSelector": tier("none")})), json!({}));
    let merged = json!({"labelSelector": {"matchExpressions": [{"key": "hash"}]}, "matchLabelKeys": ["hash", "absent"]});
    assert_eq!(term(merged)["matchLabelKeys"], json!(["absent"]));
}

#[test]
fn dns_is_the_tenants_or_the_nodes_and_never_the_super_clusters() {
    let own = json!({"nameservers": ["1.0.0.1", "10.9.0.10", "1.0.0.2", "1.0.0.3"], "searches": ["cluster.local", "x.test"], "options": [{"name": "ndots", "value": "1"}]});
    let expected = json!({
        "nameservers": ["10.9.0.10", "1.0.0.1", "1.0.0.2"],
        "searches": ["web.svc.cluster.local", "svc.cluster.local", "cluster.local", "x.test"],
        "options": [{"name": "ndots", "value": "1"}],
    });
    assert_eq!(
        converted(&json!({"dnsPolicy": "ClusterFirst", "dnsConfig": own}))["dnsConfig"],
        expected
    );
    for (policy, is_on_host, expected) in [
        ("Default", false, "Default"),
        ("ClusterFirst", true, "ClusterFirst"),
        ("ClusterFirstWithHostNet", true, "None"),
    ] {
        assert_eq!(
            converted(&json!({"dnsPolicy": policy, "hostNetwork": is_on_host}))["dnsPolicy"],
            expected
        );
    }

    let (mut conversion, mut original) = (conversion(), pod(&json!({"dnsPolicy": "ClusterFirst"})));
    original.put(LABELS, keys::KEEP_DNS, "true");
    let policy = |conversion: &Conversion| {
        let without_dns = PodContext { nameserver: None, ..pod_context(conversion) };
        convert(&without_dns, &original, &STEPS).unwrap().text("spec.dnsPolicy").to_owned()
    };
    assert_eq!(policy(&conversion), "Default");
    conversion.settings.gates.insert(Gate::TenantAllowDNSPolicy);
    assert_eq!(policy(&conversion), "ClusterFirst");
}

#[test]
fn a_projection_of_the_super_clusters_identity_is_refused() {
    for kind in ["podCertificate", "clusterTrustBundle"] {
        let original =
            pod(&json!({"volumes": [{"name": "id", "projected": {"sources": [{kind: {}}]}}]}));
        let warning = convert(&pod_context(&conversion()), &original, &STEPS).unwrap_err();
        assert!(warning.message.contains(&format!("the volume id projects a {kind}")), "{warning}");
    }
}

#[test]
fn a_copy_is_resized_only_once_the_tenant_has_changed_the_resources() {
    let with = |image, cpu| {
        pod(
            &json!({"containers": [{"name": "main", "image": image, "resources": {"limits": {"cpu": cpu}}}]}),
        )
    };
    let mut copy = with("1", "9");
    copy["metadata"]["annotations"] =
        json!({keys::RESOURCES: update::resources_hash(&with("1", "1"))});
    let amounts = [("2", "1"), ("2", "2"), ("2", "1")].map(|(image, cpu)| {
        update(&conversion(), &with(image, cpu), &mut copy);
        resize(&with(image, cpu), &mut copy);
        copy["spec"]["containers"][0]["resources"]["limits"]["cpu"].clone()
    });
    assert_eq!(amounts, ["9", "2", "1"]);
}

#[test]
fn an_update_leaves_what_the_super_cluster_has_injected() {
    let original = pod(&json!({
        "containers": [{"name": "main", "image": "2", "resources": {"limits": {"cpu": "2"}}}],
        "schedulingGates": [{"name": "second"}],
        "nodeSelector": {"zone": "a"},
    }));
    let mut copy = json!({"metadata": {"annotations": {keys::GATES: "first,second"}}, "spec": {
        "containers": [{"name": "proxy", "image": "p"}, {"name": "main", "image": "1", "resources": {"limits": {"cpu": "1", "memory": "1Gi"}}}],
        "schedulingGates": [{"name": "first"}, {"name": "second"}, {"name": "queue"}],
        "nodeSelector": {"pool": "tenants"},
    }});
    update(&conversion(), &original, &mut copy);
    resize(&original, &mut copy);
    assert_eq!(
        copy["spec"],
        json!({
            "containers": [{"name": "proxy", "image": "p"}, {"name": "main", "image": "2", "resources": {"limits": {"cpu": "2", "memory": "1Gi"}}}],
            "schedulingGates": [{"name": "second"}, {"name": "queue"}],
            "nodeSelector": {"pool": "tenants", "zone": "a"},
        })
    );
}

#[test]
fn each_side_owns_its_gates_conditions_and_counts_its_own_generations() {
    let condition = |kind, status| json!({"type": kind, "status": status});
    let mut original =
        pod(&json!({"readinessGates": [{"conditionType": "ours"}, {"conditionType": "Ready"}]}));
    original["status"] = json!({"qosClass": "BestEffort", "observedGeneration": 1, "conditions": [condition("ours", "True"), condition("Ready", "True")]});
    let mut copy = json!({
        "metadata": {"generation": 7},
        "spec": {"readinessGates": [{"conditionType": "theirs"}]},
        "status": {
            "qosClass": "Burstable", "observedGeneration": 7,
            "conditions": [condition("Ready", "False"), condition("theirs", "True"), condition("ours", "False")],
            "containerStatuses": [{"name": "proxy"}, {"name": "main"}],
        },
    });
    assert_eq!(
        virtual_status(&original, &copy, true),
        json!({
            "qosClass": "BestEffort", "observedGeneration": 2,
            "conditions": [condition("Ready", "False"), condition("ours", "True")],
            "containerStatuses": [{"name": "main"}],
        })
    );
    assert_eq!(virtual_status(&original, &copy, false)["observedGeneration"], 1);
    gate_conditions(&original, &mut copy);
    assert_eq!(
        copy["status"]["conditions"],
        json!([
            condition("Ready", "False"),
            condition("theirs", "True"),
            condition("ours", "True")
        ])
    );
}

#[test]
fn a_deployment_is_named_only_if_there_is_one() {
    let mut copy = json!({});
    add_deployment(&json!({}), &mut copy);
    assert_eq!(copy, json!({}));
    add_deployment(
        &json!({"metadata": {"ownerReferences": [{"name": "web", "uid": "d"}]}}),
        &mut copy,
    );
    assert_eq!(copy.at(LABELS), &json!({keys::DEPLOYMENT_NAME: "web", keys::DEPLOYMENT_UID: "d"}));
}

/// JSON of any shape, made of a pod's field names.
fn anything() -> impl Strategy<Value = Value> {
    let name = || {
        proptest::sample::select(Vec::from_iter(
        "metadata labels spec status containers volumes projected sources serviceAccountToken env valueFrom name \
         affinity podAffinity labelSelector tolerations conditions dnsConfig schedulingGates".split_whitespace(),
    ))
    };
    prop_oneof![Just(json!(null)), Just(json!(1)), name().prop_map(Value::from)].prop_recursive(
        6,
        200,
        8,
        move |inner| {
            prop_oneof![
                proptest::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                proptest::collection::vec((name(), inner), 0..12).prop_map(Value::from_iter),
            ]
        },
    )
}

#[test]
fn a_binding_alone_is_not_written_back_but_the_kubelets_first_status_is() {
    let bound = |at| json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": at});
    let pod = |conditions: Value| json!({"status": {"conditions": conditions}});
    let original = pod(json!([bound("later")]));
    assert_eq!(
        virtual_status(&original, &pod(json!([bound("earlier")])), true),
        original["status"]
    );
    let started = pod(json!([bound("earlier"), {"type": "Initialized", "status": "True"}]));
    assert_eq!(virtual_status(&original, &started, true), started["status"]);
}

proptest! {
    #[test]
    fn whatever_a_tenant_sends_its_copy_is_stamped_and_nothing_panics(original in anything(), mut other in anything()) {
        let conversion = conversion();
        let copy = convert(&pod_context(&conversion), &original, &STEPS).unwrap();
        prop_assert_eq!((copy.annotation(keys::CLUSTER), copy.label(keys::CLUSTER)), ("team", "team"));
        virtual_status(&original, &other, true);
        gate_conditions(&original, &mut other);
        update(&conversion, &original, &mut other);
        prop_assert_eq!(other.label(keys::CLUSTER), "team");
    }
}
