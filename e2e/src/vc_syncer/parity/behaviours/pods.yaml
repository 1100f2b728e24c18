- name: exit-code-and-message
  steps:
    - create: Pod/exit
      with: {spec: {containers: [{script: printf sorry >/dev/termination-log; exit 7}]}}
    - get: Pod/exit
      show: status.phase status.containerStatuses.0.state.terminated.exitCode status.containerStatuses.0.state.terminated.message
      expect: Failed 7 sorry

- name: restart-and-previous-logs
  steps:
    - create: Pod/restart
      with:
        spec:
          restartPolicy: OnFailure
          containers:
            - script: if mkdir /dev/shm/ran; then echo first; exit 1; fi; exec sleep 3600
    - get: Pod/restart
      show: status.containerStatuses.0.restartCount status.containerStatuses.0.lastState.terminated.exitCode
      expect: 1 1
    - {get: "Pod/restart/log?previous=true", expect: first}

- name: liveness-probe
  steps:
    - create: Pod/liveness
      with:
        spec:
          containers:
            - script: exec sleep 3600
              livenessProbe: {tcpSocket: {port: 1}, periodSeconds: 1, failureThreshold: 1}
    - get: Pod/liveness
      show: status.phase status.containerStatuses.0.state.terminated.exitCode
      expect: Failed 137
    - get: Event?fieldSelector=involvedObject.name=liveness,reason=Unhealthy
      show: message
      matches: Liveness probe failed

- name: init-containers-and-a-sidecar
  steps:
    - create: Pod/init
      with:
        spec:
          initContainers:
            - {name: first, script: echo first >/dev/shm/order}
            - {name: sidecar, restartPolicy: Always, script: echo sidecar >>/dev/shm/order; exec sleep 3600}
          containers: [{script: "until grep -q sidecar /dev/shm/order; do sleep 1; done; cat /dev/shm/order"}]
    - {output: Pod/init, expect: "first\nsidecar"}
    - get: Pod/init
      show: status.phase status.initContainerStatuses.0.state.terminated.reason status.initContainerStatuses.1.name
      expect: Succeeded Completed sidecar

# The finalizer keeps the pod, so that its last status can be read.
- name: hooks-and-graceful-deletion
  steps:
    - create: Pod/graceful
      with:
        metadata: {finalizers: [e2e.test/keep]}
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - script: trap 'printf term >>/dev/termination-log; exit 0' TERM; echo trapped; sleep 3600 & wait
              lifecycle:
                postStart: {exec: {command: [sh, -c, "printf start, >>/dev/termination-log"]}}
                preStop: {exec: {command: [sh, -c, "printf stop, >>/dev/termination-log"]}}
    - {get: Pod/graceful, show: status.phase, expect: Running}
    - {get: Pod/graceful/log, expect: trapped}
    - delete: Pod/graceful
    - get: Pod/graceful
      show: status.phase status.containerStatuses.0.state.terminated.message
      expect: Succeeded start,stop,term
  finally:
    - {patch: Pod/graceful, with: {metadata: {finalizers: null}}}
    - {get: Pod/graceful, matches: "^error: 404"}

- name: active-deadline
  steps:
    - create: Pod/deadline
      with: {spec: {containers: [{script: exec sleep 3600}]}}
    - {get: Pod/deadline, show: status.phase, expect: Running}
    - {patch: Pod/deadline, with: {spec: {activeDeadlineSeconds: 1}}}
    - {get: Pod/deadline, nudge: Pod/deadline, show: status.phase status.reason, expect: Failed DeadlineExceeded}

- name: missing-image
  steps:
    - create: Pod/no-image
      with: {spec: {containers: [{image: "localhost/absent:1", imagePullPolicy: Never}]}}
    - get: Pod/no-image
      show: status.phase status.containerStatuses.0.state.waiting.reason
      expect: Pending ErrImageNeverPull

- name: unschedulable
  steps:
    - create: Pod/unschedulable
      with: {spec: {nodeSelector: {e2e.test/absent: "true"}, containers: [{script: "true"}]}}
    - get: Pod/unschedulable
      show: status.conditions.type=PodScheduled.reason
      expect: Unschedulable
    - get: Event?fieldSelector=involvedObject.name=unschedulable,reason=FailedScheduling
      show: message
      matches: didn't match Pod's node affinity/selector

- name: anti-affinity
  steps:
    - create: Pod/anti-affinity
      with:
        spec:
          nodeSelector: {kubernetes.io/hostname: <NODE>}
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: web}}}
          containers: [{script: "true"}]
    - get: Pod/anti-affinity
      show: status.conditions.type=PodScheduled.message
      matches: didn't match pod anti-affinity rules

- name: scheduling-and-readiness-gates
  steps:
    - create: Service/gated
      with: {spec: {selector: {app: gated}, ports: [{port: 80, targetPort: 8080}]}}
    - create: Pod/gated
      with:
        spec:
          schedulingGates: [{name: e2e.test/wait}]
          readinessGates: [{conditionType: Warm}]
          containers: [{args: [pod, serve], env: [{name: HOSTNAME, value: <SIDE> gated}]}]
    - {get: Pod/gated, show: status.conditions.type=PodScheduled.reason, expect: SchedulingGated}
    - {patch: Pod/gated, with: {spec: {schedulingGates: null}}}
    - get: Pod/gated
      show: status.phase status.conditions.type=Ready.reason
      expect: Running ReadinessGatesNotReady
    - get: EndpointSlice?labelSelector=kubernetes.io/service-name=gated
      show: endpoints.0.conditions.ready
      expect: "false"
    - {exec: Pod/client, with: fetch gated, matches: "^error: exit code 1: error: io"}
    - {patch: Pod/gated/status, with: {status: {conditions: [{type: Warm, status: "True"}]}}}
    - {exec: Pod/client, with: fetch gated, expect: <SIDE> gated}

- name: named-node
  steps:
    - create: Pod/named-node
      with: {spec: {nodeName: <NODE>, containers: [{script: echo ran}]}}
    - {output: Pod/named-node, expect: ran, refused: nodeName}

- name: host-network
  steps:
    - create: Pod/host-network
      with: {spec: {hostNetwork: true, containers: [{script: echo ran}]}}
    - {output: Pod/host-network, expect: ran, refused: hostNetwork}
