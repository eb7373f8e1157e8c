{{- if int .Values.etcd.members }}
apiVersion: v1
kind: Service
metadata:
  name: dsec-etcd
  labels: {{- include "dsec.labels" "etcd" | nindent 4 }}
spec:
  clusterIP: None
  # The members have to find each other before any of them can be ready.
  publishNotReadyAddresses: true
  selector: {{- include "dsec.labels" "etcd" | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
{{ include "dsec.disruptionBudget" "etcd" }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dsec-etcd
  labels: {{- include "dsec.labels" "etcd" | nindent 4 }}
spec:
  serviceName: dsec-etcd
  replicas: {{ .Values.etcd.members }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "dsec.labels" "etcd" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "dsec.labels" "etcd" | nindent 8 }}
    spec:
      {{- include "dsec.pod" . | nindent 6 }}
      {{- include "dsec.restrictedPod" (dict "name" "etcd" "values" .Values.etcd) | nindent 6 }}
      containers:
        - name: etcd
          {{- include "dsec.image" . | nindent 10 }}
          # etcd reads its key at each connection, so it gets a copy that no update can change.
          command:
            - sh
            - -c
            - cp -fL "/etc/dsec/members/$(POD_NAME)"/* . && exec etcd --config-file etcd.yaml
          workingDir: /etc/dsec/cluster
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
          {{- include "dsec.restrictedContainer" . | nindent 10 }}
          resources: {{ toJson .Values.etcd.resources }}
          readinessProbe:
            exec:
              command: [python, -Pm, dsec.tools.pods, check-etcd]
            timeoutSeconds: 15
          volumeMounts:
            - {name: keys, mountPath: /etc/dsec/members, readOnly: true}
            - {name: own-keys, mountPath: /etc/dsec/cluster}
            - {name: data, mountPath: /var/lib/dsec-etcd}
      volumes:
        - name: own-keys
          emptyDir: {medium: Memory}
        # Each member has a Secret of its own name.
        - name: keys
          projected:
            defaultMode: 0440
            sources:
              {{- range until (int .Values.etcd.members) }}
              - secret:
                  name: dsec-etcd-{{ . }}
                  items:
                    - {key: etcd.yaml, path: dsec-etcd-{{ . }}/etcd.yaml}
                    - {key: etcd.pem, path: dsec-etcd-{{ . }}/etcd.pem}
                    - {key: etcd-ca.pem, path: dsec-etcd-{{ . }}/etcd-ca.pem}
              {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.etcd.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.etcd.storage }}}
{{- end }}
