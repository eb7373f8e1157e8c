# docs/kubernetes.md explains these values, and the Secrets that have to exist first.

# The image that packaging/Containerfile builds. It is required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# What both pods of a node share.
hosts:
  nodeSelector:
    dsec/node: "true"
  tolerations: []
  priorityClassName: system-node-critical
  # The node's state directory on each host. Give it a file system of its own.
  stateDir: /var/lib/dsec

# The pod that runs dsecd. Sandboxes go on running while it is replaced.
node:
  # The store that all nodes share, such as s3://BUCKET/dsec. It is required.
  store: ""
  # More of dsecd.toml, as text.
  config: ""
  # The Secret whose key `join-secret` has what `dsecctl cluster secret` printed.
  joinSecret: dsec-join-secret
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}

# The pod whose cgroup holds a node's sandboxes. Its limits bound all of them together.
sandboxes:
  # How long sandboxes get to finish when this pod is deleted. The rest are then stopped.
  drainSeconds: 3600
  resources:
    requests: {cpu: "1", memory: 2Gi}

coordinator:
  replicas: 2
  workers: 2
  # Calls wait this long for a node, as while its daemon's pod is replaced.
  waitForNodeSeconds: 60
  # A node that has been gone for this long is forgotten.
  forgetAfterSeconds: 600
  serviceType: ClusterIP
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 500m, memory: 512Mi}

etcd:
  # How many members `dsecctl cluster init` was given. It is 0 with an etcd that exists already.
  members: 3
  storage: 8Gi
  storageClassName: ""
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
