# This pod only holds the cgroup in which a node's sandboxes run. Deleting it drains the node, and
# then ends them. So an upgrade of the chart leaves it alone.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: dsec-sandboxes
  labels: {{- include "dsec.labels" "sandboxes" | nindent 4 }}
spec:
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {{- include "dsec.labels" "sandboxes" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "dsec.labels" "sandboxes" | nindent 8 }}
      annotations:
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "true"
    spec:
      {{- include "dsec.hostPod" . | nindent 6 }}
      containers:
        - name: sandboxes
          {{- include "dsec.image" . | nindent 10 }}
          command: [python, -Pm, dsec.tools.pods, hold-sandboxes]
          args: ["--drain-timeout={{ int .Values.sandboxes.drainSeconds }}"]
          securityContext: {privileged: true}
          resources: {{ toJson .Values.sandboxes.resources }}
          volumeMounts: {{- include "dsec.hostMounts" . | nindent 12 }}
      volumes: {{- include "dsec.hostVolumes" . | nindent 8 }}
