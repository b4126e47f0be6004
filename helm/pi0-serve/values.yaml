# docs/deployment.md explains how these work together.

# A Hub id, a gs:// URL, demo, or a path under /checkpoints. Required.
checkpoint: ""
# A PersistentVolumeClaim to mount read-only at /checkpoints.
checkpointClaim: ""
# The openpi config that it was trained with.
config: ""
# Recipe fields to override, such as {control_hz: 30}.
recipe: {}
# More flags and environment variables for pi0-serve, such as HF_TOKEN from a Secret.
extraArgs: []
env: []

image:
  repository: pi0-serve
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 1
# false serves from the CPU, which suits only the demo policy.
gpu: true
resources:
  requests:
    cpu: "2"
    memory: 12Gi

# Downloaded weights and compiled code. Without a claim, each new pod starts with neither.
cacheClaim: ""

# The most that a download and a cold compile may take.
startupSeconds: 1800
# How long an old pod serves its robots while they wait for a new one.
drainSeconds: 600
# There is always a GPU for one more pod, so stop an old one only once a new one is ready.
spareGpu: false

auth:
  # A Secret whose key "tokens" is the token file. Empty: the chart makes one, with one token.
  existingSecret: ""
  # The same for operators, who list and hold robots with pi0-ctl.
  operatorSecret: ""
tls:
  # A kubernetes.io/tls Secret.
  secret: ""
  # A Secret whose key "ca.crt" must have signed each robot's certificate.
  clientCaSecret: ""

# Also serve openpi's websocket protocol, on port 8000.
openpi: false

service:
  # LoadBalancer or NodePort lets in robots from outside the cluster.
  type: ClusterIP
  # Allow that without TLS.
  allowPlaintext: false
  annotations: {}

serviceAccount:
  annotations: {}  # for workload identity

autoscaling:
  # Needs pi0_robot_load in the custom metrics API.
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetLoadPercent: 60

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboards: true
  # What your Prometheus selects monitors and rules by.
  labels: {}

networkPolicy:
  enabled: false
  # NetworkPolicy peers. By default, robots in this namespace, and a Prometheus in any.
  robots:
    - podSelector: {}
  monitoring:
    - namespaceSelector: {}

podAnnotations: {}
runtimeClassName: ""
nodeSelector: {}
affinity: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
