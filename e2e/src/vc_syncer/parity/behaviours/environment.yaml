- name: variables-from-keys
  steps:
    - exec: Pod/configured
      with: echo $FROM_MAP $FROM_SECRET ${ABSENT-unset} $COLOUR $LOGIN_password
      expect: green sesame unset green sesame

- name: env-from-beats-a-service-variable
  steps:
    - {exec: Pod/configured, with: echo $REDIS_PORT $REDIS_SERVICE_PORT, expect: 6379 6379}

- name: expanded-variables
  steps:
    - {exec: Pod/configured, with: echo $EXPANDED, expect: "green:80:6379:$(COLOUR)"}

- name: downward-variables
  steps:
    - {get: Pod/configured, show: metadata.uid status.podIP spec.nodeName, save: OWN}
    - exec: Pod/configured
      with: echo $POD $POD_NAMESPACE $ACCOUNT $MEMORY $POD_UID $POD_IP $NODE
      expect: configured <NAMESPACE> robot 64 <OWN>

- name: no-service-links
  steps:
    - exec: Pod/sparse
      with: echo ${WEB_PORT-unset} $KUBERNETES_SERVICE_PORT
      expect: unset 443

- name: security-context
  steps:
    - {exec: Pod/configured, with: id -u; id -G, expect: "1000\n2000 3000"}

- name: in-cluster-client
  steps:
    - exec: Pod/configured
      with: /operator pod whoami; cat /var/run/secrets/kubernetes.io/serviceaccount/namespace
      expect: "\"system:serviceaccount:<NAMESPACE>:robot\"\n<NAMESPACE>"

- name: no-token-unless-wanted
  steps:
    - {exec: Pod/sparse, with: ls /var/run/secrets, matches: No such file or directory}

- name: private-token-of-a-non-root-pod
  steps:
    - exec: Pod/sparse
      with: cut -d. -f2 /token/token | tr _- /+ | base64 -d 2>/dev/null | grep -Eo '"(aud|sub)":[^,}]*'
      expect: |
        "aud":["vault"]
        "sub":"system:serviceaccount:<NAMESPACE>:default"
