{{/* The settings of `allocgate serve`. They are variables, not flags, so that extraArgs can override any. */}}
{{- define "allocgate.environment" -}}
{{- $v := .Values -}}
{{- $listeners := include "allocgate.listeners" . | fromYaml -}}
HTTP_PORT: "{{ $listeners.http | default -1 }}"
GRPC_PORT: "{{ $listeners.grpc | default -1 }}"
ADMIN_PORT: "{{ int $v.serviceMetrics.http.targetPort }}"
SCALING_PORT: "{{ include "allocgate.scalingPort" . }}"
HTTP_UNALLOCATED_STATUS_CODE: "{{ $v.service.http.unallocatedStatusCode }}"
HTTP_UNAVAILABLE_STATUS_CODE: "{{ $v.service.http.unavailableStatusCode }}"
ADMIN_BIND_ADDRESS: {{ $v.adminBindAddress | quote }}
OPTIONAL_MTLS: "{{ $v.optionalMTLS }}"
DISABLE_TLS: "{{ $v.disableTLS }}"
DISABLE_MTLS: "{{ $v.disableMTLS }}"
{{- if ne (include "allocgate.tlsSource" .) "none" }}
TLS_DIR: /etc/allocgate/tls
{{- end }}
{{- if ne (include "allocgate.clientCASource" .) "none" }}
CLIENT_CA_DIR: /etc/allocgate/client-ca
{{- end }}
SECRETS_DIR: /etc/allocgate/secrets
POLICY_SOURCE: {{ $v.policies.source }}
{{- if eq $v.policies.source "files" }}
POLICY_DIR: /etc/allocgate/policies
{{- end }}
KUBERNETES_NAMESPACES: {{ join "," $v.policies.namespaces | quote }}
LOCAL_ALLOCATOR: {{ $v.localAllocator.address | quote }}
LOCAL_ALLOCATOR_SECRET: {{ $v.localAllocator.secretName | quote }}
{{- if or $v.clients.rules $v.clients.existingConfigMap }}
CLIENTS_FILE: /etc/allocgate/clients/clients.yaml
{{- end }}
{{- if include "allocgate.hasQueues" . }}
QUEUES_FILE: /etc/allocgate/queues/queues.yaml
{{- end }}
LOG_LEVEL: {{ $v.logLevel | quote }}
ACCESS_LOG: "{{ $v.accessLog }}"
CONNECT_TIMEOUT: "{{ $v.connectTimeout }}"
REMOTE_ALLOCATION_TIMEOUT: "{{ $v.remoteAllocationTimeout }}"
TOTAL_REMOTE_ALLOCATION_TIMEOUT: "{{ $v.totalRemoteAllocationTimeout }}"
ON_UNKNOWN_OUTCOME: {{ $v.onUnknownOutcome }}
TRACK_ATTEMPTS: "{{ $v.trackAttempts }}"
REMEMBER_EMPTY: "{{ $v.rememberEmpty }}"
{{- with $v.maxWait }}
MAX_WAIT: "{{ . }}"
{{- end }}
MAX_IN_FLIGHT: "{{ int $v.maxInFlight }}"
MAX_CONNECTIONS: "{{ int $v.maxConnections }}"
MAX_CONNECTION_AGE: "{{ $v.maxConnectionAge }}"
READINESS_SHUTDOWN_DURATION: "{{ $v.readinessShutdownDuration }}"
{{- with $v.idempotency.redis.caFile }}
REDIS_CA_FILE: {{ quote . }}
{{- end }}
{{- if or $v.idempotency.redis.durable (include "allocgate.valkeyIsDurable" .) }}
REDIS_DURABLE: "true"
{{- end }}
IDEMPOTENCY_TTL: "{{ $v.idempotency.ttl }}"
ORPHAN_AFTER: "{{ $v.idempotency.orphanAfter }}"
IDEMPOTENCY_FAIL_OPEN: "{{ $v.idempotency.failOpen }}"
{{- end }}
