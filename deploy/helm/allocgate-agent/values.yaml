# Every value of the allocgate-reaper chart has the same name and meaning here.

# Required: the namespaces of the GameServers. Each gets a Role.
namespaces: []

## Certificates

# Both Secrets must be in the release's namespace. The defaults are those that Agones's chart makes in its own.
tls:
  # The Secret with the listener's `tls.crt` and `tls.key`. Empty: `extraVolumeMounts` provides `tlsDir`.
  existingSecret: allocator-tls
clientCA:
  # The Secret whose `*.crt` and `*.pem` keys are trusted. Empty: `extraVolumeMounts` provides `clientCaDir`.
  existingSecret: allocator-client-ca
# Where the listener's Secret is mounted.
tlsDir: /etc/allocgate/tls
# Where the Secret of trusted certificates is mounted.
clientCaDir: /etc/allocgate/client-ca

## Serving

service:
  # `LoadBalancer`, `ClusterIP` or `NodePort`. The gateways must reach it, and a load balancer must pass TCP through.
  serviceType: LoadBalancer
  # Only with `LoadBalancer`.
  loadBalancerIP: ""
  # CIDRs that may connect. Only with `LoadBalancer`.
  loadBalancerSourceRanges: []
  # Only with `LoadBalancer`.
  loadBalancerClass: ""
  # `Cluster` or `Local`. Not used with `ClusterIP`.
  externalTrafficPolicy: Cluster
  # Annotations of the Service, such as your cloud's load balancer settings.
  annotations: {}
  grpc:
    # The Service port. It carries REST too.
    port: 443
    # The port that the process listens on, which is its `--grpc-port`.
    targetPort: 8443
    # Only with `NodePort`. 0: Kubernetes chooses.
    nodePort: 0
# Calls in flight on one replica; more are refused at once.
maxInFlight: 10000
# Callers' connections on one replica; more are closed.
maxConnections: 20000
# Callers reconnect after about this long, so that new replicas get traffic. `0s`: never.
maxConnectionAge: 30m
# How long a terminating pod keeps serving, while load balancers take it out. The pod's grace period follows from it.
readinessShutdownDuration: 15s
# `error`, `warn`, `info` or `debug`.
logLevel: info
# Probes and metrics.
adminPort: 8080
# The IP address of both ports.
bindAddress: all

## Reaping

# Where games keep their players, as `counter:NAME` or `list:NAME`, or a list of those.
# `ignore` goes by the label alone. Empty: the agent does not reap, and may not delete.
players: ""
# From first seeing a server orphaned and unused to deleting it.
grace: 2m
# Also delete a stamped, Allocated server that no player has joined for this long.
unjoinedAfter: never
# For each replica.
deletionsPerSecond: 20
# Log what would be deleted, and change nothing.
dryRun: false

## Objects

# A parent chart may also set `global`, which has no effect, and `enabled`: false installs nothing.
# `enabled` has no default, because Helm would let one overrule the parent's tags and later conditions.

# The name of the objects. Empty: the release's name, followed by `-agent` or the chart's alias.
fullnameOverride: ""
# Every replica allocates, and every replica reaps.
replicas: 2
pdb:
  # Create a PodDisruptionBudget.
  enabled: true
  # A number or a percentage.
  maxUnavailable: 1
# Empty: spread over zones and nodes where possible.
topologySpreadConstraints: []
image:
  # Where you pushed the image built from the Dockerfile.
  repository: allocgate
  # Empty: the chart's `appVersion`.
  tag: ""
  # `sha256:...`; wins over the tag.
  digest: ""
  # `Always`, `IfNotPresent` or `Never`.
  pullPolicy: IfNotPresent
  # Names of Secrets with registry credentials.
  pullSecrets: []
podMonitor:
  # Create a PodMonitor for the Prometheus Operator.
  enabled: false
  # Its labels.
  labels: {}
prometheusRule:
  # Create a PrometheusRule with the alerts of files/rules.yaml, and with `players` those of files/reaper-rules.yaml.
  enabled: false
  # Its labels.
  labels: {}

# The rest go to the pod or its container as they are.
resources:
  requests:
    cpu: 100m
    memory: 128Mi
annotations: {}
labels: {}
extraVolumes: []
extraVolumeMounts: []
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
