- name: rolling-update-and-scale-down
  steps:
    - create: Deployment/rolling
      with: {spec: {template: {spec: {containers: [{script: exec sleep 3600}]}}}}
    - {get: Deployment/rolling, show: status.availableReplicas, expect: "1"}
    - {patch: Deployment/rolling, with: {spec: {template: {metadata: {labels: {version: new}}}}}}
    - {get: "Pod?labelSelector=app=rolling", show: metadata.labels.version status.phase, expect: new Running}
    - {get: Deployment/rolling, show: status.conditions.type=Progressing.reason, expect: NewReplicaSetAvailable}
    - {patch: Deployment/rolling/scale, with: {spec: {replicas: 0}}}
    - {get: "Pod?labelSelector=app=rolling", show: metadata.name, expect: ""}

# The kubelet has Warnings of its own on a busy node.
- name: daemon-set-without-warnings
  steps:
    - create: DaemonSet/daemon
      with:
        spec:
          template:
            spec:
              nodeSelector: {kubernetes.io/hostname: <NODE>}
              containers: [{script: exec sleep 3600}]
    - {get: DaemonSet/daemon, show: status.desiredNumberScheduled status.numberReady, expect: 1 1}
    - {get: "Pod?labelSelector=app=daemon", show: metadata.name, save: POD}
    - get: Event?fieldSelector=involvedObject.name=<POD>,type=Warning,reportingComponent!=kubelet
      show: message
      expect: ""
    - delete: DaemonSet/daemon
    - {get: Pod/<POD>, matches: "^error: 404"}

- name: indexed-job
  steps:
    - create: Job/indexed
      with:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          template: {spec: {containers: [{script: echo $JOB_COMPLETION_INDEX $HOSTNAME >/dev/termination-log}]}}
    - {get: Job/indexed, show: status.conditions.type=Complete.status status.completedIndexes, expect: "True 0,1"}
    - get: Pod?labelSelector=app=indexed
      show: status.containerStatuses.0.state.terminated.message
      expect: "0 indexed-0\n\n1 indexed-1"

- name: job-failure-policy
  steps:
    - create: Job/failing
      with:
        spec:
          podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [42]}}]}
          template: {spec: {containers: [{script: exit 42}]}}
    - {get: Job/failing, show: status.conditions.type=Failed.reason status.failed, expect: PodFailurePolicy 1}

- name: job-of-a-cron-job
  steps:
    - create: CronJob/cron
      with:
        spec:
          schedule: "@yearly"
          suspend: true
          jobTemplate: {spec: {template: {spec: {containers: [{script: echo ran}]}}}}
    - kubectl: create job cron --from=cronjob/cron
    - {get: Job/cron, show: status.succeeded, expect: "1"}
    - {kubectl: logs job/cron, retry: true, expect: ran}

- name: daemon-set-runs-on-a-drained-node
  last: true
  steps:
    - create: DaemonSet/stays
      with:
        spec:
          template:
            metadata: {labels: {daemon: <SIDE>}}
            spec:
              nodeSelector: {kubernetes.io/hostname: <NODE>}
              containers: [{script: exec sleep 3600}]
    - {get: DaemonSet/stays, show: status.numberReady, expect: "1"}
    - admin: drain <NODE> --ignore-daemonsets --pod-selector=daemon=<SIDE> --timeout=1m
      matches: node/<NODE> drained
    - {get: "Pod?labelSelector=app=stays", show: status.phase metadata.deletionTimestamp, expect: Running <none>}
  finally:
    - admin: uncordon <NODE>

# The selector keeps the drain away from the other side's pods, and from the control planes.
- name: drain-obeys-a-disruption-budget
  last: true
  steps:
    - {get: Pod/db-0, show: metadata.uid, save: UID}
    - admin: drain <NODE> --pod-selector=drained=<SIDE> --timeout=4s
      retry: true
      matches: Cannot evict pod as it would violate the pod's disruption budget
    - {get: Pod/<WEB_POD>, show: status.phase metadata.deletionTimestamp, expect: Running <none>}
    - {patch: PodDisruptionBudget/web, with: {spec: {minAvailable: 0}}}
    - {get: PodDisruptionBudget/web, show: status.disruptionsAllowed, expect: "1"}
    - {admin: drain <NODE> --pod-selector=drained=<SIDE> --timeout=2m, matches: node/<NODE> drained}
    - {get: Pod/<WEB_POD>, matches: "^error: 404"}
    - {get: Pod/db-0, show: metadata.uid, lacks: <UID>}
    - {get: "Pod?labelSelector=app=web", show: metadata.labels.app, expect: web}
  finally:
    - admin: uncordon <NODE>
