# What the behaviours share, since starting pods takes most of the suite's time. Only the last
# behaviour may stop these pods.

- name: namespace
  steps:
    - create: Namespace/<NAMESPACE>
    - get: ServiceAccount/default
    - create: ServiceAccount/robot
    - create: ConfigMap/settings
      with: {data: {REDIS_PORT: "6379", COLOUR: green}, binaryData: {bytes: AAH/}}
    - create: Secret/login
      with: {stringData: {password: sesame}}
    - create: ConfigMap/changing
      with: {data: {value: old}}
    - create: Secret/changing
      with: {stringData: {value: old}}
    - create: Service/web
      with: {spec: {selector: {app: web}, ports: [{name: http, port: 80, targetPort: http}]}}
    - create: Service/db
      with: {spec: {clusterIP: None, selector: {app: db}, ports: [{name: http, port: 8080}]}}
    - create: Service/redis
      with: {spec: {selector: {app: redis}, ports: [{port: 6379}]}}
    - create: PodDisruptionBudget/web
      with: {spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}}

- name: clients
  steps:
    - create: Pod/client
      with: {spec: {containers: [{script: seq 3; exec sleep 3600}]}}
    - create: Pod/configured
      with:
        metadata: {labels: {tier: old}, annotations: {note: hello}}
        spec:
          serviceAccountName: robot
          hostname: host
          subdomain: db
          hostAliases: [{ip: 127.0.0.9, hostnames: [alias.test]}]
          dnsConfig: {searches: [extra.test], options: [{name: ndots, value: "2"}]}
          securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 2000, fsGroup: 3000}
          containers:
            - script: exec sleep 3600
              resources: {requests: {cpu: 10m, memory: 16Mi}, limits: {memory: 64Mi}}
              envFrom:
                - configMapRef: {name: settings}
                - {secretRef: {name: login}, prefix: LOGIN_}
              env:
                - {name: FROM_MAP, valueFrom: {configMapKeyRef: {name: settings, key: COLOUR}}}
                - {name: FROM_SECRET, valueFrom: {secretKeyRef: {name: login, key: password}}}
                - {name: ABSENT, valueFrom: {secretKeyRef: {name: absent, key: key, optional: true}}}
                - {name: EXPANDED, value: "$(FROM_MAP):$(WEB_SERVICE_PORT):$(REDIS_PORT):$$(COLOUR)"}
                - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
                - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                - {name: ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
                - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
              volumeMounts:
                - {name: settings, mountPath: /settings}
                - {name: settings, mountPath: /colour, subPath: COLOUR}
                - {name: login, mountPath: /login}
                - {name: changing, mountPath: /changing}
                - {name: self, mountPath: /self}
                - {name: optional, mountPath: /optional}
                - {name: scratch, mountPath: /scratch}
          volumes:
            - {name: settings, configMap: {name: settings}}
            - {name: login, secret: {secretName: login, items: [{key: password, path: in/file, mode: 288}]}}
            - name: changing
              projected:
                sources:
                  - configMap: {name: changing, items: [{key: value, path: map}]}
                  - secret: {name: changing, items: [{key: value, path: secret}]}
            - name: self
              downwardAPI:
                items:
                  - {path: namespace, fieldRef: {fieldPath: metadata.namespace}}
                  - {path: note, fieldRef: {fieldPath: "metadata.annotations['note']"}}
                  - {path: tier, fieldRef: {fieldPath: "metadata.labels['tier']"}}
            - {name: optional, configMap: {name: optional, optional: true}}
            - {name: scratch, emptyDir: {medium: Memory}}
    - create: Pod/sparse
      with:
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          dnsPolicy: None
          dnsConfig: {nameservers: [127.0.0.53], searches: [own.test]}
          securityContext: {runAsUser: 1000}
          containers: [{script: exec sleep 3600, volumeMounts: [{name: token, mountPath: /token}]}]
          volumes:
            - name: token
              projected:
                defaultMode: 256 # 0400
                sources: [{serviceAccountToken: {path: token, audience: vault}}]
    - {get: Pod/client, show: spec.nodeName, save: NODE}

# Each server's answer names its side, so that a request which reaches the other side fails.
- name: servers
  steps:
    - create: Deployment/web
      with:
        spec:
          template:
            metadata: {labels: {drained: <SIDE>}}
            spec:
              nodeSelector: {kubernetes.io/hostname: <NODE>}
              containers:
                - args: [pod, serve]
                  env: [{name: HOSTNAME, value: <SIDE>}]
                  ports: [{name: http, containerPort: 8080}]
                  readinessProbe: {httpGet: {port: http}, periodSeconds: 1, failureThreshold: 60}
    - create: StatefulSet/db
      with:
        spec:
          replicas: 2
          serviceName: db
          podManagementPolicy: Parallel
          template:
            metadata: {labels: {drained: <SIDE>}}
            spec:
              nodeSelector: {kubernetes.io/hostname: <NODE>}
              containers:
                - script: HOSTNAME="<SIDE> $HOSTNAME" exec /operator pod serve
                  readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 60}
    - {get: Deployment/web, show: status.readyReplicas, expect: "1"}
    - {get: StatefulSet/db, show: status.readyReplicas, expect: "2"}
    - {get: "Pod?labelSelector=app=web", show: metadata.name, save: WEB_POD}
    - {get: Pod/<WEB_POD>, show: status.podIP, save: WEB_POD_IP}
    - {get: Pod/<WEB_POD>, show: status.hostIP, save: NODE_IP}
    - {get: Pod/db-0, show: status.podIP, save: DB_0_IP}
    - {get: Pod/db-1, show: status.podIP, save: DB_1_IP}
