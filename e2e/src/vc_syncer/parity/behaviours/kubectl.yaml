- name: logs
  steps:
    - {kubectl: logs client --tail=2, retry: true, expect: "2\n3"}
    - {get: "Pod/client/log?timestamps=true&tailLines=1", matches: 'Z 3$'}

# The container that a pod's author wrote is the default, whatever else its copy has.
- name: logs-of-a-stateful-pod
  steps:
    - {kubectl: logs db-0 --all-containers, retry: true, expect: ""}
    - get: Pod/db-0
      show: status.initContainerStatuses status.containerStatuses.0.name status.qosClass
      expect: <none> main BestEffort

- name: no-previous-logs
  steps:
    - kubectl: logs client --previous
      retry: true
      matches: '^error: exit code 1: Error from server \(BadRequest\): previous terminated container "main" in pod "client" not found$'

- name: exec-input-and-exit-code
  steps:
    - kubectl: exec --stdin client -- sh
      with: echo hello; exit 3
      retry: true
      matches: '^error: exit code 3: hello\n.*'

- name: events
  steps:
    - {get: "Event?fieldSelector=involvedObject.name=client,reason=Started", show: type involvedObject.fieldPath, expect: "Normal spec.containers{main}"}
    - {get: "Event?fieldSelector=involvedObject.name=client,reason=Scheduled", show: message, expect: Successfully assigned <NAMESPACE>/client to <NODE>}

- name: debug-container
  steps:
    - {get: Pod/sparse, show: status.phase, expect: Running}
    - kubectl: debug sparse --profile=baseline --image=<IMAGE> --container=debug --target=main -- ps
    - {get: "Pod/sparse/log?container=debug", matches: sleep 3600}

# The profile `general` adds a capability that a tenant's Pod Security level forbids.
- name: debug-and-resize-after-a-refusal
  steps:
    - create: Pod/debugged
      with: {spec: {containers: [{script: exec sleep 3600, resources: {requests: {cpu: 10m}}}]}}
    - {get: Pod/debugged, show: status.phase, expect: Running}
    - kubectl: debug debugged --profile=general --image=<IMAGE> --container=first -- echo first
    - {get: "Pod/debugged/log?container=first", expect: first, refused: PodSecurity}
    - kubectl: debug debugged --profile=baseline --image=<IMAGE> --container=second -- echo second
    - {get: "Pod/debugged/log?container=second", expect: second}
    - patch: Pod/debugged/resize
      with: {spec: {containers: [{name: main, resources: {requests: {cpu: 20m}}}]}}
    - get: Pod/debugged
      show: status.containerStatuses.0.allocatedResources.cpu status.containerStatuses.0.restartCount
      expect: 20m 0
