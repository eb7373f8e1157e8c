apiVersion: v1
kind: Service
metadata:
  name: dsec-coordinator
  labels: {{- include "dsec.labels" "coordinator" | nindent 4 }}
spec:
  type: {{ .Values.coordinator.serviceType }}
  selector: {{- include "dsec.labels" "coordinator" | nindent 4 }}
  ports:
    - {name: coordinator, port: 7440}
---
{{ include "dsec.disruptionBudget" "coordinator" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dsec-coordinator
  labels: {{- include "dsec.labels" "coordinator" | nindent 4 }}
spec:
  replicas: {{ .Values.coordinator.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "dsec.labels" "coordinator" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "dsec.labels" "coordinator" | nindent 8 }}
    spec:
      {{- include "dsec.pod" . | nindent 6 }}
      {{- include "dsec.restrictedPod" (dict "name" "coordinator" "values" .Values.coordinator) | nindent 6 }}
      containers:
        - name: coordinator
          {{- include "dsec.image" . | nindent 10 }}
          command: [dsecctl, cluster, serve]
          args:
            - --listen=0.0.0.0:7440
            - --workers={{ int .Values.coordinator.workers }}
            - --wait-for-node={{ int .Values.coordinator.waitForNodeSeconds }}
            - --forget-after={{ int .Values.coordinator.forgetAfterSeconds }}
          ports:
            - {name: coordinator, containerPort: 7440}
          {{- include "dsec.restrictedContainer" . | nindent 10 }}
          resources: {{ toJson .Values.coordinator.resources }}
          # There is no probe of liveness. A coordinator replaces its own workers, and one that
          # waits for etcd gains nothing from a restart.
          readinessProbe:
            exec:
              command: [python, -Pm, dsec.tools.pods, check-coordinator]
            timeoutSeconds: 15
          lifecycle:
            # This lets the Service drop the pod first, so that its clients reach another.
            preStop:
              exec:
                command: [sleep, "5"]
          volumeMounts:
            - {name: keys, mountPath: /etc/dsec/cluster, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: dsec-coordinator, defaultMode: 0440}
