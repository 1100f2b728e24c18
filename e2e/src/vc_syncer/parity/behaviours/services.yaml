# A tenant's Service changes if its node port is taken in the super cluster. So a behaviour reads an
# allocated one only after the Service has answered.

- name: service-by-name
  steps:
    - {exec: Pod/client, with: fetch web, expect: <SIDE>}

- name: cluster-ip
  steps:
    - {exec: Pod/client, with: fetch $WEB_SERVICE_HOST, expect: <SIDE>}
    - {exec: Pod/client, with: echo $WEB_SERVICE_HOST, save: IP}
    - {get: Service/web, show: spec.clusterIP, expect: <IP>}

- name: cluster-ip-at-creation
  steps:
    - create: Service/fresh
      with: {spec: {selector: {app: web}, ports: [{port: 80, targetPort: http}]}}
      show: spec.clusterIP
      save: IP
    - {exec: Pod/client, with: fetch <IP>, expect: <SIDE>}
    - {get: Service/fresh, show: spec.clusterIP, expect: <IP>}

# The lowest IPs are kept for the super cluster's own Services.
- name: chosen-low-cluster-ip
  steps:
    - kubectl: get service kubernetes --namespace=default --output=jsonpath={.spec.clusterIP}
      matches: '^\d+\.\d+\.\d+\.'
      save: NETWORK
    - create: Service/low
      with:
        spec:
          clusterIP: <NETWORK><FREE_HOST>
          selector: {app: web}
          ports: [{port: 80, targetPort: http}]
    - {exec: Pod/client, with: fetch low, expect: <SIDE>}
    - {get: Service/low, show: spec.clusterIP, expect: <NETWORK><FREE_HOST>, refused: <NETWORK><FREE_HOST>}

# While other behaviours create Services, one of those could get the freed IP.
- name: chosen-cluster-ip
  last: true
  steps:
    - {get: Service/redis, show: spec.clusterIP, save: IP}
    - delete: Service/redis
    - {admin: get ipaddress <IP>, retry: true, matches: NotFound}
    - create: Service/chosen
      with:
        spec:
          clusterIP: <IP>
          selector: {statefulset.kubernetes.io/pod-name: db-0}
          ports: [{port: 80, targetPort: 8080}]
    - {exec: Pod/client, with: fetch <IP>, expect: <SIDE> db-0}
    - {get: Service/chosen, show: spec.clusterIP, expect: <IP>}

- name: service-variables
  steps:
    - exec: Pod/client
      with: echo $WEB_SERVICE_PORT_HTTP $WEB_PORT_80_TCP_PROTO; fetch ${WEB_PORT#tcp://}
      expect: "80 tcp\n<SIDE>"

- name: every-backend-answers
  steps:
    - create: Service/spread
      with: {spec: {selector: {app: db}, ports: [{port: 80, targetPort: 8080}]}}
    - exec: Pod/client
      with: for i in $(seq 12); do fetch spread || break; done | sort -u
      expect: "<SIDE> db-0\n<SIDE> db-1"

- name: session-affinity
  steps:
    - create: Service/sticky
      with: {spec: {sessionAffinity: ClientIP, selector: {app: db}, ports: [{port: 80, targetPort: 8080}]}}
    - {exec: Pod/client, with: fetch sticky}
    - exec: Pod/client
      with: for i in $(seq 20); do fetch sticky || break; done | uniq -c | awk '{print $1, $2}'
      expect: 20 <SIDE>

- name: pod-calls-its-own-service
  steps:
    - create: Service/hairpin
      with:
        spec:
          selector: {statefulset.kubernetes.io/pod-name: db-1}
          ports: [{port: 80, targetPort: 8080}]
    - {exec: Pod/db-1, with: fetch hairpin, expect: <SIDE> db-1}

- name: chosen-node-port
  steps:
    - create: Service/chosen-node-port
      with:
        spec:
          type: NodePort
          selector: {app: web}
          ports: [{port: 80, targetPort: http, nodePort: <FREE_NODE_PORT>}]
    - {exec: Pod/client, with: "fetch <NODE_IP>:<FREE_NODE_PORT>", expect: <SIDE>}
    - {get: Service/chosen-node-port, show: spec.type spec.ports.0.nodePort, expect: NodePort <FREE_NODE_PORT>}

- name: allocated-node-port
  steps:
    - create: Service/allocated-node-port
      with: {spec: {type: NodePort, selector: {app: web}, ports: [{port: 80, targetPort: http}]}}
    - {exec: Pod/client, with: fetch allocated-node-port, expect: <SIDE>}
    - {get: Service/allocated-node-port, show: spec.ports.0.nodePort, save: PORT}
    - {exec: Pod/client, with: "fetch <NODE_IP>:<PORT>", expect: <SIDE>}

- name: edited-service
  steps:
    - create: Service/edited
      with: {spec: {selector: {app: web}, ports: [{name: one, port: 80, targetPort: 8080}]}}
    - {exec: Pod/client, with: fetch edited, expect: <SIDE>}
    - patch: Service/edited
      with:
        spec:
          selector: {app: db, apps.kubernetes.io/pod-index: "0"}
          ports: [{name: two, port: 81, targetPort: 8080}]
    - {exec: Pod/client, with: "fetch edited; fetch edited:81", expect: "<SIDE> db-0\n<SIDE> db-0"}

- name: changed-type
  steps:
    - create: Service/changed-type
      with: {spec: {type: ExternalName, externalName: db-0.db.<DOMAIN>}}
    - {exec: Pod/client, with: "fetch changed-type:8080", expect: <SIDE> db-0}
    - patch: Service/changed-type
      with: {spec: {type: ClusterIP, externalName: null, selector: {app: web}, ports: [{port: 8080}]}}
    - {exec: Pod/client, with: "fetch changed-type:8080", expect: <SIDE>}

- name: deleted-service
  steps:
    - create: Service/deleted
      with: {spec: {selector: {app: web}, ports: [{port: 80, targetPort: http}]}}
    - {exec: Pod/client, with: fetch deleted, expect: <SIDE>}
    - delete: Service/deleted
    - {exec: Pod/client, with: nslookup -type=a deleted.<DOMAIN>, matches: NXDOMAIN}

- name: endpoints-of-a-selector
  steps:
    - get: EndpointSlice?labelSelector=kubernetes.io/service-name=web
      show: endpoints.0.addresses.0 endpoints.0.targetRef.name endpoints.0.conditions.ready ports.0.port
      expect: <WEB_POD_IP> <WEB_POD> true 8080

- name: own-endpoint-slice
  steps:
    - create: Service/own-slice
      with: {spec: {ports: [{port: 80}]}}
    - create: EndpointSlice/own-slice
      with:
        metadata: {labels: {kubernetes.io/service-name: own-slice}}
        addressType: IPv4
        endpoints: [{addresses: [<DB_1_IP>]}]
        ports: [{name: "", port: 8080}]
    - {exec: Pod/client, with: fetch own-slice, expect: <SIDE> db-1}

- name: own-endpoints
  steps:
    - create: Service/own-endpoints
      with: {spec: {ports: [{port: 80}]}}
    - create: Endpoints/own-endpoints
      with: {subsets: [{addresses: [{ip: <DB_0_IP>}], ports: [{port: 8080}]}]}
    - {exec: Pod/client, with: fetch own-endpoints, expect: <SIDE> db-0}

- name: api-server-proxy
  steps:
    - {get: "Service/web:http/proxy/", expect: <SIDE>}
    - {get: "Pod/db-0:8080/proxy/", expect: <SIDE> db-0}

- name: helm-upgrade
  steps:
    - helm: install released <CHART> --set=port=80
    - {exec: Pod/client, with: fetch released, expect: <SIDE>}
    - helm: upgrade released <CHART> --set=port=81
    - {exec: Pod/client, with: "fetch released:81", expect: <SIDE>}

- name: helm-upgrade-with-a-chosen-ip
  steps:
    - kubectl: get service kubernetes --namespace=default --output=jsonpath={.spec.clusterIP}
      matches: '^\d+\.\d+\.\d+\.'
      save: NETWORK
    - helm: install pinned <CHART> --set=port=80,ip=<NETWORK><OTHER_FREE_HOST>
    - {exec: Pod/client, with: fetch pinned, expect: <SIDE>}
    - helm: upgrade pinned <CHART> --set=port=81,ip=<NETWORK><OTHER_FREE_HOST>
    - {exec: Pod/client, with: "fetch pinned:81", expect: <SIDE>}

- name: admission-webhook
  steps:
    - create: Secret/webhook
      with: {stringData: {tls.crt: <WEBHOOK_CERTIFICATE>, tls.key: <WEBHOOK_KEY>}}
    - create: Service/webhook
      with: {spec: {selector: {app: webhook}, ports: [{port: 443, targetPort: 8080}]}}
    - create: Pod/webhook
      with:
        spec:
          containers: [{args: [pod, webhook, /tls], volumeMounts: [{name: tls, mountPath: /tls}]}]
          volumes: [{name: tls, secret: {secretName: webhook}}]
    - create: MutatingWebhookConfiguration/<NAMESPACE>
      with:
        webhooks:
          - name: parity.e2e.test
            admissionReviewVersions: [v1]
            sideEffects: None
            timeoutSeconds: 3
            objectSelector: {matchLabels: {reviewed-by: <SIDE>}}
            namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: <NAMESPACE>}}
            rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}]
            clientConfig: {caBundle: <WEBHOOK_CA>, service: {namespace: <NAMESPACE>, name: webhook}}
    - create: ConfigMap/denied?dryRun=All
      with: {metadata: {labels: {reviewed-by: <SIDE>, deny: "true"}}}
      retry: true
      matches: "^error: 403 .* it is labelled deny"
    - create: ConfigMap/admitted?dryRun=All
      with: {metadata: {labels: {reviewed-by: <SIDE>}}}
      retry: true
      show: metadata.annotations.admitted
      expect: "true"
