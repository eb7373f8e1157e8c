{{/* The labels of one component, whose name is the argument. */}}
{{- define "dsec.labels" -}}
app.kubernetes.io/name: dsec
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* The fields that every pod has. None of them talks to Kubernetes. */}}
{{- define "dsec.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "dsec.image" -}}
image: {{ required "set image to the one that packaging/Containerfile builds" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{/*
The fields of both pods of a node. They share the host's process ids, since a process namespace of
the daemon's own would end with it, and take the sandboxes along.
*/}}
{{- define "dsec.hostPod" -}}
{{ include "dsec.pod" . }}
hostPID: true
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
nodeSelector: {{ toJson .Values.hosts.nodeSelector }}
tolerations: {{ toJson .Values.hosts.tolerations }}
priorityClassName: {{ .Values.hosts.priorityClassName | quote }}
terminationGracePeriodSeconds: {{ add .Values.sandboxes.drainSeconds 120 }}
{{- end }}

{{/* /run/dsec is the host's, so that no two daemons on a host give out the same user ids. */}}
{{- define "dsec.hostVolumes" -}}
- name: state
  hostPath: {path: {{ .Values.hosts.stateDir | quote }}, type: DirectoryOrCreate}
- name: run
  hostPath: {path: /run/dsec, type: DirectoryOrCreate}
- name: cgroups
  hostPath: {path: /sys/fs/cgroup, type: Directory}
{{- end }}

{{- define "dsec.hostMounts" -}}
- {name: state, mountPath: /var/lib/dsec}
- {name: run, mountPath: /run/dsec}
- {name: cgroups, mountPath: /sys/fs/cgroup}
{{- end }}

{{/* The fields of the pods that need no privilege. The arguments are its name and its values. */}}
{{- define "dsec.restrictedPod" -}}
nodeSelector: {{ toJson .values.nodeSelector }}
tolerations: {{ toJson .values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  fsGroup: 65534
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "dsec.labels" .name | nindent 8 }}
{{- end }}

{{- define "dsec.restrictedContainer" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Lets only one pod of the named component be evicted at a time. */}}
{{- define "dsec.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dsec-{{ . }}
  labels: {{- include "dsec.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "dsec.labels" . | nindent 6 }}
{{- end }}
