# Where Agones's chart has a value under `agones.allocator`, it has the same name here.
# An unknown name, a wrong type or a contradiction stops `helm` with a message that names the value.
# Durations are written as in Go: `500ms`, `1m30s`.

# Replaces the chart's name in the names and labels of objects.
nameOverride: ""
# Replaces the prefix of all object names, written NAME below.
# Empty: the release's name, followed by `-allocgate` unless it contains that already.
fullnameOverride: ""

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

## Service

service:
  # Empty: NAME.
  name: ""
  # `LoadBalancer`, `ClusterIP` or `NodePort`.
  serviceType: LoadBalancer
  # A fixed address, or with `ClusterIP`, `None` for a headless Service.
  clusterIP: ""
  # Only with `LoadBalancer`. It is added to a generated certificate.
  loadBalancerIP: ""
  # CIDRs that may connect. Only with `LoadBalancer`.
  loadBalancerSourceRanges: []
  # Only with `LoadBalancer`.
  loadBalancerClass: ""
  # `Cluster` or `Local`. Not used with `ClusterIP`.
  externalTrafficPolicy: Cluster
  # `SingleStack`, `PreferDualStack` or `RequireDualStack`.
  ipFamilyPolicy: ""
  # `IPv4`, `IPv6` or both, in order.
  ipFamilies: []
  # Annotations of the Service, such as your cloud's load balancer settings.
  annotations: {}
  http:
    # Serve REST.
    enabled: true
    # Equal to `service.grpc.port`: one Service port, set up by the `http` values, serves both.
    port: 443
    # The name of the Service port.
    portName: https
    # The port that the process listens on.
    targetPort: 8443
    # Only with `NodePort`. 0: Kubernetes chooses.
    nodePort: 0
    # The Service port's `appProtocol`. Empty: `http2` with `disableTLS`, and else `tls` unless the port's name says as much.
    appProtocol: ""
    # The status when the clusters have no server. The gRPC code follows from it.
    unallocatedStatusCode: 429
    # The status when no cluster could be reached.
    unavailableStatusCode: 503
  grpc:
    # Serve gRPC.
    enabled: true
    # The Service port.
    port: 443
    # The name of the Service port.
    portName: grpc
    # The port that the process listens on.
    targetPort: 8443
    # Only with `NodePort`. 0: Kubernetes chooses.
    nodePort: 0
    # The Service port's `appProtocol`. Empty: as for `http`.
    appProtocol: ""

serviceMetrics:
  # A second Service, always ClusterIP, for metrics and the status page. Empty: NAME-metrics.
  name: ""
  # Annotations of that Service.
  annotations: {}
  http:
    # Create that Service.
    enabled: true
    # Its port.
    port: 8080
    # The name of its port.
    portName: http
    # The admin port of the process, which the probes use too.
    targetPort: 8080

scaling:
  # Serve the FleetAutoscaler webhook, and create the Service NAME-scaling for it.
  enabled: false
  # `LoadBalancer`, `ClusterIP` or `NodePort`. The game clusters must reach it.
  serviceType: LoadBalancer
  # Only with `LoadBalancer`. It is added to a generated certificate.
  loadBalancerIP: ""
  # CIDRs that may connect. Only with `LoadBalancer`.
  loadBalancerSourceRanges: []
  # Annotations of that Service.
  annotations: {}
  # Its port.
  port: 8444
  # The port that the process listens on.
  targetPort: 8444
  # Only with `NodePort`. 0: Kubernetes chooses.
  nodePort: 0

## Policies and callers

policies:
  # `files`: a ConfigMap. `kubernetes`: the GameServerAllocationPolicy objects in this cluster.
  source: files
  # With `files`: file names and their text, or a policy written as YAML in place of the text.
  files: {}
  # With `files`: your own ConfigMap, in place of `policies.files`.
  existingConfigMap: ""
  # With `kubernetes`: the namespaces to watch, each with a Role. Empty: all, with a ClusterRole.
  namespaces: []
  # The Secrets that policies name. With `files` they are mounted from the release's namespace. With `kubernetes` they are required, and RBAC is limited to them.
  secretNames: []
  # With `kubernetes`, in place of `secretNames`: let the gateway read every Secret in the namespaces that it watches.
  anySecret: false

localAllocator:
  # `host:port` of this cluster's own allocator: for policies with no endpoints, and requests with multi-cluster off.
  address: ""
  # The Secret, in the release's namespace, with the client certificate and CA for it.
  secretName: ""

clients:
  # The entries of the clients file. Empty: every trusted caller may do everything.
  rules: []
  # The clients file's token issuers.
  issuers: []
  # Files beside the clients file, by name, for an issuer's `jwksFile` or `caFile`.
  files: {}
  # Mount the pod's own token, to fetch this Kubernetes cluster's keys with.
  mountServiceAccountToken: false
  # Your own ConfigMap with the key `clients.yaml`, in place of `clients.rules`.
  existingConfigMap: ""

queues:
  # The entries of the queues file. Put label values in quotes, or Helm reads 1.10 as 1.1.
  rules: []
  # Your own ConfigMap with the key `queues.yaml`, in place of `queues.rules`.
  existingConfigMap: ""

## Certificates

tls:
  # Your own Secret with the listener's `tls.crt` and `tls.key`.
  existingSecret: ""
  # Names for a generated or cert-manager certificate. A generated one also gets the Service's own.
  dnsNames: []
  # Addresses for a generated or cert-manager certificate.
  ipAddresses: []
  certManager:
    # Have cert-manager issue the listener's certificate.
    enabled: false
    # The `issuerRef` of the Certificate: `name`, and optionally `kind` and `group`.
    issuerRef: {}
    # The certificate's lifetime. Empty: cert-manager's default.
    duration: ""
    # How long before its end it is renewed. Empty: cert-manager's default.
    renewBefore: ""
# The listener's certificate as PEM text.
tlsCert: ""
# Its key as PEM text.
tlsKey: ""
# When no other source is set, have the setup Job generate a CA and the listener's certificate.
generateTLS: true

clientCA:
  # Your own Secret whose `*.crt` and `*.pem` keys are the trusted CAs, in place of `clientCAs` and a generated caller.
  existingSecret: ""
# File names (`*.crt`, `*.pem`) and the PEM text of CAs, or of callers' self-signed certificates, to trust.
clientCAs: {}
# Have the setup Job generate one trusted caller's certificate into the Secret NAME-client.
generateClientTLS: true
# Create no Secret. Where no other source is set, use Agones's `allocator-tls` and `allocator-client-ca`. Valkey then needs `valkey.existingSecret`.
disableSecretCreation: false
# Let a caller bring a trusted certificate or a valid token.
optionalMTLS: false
# Ask callers for no certificate.
disableMTLS: false
# Listen in plaintext, as behind a service mesh. Calls to clusters still use TLS.
disableTLS: false
# The admin port's IP address. The kubelet's probes must reach it. Empty: every address.
adminBindAddress: ""

## Gateway

# `error`, `warn`, `info` or `debug`.
logLevel: info
# Log one line for each call.
accessLog: false
# The limit on connecting to a cluster, with the handshake.
connectTimeout: 2s
# The limit on one attempt.
remoteAllocationTimeout: 10s
# The limit on a whole call.
totalRemoteAllocationTimeout: 30s
# After an attempt that may have allocated: `failover` to the next cluster, or `fail`.
onUnknownOutcome: failover
# Stamp attempts, so that a server whose answer was lost can be found.
trackAttempts: true
# How long a cluster that had no server goes last. `0s`: never.
rememberEmpty: 1s
# The longest `allocgate-wait`, up to `10m`, which is also the default.
maxWait: ""
# Calls in flight on one replica; more are refused at once.
maxInFlight: 10000
# Callers' connections on one replica; more are closed.
maxConnections: 20000
# Callers reconnect after about this long, so that new replicas get traffic. `0s`: never.
maxConnectionAge: 30m
# How long a terminating pod keeps serving, while load balancers take it out.
readinessShutdownDuration: 15s

idempotency:
  # How long a key is remembered.
  ttl: 10m
  # How long a key holds a server that it never handed over. Empty: `ttl`.
  orphanAfter: ""
  # While Redis is down, serve keyed calls without the guarantee instead of refusing them.
  failOpen: false
  redis:
    # Your Secret with a `redis://` or `rediss://` URL. Empty: the chart's own Valkey.
    existingSecret: ""
    # The key of the URL in that Secret.
    key: url
    # The path of the CA of a `rediss://` server, mounted with `extraVolumes`. Empty: the system's roots.
    caFile: ""
    # Your Redis is one server with `appendfsync always`, so its restart need not leak servers. Implied for the chart's Valkey.
    durable: false

valkey:
  # Install a Valkey for the replicas to share, unless a Redis is named. With neither, only one replica is allowed.
  enabled: true
  # Its image, with a tag or a digest. `image.pullSecrets` applies to it too.
  image: docker.io/valkey/valkey:9.1.0-alpine
  # Your own Secret whose key `password` holds only letters, digits and `-._~`. Empty: the setup Job makes one.
  existingSecret: ""
  # When the keys fill this, new keyed calls are refused. No key is evicted.
  maxMemory: 256mb
  persistence:
    # Keep the keys on a PersistentVolumeClaim. Without one, they are lost whenever the pod is replaced.
    enabled: true
    # Empty: the cluster's default StorageClass. Set this where there is none.
    storageClass: ""
    # The size of the claim. Allow several times `maxMemory`.
    size: 2Gi
  # Create a NetworkPolicy that lets only the gateway's pods reach it.
  networkPolicy: true
  # More arguments for `valkey-server`. They win over the chart's. One about persistence or replication ends the implied `idempotency.redis.durable`.
  extraArgs: []
  # The container's `resources`. A memory limit should be twice `maxMemory`.
  resources:
    requests:
      cpu: 100m
      memory: 256Mi
  # The pod's `nodeSelector`. Empty: the gateway's.
  nodeSelector: {}
  # The pod's `tolerations`. Empty: the gateway's.
  tolerations: []
  # The pod's `affinity`. Empty: the gateway's `nodeAffinity`.
  affinity: {}
  # Annotations of the pod.
  annotations: {}
  # More labels for the pod.
  labels: {}

setupJob:
  # Your own ServiceAccount for the Job that makes the Secrets. It must exist before the install. Empty: the chart creates NAME-setup.
  serviceAccountName: ""
  # Annotations of the Job's pod.
  annotations: {}
  # More labels for the Job's pod.
  labels: {}

# More arguments for `allocgate serve`. They win over the values above.
extraArgs: []
# More environment variables, such as the `OTEL_` ones, written as in a container.
extraEnv: []
# Agones's name for `extraEnv`. Both lists apply.
env: []
# More volumes for the gateway's pods, such as a private CA, written as in a pod.
extraVolumes: []
# Where they are mounted, written as in a container.
extraVolumeMounts: []

## Pods

# Not used with autoscaling.
replicas: 3
# The Deployment's `strategy`, as given. Empty: a rolling update that stops no pod before its replacement is ready.
updateStrategy: {}
# Must be longer than the drain. 0: the drain plus 5 s.
terminationGracePeriodSeconds: 0

autoscaling:
  # Create a HorizontalPodAutoscaler.
  enabled: false
  # The fewest replicas.
  minReplicas: 3
  # The most replicas.
  maxReplicas: 10
  # The CPU use to aim for, as a percentage of the request.
  targetCPUUtilizationPercentage: 70
  # The autoscaler's `behavior`.
  behavior: {}
  # Have the setup Job keep the number of pods when autoscaling is turned on in a running release. For that, it may patch the Deployment.
  keepReplicas: true

pdb:
  # Create a PodDisruptionBudget.
  enabled: true
  # A number or a percentage. Set this or `pdb.maxUnavailable`.
  minAvailable: ""
  # A number or a percentage. With neither set: 1.
  maxUnavailable: ""

# The container's `resources`.
resources:
  requests:
    cpu: 250m
    memory: 128Mi
# Empty: spread over zones and nodes where possible.
topologySpreadConstraints: []
# The pods' `nodeSelector`.
nodeSelector: {}
# The pods' `tolerations`.
tolerations: []
# The pods' `affinity`.
affinity: {}
# The pods' `priorityClassName`.
priorityClassName: ""
# Annotations of the pods.
annotations: {}
# More labels for the pods.
labels: {}

healthCheck:
  # Liveness probe: seconds before the first.
  initialDelaySeconds: 3
  # Seconds between probes.
  periodSeconds: 3
  # Failures before a restart.
  failureThreshold: 3
  # Seconds to wait for an answer.
  timeoutSeconds: 1

readiness:
  # Readiness probe: seconds before the first.
  initialDelaySeconds: 3
  # Seconds between probes.
  periodSeconds: 3
  # Failures before the pod leaves the Service.
  failureThreshold: 3
  # Seconds to wait for an answer.
  timeoutSeconds: 1

## Security

# The pods' `securityContext`, also for Valkey and the setup Job.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
# The containers' `securityContext`, also for Valkey and the setup Job.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

serviceAccount:
  # Create the ServiceAccount. Its token is mounted only with the `kubernetes` source.
  create: true
  # Empty: NAME.
  name: ""
  # Annotations of the ServiceAccount.
  annotations: {}

rbac:
  # Create the roles and bindings of the setup Job and of the `kubernetes` source.
  create: true

networkPolicy:
  # Create a NetworkPolicy.
  enabled: false
  # Peers that may reach the allocation ports. Empty: anyone.
  callers: []
  # Peers that may reach the admin port, such as Prometheus. Empty: pods in the release's namespace.
  admin: []
  # Peers that may reach the scaling port. Empty: anyone.
  scaling: []
  # More ingress rules, such as those that a mesh needs.
  extraIngress: []
  # Egress rules. Empty: no limit. Otherwise allow DNS, the clusters, your own Redis and the API server.
  egress: []

## Monitoring

serviceMonitor:
  # Create a ServiceMonitor for the Prometheus Operator.
  enabled: false
  # The time between scrapes.
  interval: 30s
  # Labels by which your Prometheus selects it.
  labels: {}

prometheusRule:
  # Create a PrometheusRule with the recording rules and alerts.
  enabled: false
  # Labels by which your Prometheus selects it.
  labels: {}
  # Where you publish `docs/runbook.md`; each alert links to its entry.
  runbookUrl: ""

grafanaDashboard:
  # Create a ConfigMap with the dashboard.
  enabled: false
  # Labels by which Grafana's sidecar finds it.
  labels:
    grafana_dashboard: "1"

## For a parent chart

# `enabled`, if false, installs nothing. It has no default, because Helm would let one overrule the
# parent's tags and later conditions.

## Accepted with no effect

# `install` (if true), `apiServerQPS`, `apiServerQPSBurst`, `allocationBatchWaitTime` and `processor`
# configure Agones's own allocator. They are accepted so that an `agones.allocator` block can be pasted
# whole. So is Helm's `global`, so that this can be a subchart.
