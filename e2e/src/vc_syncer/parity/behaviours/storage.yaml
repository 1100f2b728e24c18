- name: config-map-volume
  steps:
    - exec: Pod/configured
      with: cat /settings/COLOUR; echo; xxd -p /settings/bytes; touch /settings/new 2>&1 | grep -o Read-only
      expect: "green\n0001ff\nRead-only"

- name: sub-path
  steps:
    - {exec: Pod/configured, with: cat /colour, expect: green}

- name: secret-volume
  steps:
    - exec: Pod/configured
      with: stat -Lc '%a %g' /login/in/file; cat /login/in/file
      expect: "440 3000\nsesame"

- name: empty-dir
  steps:
    - exec: Pod/configured
      with: touch /scratch/file; stat -c '%u %g' /scratch/file; stat -fc %T /scratch
      expect: "1000 3000\ntmpfs"

- name: projected-volume-follows-changes
  steps:
    - {exec: Pod/configured, with: cat /changing/map /changing/secret, expect: oldold}
    - {patch: ConfigMap/changing, with: {data: {value: new}}}
    - {patch: Secret/changing, with: {stringData: {value: new}}}
    - {exec: Pod/configured, nudge: Pod/configured, with: cat /changing/map /changing/secret, expect: newnew}

- name: optional-volume-fills
  steps:
    - {exec: Pod/configured, with: ls /optional | wc -l, expect: "0"}
    - {create: ConfigMap/optional, with: {data: {key: value}}}
    - {exec: Pod/configured, nudge: Pod/configured, with: cat /optional/key, expect: value}

- name: downward-volume-follows-changes
  steps:
    - exec: Pod/configured
      with: cd /self; echo $(cat namespace) $(cat note) $(cat tier)
      expect: <NAMESPACE> hello old
    - {patch: Pod/configured, with: {metadata: {labels: {tier: new}}}}
    - {exec: Pod/configured, nudge: Pod/configured, with: cat /self/tier, expect: new}

- name: pod-waits-for-its-secret
  steps:
    - create: Pod/late-secret
      with:
        spec:
          containers: [{script: cat /late/key, volumeMounts: [{name: late, mountPath: /late}]}]
          volumes: [{name: late, secret: {secretName: late}}]
    - get: Event?fieldSelector=involvedObject.name=late-secret,type=Warning
      show: message
      matches: secret "late" not found
    - {create: Secret/late, with: {stringData: {key: value}}}
    - {output: Pod/late-secret, expect: value}

- name: new-pod-sees-the-latest-config
  steps:
    - {create: ConfigMap/latest, with: {data: {VALUE: old}}}
    - {patch: ConfigMap/latest, with: {data: {VALUE: new}}}
    - create: Pod/latest
      with: {spec: {containers: [{script: echo $VALUE, envFrom: [{configMapRef: {name: latest}}]}]}}
    - {output: Pod/latest, expect: new}
