# The image that deploy/Dockerfile builds.
image:
  repository: ""  # Required.
  tag: ""  # The default is the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The size of each pool. The daemon's memory request follows from it and from the tiers.
size: 64GiB

# With "node", a DaemonSet keeps one pool on each node. With "pod", each pod of `vllm` below has a
# pool of its own, which ends with it. That needs no rights beyond the namespace.
scope: node

# The nodes for pools and engines. Empty means those with nvidia.com/gpu.present=true.
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# These are for `scope: node`.
pool:
  # A tmpfs on each node, in which the chart makes a folder. It cannot change after the install.
  hostPath: /dev/shm
  # More namespaces that get the pool's claim. Their pods can read and change all that it holds.
  namespaces: []
  # With false, a daemon frees its pool when it stops, so every update empties the cache.
  keep: true

disk:
  size: ""  # The size of the disk tier on each drive, such as 500GiB. Empty means no such tier.
  # Where each drive is mounted on the node. The chart makes a folder on each. With `scope: pod`,
  # leave this empty: the tier is in an emptyDir.
  hostPaths: []

remote:
  url: ""  # Such as valkeys://USER@HOST:6379?prefix=fleet, with no password.
  passwordSecret: ""  # A Secret with the key "password".
  caSecret: ""  # A Secret with the key "ca.crt".
  clientSecret: ""  # A Secret with the keys "tls.crt" and "tls.key", for mutual TLS.

tenants:
  quota: ""  # The daemon's --tenant-quota, such as 8GiB.
  maxAge: ""  # The daemon's --max-age, such as 24h.

# The daemon's --quota for each glob of cache namespaces, such as {"Qwen/*": 16GiB}.
quotas: {}

monitoring:
  podMonitor: false  # For the Prometheus Operator. The pods also have prometheus.io annotations.
  alerts: false  # A PrometheusRule.
  dashboard: false  # A ConfigMap for Grafana's sidecar.
  labels: {}  # The labels by which your Prometheus selects monitors and rules.

daemon:
  args: []  # More flags, such as --min-chunk=128KiB.
  cpu: 100m  # The request. There is no limit, since one would hold the tiers back.
  # Empty makes a class with the highest priority that a workload may have.
  priorityClassName: ""
  # SYS_NICE lets the daemon set a NUMA policy. The baseline pod security standard forbids it.
  capabilities: []
  maxUnavailable: 1  # How many nodes are updated at a time.

# Engines that use the pool, from a stock image. With no model, the chart runs none.
vllm:
  model: ""
  image: vllm/vllm-openai:v0.36.0
  replicas: 1
  host: 0.0.0.0  # Use "::" on an IPv6-only cluster.
  args: []
  env: []
  # For each engine. The pool is not part of this, since it is charged to the daemon.
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {memory: 32Gi, nvidia.com/gpu: 1}
  volumes: []
  volumeMounts: []

router:
  # With "kv-aware", a router sends each prompt to an engine that holds its prefix. With
  # "prefill-decode", each pod has a router, an engine that prefills and one that decodes.
  mode: none
  image: ""  # An image with `pip install vllm-router`.
  blockSize: 64  # The engines' --block-size, which a kv-aware router must know.
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 2Gi}
