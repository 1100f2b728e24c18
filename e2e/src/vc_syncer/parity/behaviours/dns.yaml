- name: qualified-names
  steps:
    - exec: Pod/client
      with: for name in web.<NAMESPACE> web.<NAMESPACE>.svc web.<DOMAIN>; do fetch $name; done
      expect: "<SIDE>\n<SIDE>\n<SIDE>"

- name: search-path
  steps:
    - exec: Pod/client
      with: grep ^search /etc/resolv.conf | cut -d' ' -f2-4; grep ^options /etc/resolv.conf
      expect: "<DOMAIN> svc.cluster.local cluster.local\noptions ndots:5"

- name: dns-config
  steps:
    - exec: Pod/configured
      with: grep -o -e extra.test -e 'ndots.*' /etc/resolv.conf
      expect: "extra.test\nndots:2"

- name: dns-policy-none
  steps:
    - exec: Pod/sparse
      with: sort /etc/resolv.conf
      expect: "nameserver 127.0.0.53\nsearch own.test"

- name: host-aliases
  steps:
    - {exec: Pod/configured, with: grep alias.test /etc/hosts, expect: "127.0.0.9\talias.test"}

- name: api-server-by-name
  steps:
    - exec: Pod/client
      with: /operator pod whoami https://kubernetes.default.svc.cluster.local
      expect: '"system:serviceaccount:<NAMESPACE>:default"'

# Some programs, such as nginx, ask the DNS server and never read /etc/hosts.
- name: api-server-in-dns
  steps:
    - exec: Pod/client
      with: /operator pod whoami https://$(resolve kubernetes.default.svc.cluster.local)
      expect: '"system:serviceaccount:<NAMESPACE>:default"'

- name: headless-service
  steps:
    - exec: Pod/client
      with: resolve db.<DOMAIN> | sed 's/^<DB_0_IP>$/db-0/; s/^<DB_1_IP>$/db-1/' | sort
      expect: "db-0\ndb-1"

- name: stateful-pod-names
  steps:
    - exec: Pod/client
      with: fetch db-0.db:8080; fetch db-1.db.<DOMAIN>:8080
      expect: "<SIDE> db-0\n<SIDE> db-1"

- name: stateful-pod-fqdn
  steps:
    - {exec: Pod/db-0, with: hostname; hostname -f; hostname -i, expect: "db-0\ndb-0.db.<DOMAIN>\n<DB_0_IP>"}

# Process 1 holds the pod's sandbox, which a restart of the node would end too.
- name: own-name-after-a-new-ip
  steps:
    - create: Pod/moved
      with:
        spec:
          hostname: moved
          restartPolicy: Always
          subdomain: db
          shareProcessNamespace: true
          containers: [{script: exec sleep 3600, securityContext: {runAsUser: 0}}]
    - {get: Pod/moved, show: status.phase, expect: Running}
    - {get: Pod/moved, show: status.podIP, save: FIRST}
    - {exec: Pod/moved, with: "case $(hostname -i) in <FIRST>) kill 1; sleep 9;; *) echo moved;; esac", expect: moved}
    - {get: Pod/moved, show: status.podIP, lacks: <FIRST>, save: SECOND}
    - {exec: Pod/moved, with: hostname -f; hostname -i, expect: "moved.db.<DOMAIN>\n<SECOND>"}

- name: edited-hosts-file
  steps:
    - create: Pod/editor
      with:
        spec:
          hostname: editor
          subdomain: db
          securityContext: {runAsUser: 0}
          containers: [{script: "echo 127.0.0.9 own.test >>/etc/hosts && hostname -f; exec sleep 3600"}]
    - {get: Pod/editor/log, expect: editor.db.<DOMAIN>}

- name: guaranteed-pod-with-a-subdomain
  steps:
    - create: Pod/sized
      with:
        spec:
          hostname: sized
          subdomain: db
          containers: [{script: hostname -f; exec sleep 3600, resources: {limits: {cpu: 100m, memory: 64Mi}}}]
    - {get: Pod/sized/log, expect: sized.db.<DOMAIN>}
    - {get: Pod/sized, show: status.qosClass, expect: Guaranteed}

- name: hostname-and-subdomain
  steps:
    - {exec: Pod/configured, with: hostname; hostname -f, expect: "host\nhost.db.<DOMAIN>"}

- name: srv-records
  steps:
    - exec: Pod/client
      with: nslookup -type=srv _http._tcp.db.<DOMAIN> | awk '/service =/ {print $(NF-1), $NF}' | sort
      expect: "8080 db-0.db.<DOMAIN>\n8080 db-1.db.<DOMAIN>"

- name: reverse-lookup
  steps:
    - exec: Pod/client
      with: nslookup <DB_0_IP> | grep -o 'db-0[.]db[.].*'
      expect: db-0.db.<DOMAIN>

- name: external-name
  steps:
    - create: Service/external-name
      with: {spec: {type: ExternalName, externalName: db-1.db.<DOMAIN>}}
    - {exec: Pod/client, with: "fetch external-name:8080", expect: <SIDE> db-1}
