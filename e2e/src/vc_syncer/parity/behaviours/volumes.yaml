# No provisioner runs here, so the administrator makes a class and a volume for each claim.

- name: stateful-pod-keeps-its-data
  steps:
    - admin: create --filename=-
      with: |
        apiVersion: storage.k8s.io/v1
        kind: StorageClass
        metadata:
          name: <NAMESPACE>-<SIDE>-kept
          labels: {<NAMESPACE>: "", tenancy.x-k8s.io/super.public: "true"}
        provisioner: kubernetes.io/no-provisioner
        ---
        apiVersion: v1
        kind: PersistentVolume
        metadata: {name: <NAMESPACE>-<SIDE>-kept, labels: {<NAMESPACE>: ""}}
        spec:
          storageClassName: <NAMESPACE>-<SIDE>-kept
          accessModes: [ReadWriteOnce]
          capacity: {storage: 2Mi}
          hostPath: {path: /run/<NAMESPACE>/<RUN>/kept, type: DirectoryOrCreate}
    - create: StatefulSet/kept
      with:
        spec:
          template:
            spec:
              nodeSelector: {kubernetes.io/hostname: <NODE>}
              securityContext: {runAsUser: 0}
              containers:
                - script: echo started >>/data/log; cat /data/log; exec sleep 3600
                  volumeMounts: [{name: data, mountPath: /data}]
          volumeClaimTemplates:
            - metadata: {name: data}
              spec:
                storageClassName: <NAMESPACE>-<SIDE>-kept
                accessModes: [ReadWriteOnce]
                resources: {requests: {storage: 1Mi}}
    - {get: Pod/kept-0/log, expect: started}
    - delete: Pod/kept-0
    - {get: Pod/kept-0/log, expect: "started\nstarted"}
    - get: PersistentVolumeClaim/data-kept-0
      show: status.phase status.capacity.storage spec.volumeName
      expect: Bound 2Mi <NAMESPACE>-<SIDE>-kept

- name: ephemeral-volume
  steps:
    - admin: create --filename=-
      with: |
        apiVersion: storage.k8s.io/v1
        kind: StorageClass
        metadata:
          name: <NAMESPACE>-<SIDE>-ephemeral
          labels: {<NAMESPACE>: "", tenancy.x-k8s.io/super.public: "true"}
        provisioner: kubernetes.io/no-provisioner
        volumeBindingMode: WaitForFirstConsumer
        ---
        apiVersion: v1
        kind: PersistentVolume
        metadata: {name: <NAMESPACE>-<SIDE>-ephemeral, labels: {<NAMESPACE>: ""}}
        spec:
          storageClassName: <NAMESPACE>-<SIDE>-ephemeral
          accessModes: [ReadWriteOnce]
          capacity: {storage: 2Mi}
          hostPath: {path: /run/<NAMESPACE>/<RUN>/ephemeral, type: DirectoryOrCreate}
    - create: Pod/ephemeral
      with:
        spec:
          securityContext: {runAsUser: 0}
          containers: [{script: echo written >/data/file; cat /data/file, volumeMounts: [{name: data, mountPath: /data}]}]
          volumes:
            - name: data
              ephemeral:
                volumeClaimTemplate:
                  spec:
                    storageClassName: <NAMESPACE>-<SIDE>-ephemeral
                    accessModes: [ReadWriteOnce]
                    resources: {requests: {storage: 1Mi}}
    - {output: Pod/ephemeral, expect: written}
    - delete: Pod/ephemeral
    - {get: PersistentVolumeClaim/ephemeral-data, matches: "^error: 404"}
    - admin: get persistentvolume <NAMESPACE>-<SIDE>-ephemeral --output=jsonpath={.status.phase}
      retry: true
      expect: Released
