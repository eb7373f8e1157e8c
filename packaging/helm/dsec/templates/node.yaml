apiVersion: v1
kind: ConfigMap
metadata:
  name: dsec-node
  labels: {{- include "dsec.labels" "node" | nindent 4 }}
data:
  dsecd.toml: |
    cluster = "/var/lib/dsec/cluster"
    store = {{ required "set node.store to the URL of the store that all nodes share" .Values.node.store | quote }}
    {{- .Values.node.config | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: dsec-node
  labels: {{- include "dsec.labels" "node" | nindent 4 }}
spec:
  # One daemon at a time can have a host's state directory, and its port.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "dsec.labels" "node" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "dsec.labels" "node" | nindent 8 }}
      annotations:
        # A change of the settings replaces the pods.
        dsec/settings: {{ list .Values.node.store .Values.node.config | toJson | sha256sum | quote }}
    spec:
      {{- include "dsec.hostPod" . | nindent 6 }}
      containers:
        - name: dsecd
          {{- include "dsec.image" . | nindent 10 }}
          command: [python, -Pm, dsec.tools.pods, run-node]
          args: ["--host=$(HOST_IP)", /etc/dsec-join-secret/join-secret]
          env:
            - name: HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            {{- with .Values.node.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          envFrom: {{ toJson .Values.node.envFrom }}
          ports:
            - {name: node, containerPort: 7441}
          securityContext: {privileged: true}
          resources: {{ toJson .Values.node.resources }}
          startupProbe:
            exec: &check
              command: [python, -Pm, dsec.tools.pods, check-node]
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 120
            # The pod's own grace period has room for a drain, which a restart does not need.
            terminationGracePeriodSeconds: 60
          readinessProbe:
            exec: *check
            periodSeconds: 15
            timeoutSeconds: 30
          livenessProbe:
            exec: *check
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 4
            terminationGracePeriodSeconds: 60
          lifecycle:
            preStop:
              exec:
                command: [python, -Pm, dsec.tools.pods, await-drain]
          volumeMounts:
            {{- include "dsec.hostMounts" . | nindent 12 }}
            - {name: config, mountPath: /etc/dsec, readOnly: true}
            - {name: join-secret, mountPath: /etc/dsec-join-secret, readOnly: true}
            {{- with .Values.node.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "dsec.hostVolumes" . | nindent 8 }}
        - name: config
          configMap: {name: dsec-node}
        - name: join-secret
          secret: {secretName: {{ .Values.node.joinSecret | quote }}, defaultMode: 0400}
        {{- with .Values.node.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
