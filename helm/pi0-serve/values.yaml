# docs/deployment.md explains how these work together.

# Set either checkpoint or policies.

# One policy: a Hub id, a gs:// URL, demo, or a path on a volume. A change replaces the pods.
checkpoint: ""
# The name that robots may ask for it by; the release's if empty. It also tells them that a new
# checkpoint is an update of the same policy.
policyName: ""
# The openpi config that it was trained with.
config: ""
# Recipe fields to override, such as {control_hz: 30}.
recipe: {}

# Several policies by name, as in the server's policies file. A change restarts no pod.
policies: {}
#  fold:
#    checkpoint: lab/fold-v3
#    canary: {checkpoint: lab/fold-v4, share: 0.1}
#  pick:
#    checkpoint: /checkpoints/pick
#    recipe: {control_hz: 30}

# A PersistentVolumeClaim to mount read-only at /checkpoints.
checkpointClaim: ""
# The chart refuses a path that is on no volume. List here the folders that it cannot know of,
# such as those that a webhook mounts.
otherFolders: []
# More flags and environment variables for pi0-serve, such as HF_TOKEN from a Secret.
extraArgs: []
env: []
envFrom: []

image:
  repository: pi0-serve
  tag: ""  # the chart's appVersion
  digest: ""  # sha256:..., which then decides
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 1
# false serves from the CPU, which suits only the demo policy.
gpu: true
# The chart adds one nvidia.com/gpu, unless limits has a MIG slice or an nvidia.com/gpu.shared.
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
  port: 50051
  # 0 lets Kubernetes choose.
  nodePort: 0
  openpiNodePort: 0
  labels: {}
  annotations: {}
  # As in a Service's spec.
  externalTrafficPolicy: ""
  loadBalancerClass: ""
  loadBalancerIP: ""
  loadBalancerSourceRanges: []
  ipFamilyPolicy: ""
  ipFamilies: []

serviceAccount:
  # false uses the existing one that name gives.
  create: true
  name: ""
  annotations: {}  # for workload identity

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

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
  dashboardLabels: {}  # beside grafana_dashboard: "1"
  dashboardAnnotations: {}  # such as grafana_folder
  # What your Prometheus selects monitors and rules by.
  labels: {}

networkPolicy:
  enabled: false
  # NetworkPolicy peers. By default, robots in this namespace, and a Prometheus in any.
  robots:
    - podSelector: {}
  monitoring:
    - namespaceSelector: {}

nameOverride: ""
fullnameOverride: ""
commonLabels: {}  # on every object
deploymentAnnotations: {}
revisionHistoryLimit: 10
podLabels: {}
podAnnotations: {}

# Changes to the contexts in files/security.yaml, for the pod and for the server's container.
podSecurityContext: {}
securityContext: {}

extraVolumes: []
extraVolumeMounts: []
initContainers: []
extraContainers: []

# As in a pod's spec. A spread constraint with no labelSelector counts this release's pods.
imagePullSecrets: []
runtimeClassName: ""
priorityClassName: ""
schedulerName: ""
dnsPolicy: ""
dnsConfig: {}
hostAliases: []
topologySpreadConstraints: []
nodeSelector: {}
affinity: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
