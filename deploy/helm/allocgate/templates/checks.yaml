{{- /* Refuses combinations of values; values.schema.json refuses single ones. Renders nothing. */ -}}
{{- if include "allocgate.enabled" . }}
{{- $v := .Values }}
{{- $listeners := include "allocgate.listeners" . | fromYaml }}
{{- if not $listeners }}
  {{- fail "service.http.enabled and service.grpc.enabled are both false" }}
{{- end }}
{{- range $protocol, $port := $listeners }}
  {{- if eq (int $port) (int $v.serviceMetrics.http.targetPort) }}
    {{- fail (printf "service.%s.targetPort is the admin port (serviceMetrics.http.targetPort), which must stay off the public Service" $protocol) }}
  {{- end }}
{{- end }}
{{- if has (include "allocgate.scalingPort" .) (append (values $listeners) (int $v.serviceMetrics.http.targetPort) | toStrings) }}
  {{- fail "scaling.targetPort must differ from the other ports that the process listens on" }}
{{- end }}
{{- if and (eq $v.service.clusterIP "None") (ne $v.service.serviceType "ClusterIP") }}
  {{- fail "service.clusterIP None needs service.serviceType ClusterIP" }}
{{- end }}
{{- $strategy := $v.updateStrategy | default dict }}
{{- if and (eq ($strategy.type | default "") "Recreate") $strategy.rollingUpdate }}
  {{- fail "updateStrategy.rollingUpdate cannot be set with type Recreate" }}
{{- end }}
{{- $rolling := $strategy.rollingUpdate | default dict }}
{{- $none := list "0" "0%" }}
{{- if and (has (toString $rolling.maxSurge) $none) (has (toString $rolling.maxUnavailable) $none) }}
  {{- fail "updateStrategy.rollingUpdate.maxSurge and maxUnavailable cannot both be 0" }}
{{- end }}
{{- if and $v.service.http.enabled $v.service.grpc.enabled (not (include "allocgate.onePort" .)) }}
  {{- if eq $v.service.http.portName $v.service.grpc.portName }}
    {{- fail "service.http.portName and service.grpc.portName must differ while the ports do" }}
  {{- end }}
  {{- if and (eq $v.service.serviceType "NodePort") $v.service.http.nodePort (eq (int $v.service.http.nodePort) (int $v.service.grpc.nodePort)) }}
    {{- fail "service.http.nodePort and service.grpc.nodePort must differ while the ports do" }}
  {{- end }}
{{- end }}
{{- $start := toDate "2006-01-02" "2000-01-01" }}
{{- if (mustDateModify $v.idempotency.ttl $start).After (mustDateModify "168h" $start) }}
  {{- fail "idempotency.ttl is above 168h" }}
{{- end }}
{{- $drain := include "allocgate.drainSeconds" . | int }}
{{- if and $v.terminationGracePeriodSeconds (le (int $v.terminationGracePeriodSeconds) $drain) }}
  {{- fail (printf "terminationGracePeriodSeconds must be above the drain, which can take %d s; 0 computes it" $drain) }}
{{- end }}
{{- if and (toString $v.pdb.minAvailable) (toString $v.pdb.maxUnavailable) }}
  {{- fail "set only one of pdb.minAvailable and pdb.maxUnavailable" }}
{{- end }}
{{- if and $v.autoscaling.enabled (gt (int $v.autoscaling.minReplicas) (int $v.autoscaling.maxReplicas)) }}
  {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- if ne (empty $v.tlsCert) (empty $v.tlsKey) }}
  {{- fail "set tlsCert and tlsKey together" }}
{{- end }}
{{- if gt (list $v.tls.existingSecret $v.tls.certManager.enabled $v.tlsCert | compact | len) 1 }}
  {{- fail "set only one of tls.existingSecret, tls.certManager.enabled and tlsCert" }}
{{- end }}
{{- if and $v.disableSecretCreation (or $v.tlsCert $v.clientCAs) }}
  {{- fail "tlsCert and clientCAs go into Secrets, which disableSecretCreation forbids" }}
{{- end }}
{{- if and $v.clientCA.existingSecret $v.clientCAs }}
  {{- fail "set only one of clientCA.existingSecret and clientCAs" }}
{{- end }}
{{- if and $v.policies.existingConfigMap $v.policies.files }}
  {{- fail "set only one of policies.existingConfigMap and policies.files" }}
{{- end }}
{{- if and (eq $v.policies.source "kubernetes") (or $v.policies.existingConfigMap $v.policies.files) }}
  {{- fail "policies.files and policies.existingConfigMap need policies.source files" }}
{{- end }}
{{- if and (eq $v.policies.source "files") $v.policies.namespaces }}
  {{- fail "policies.namespaces needs policies.source kubernetes" }}
{{- end }}
{{- if and (eq $v.policies.source "kubernetes") $v.rbac.create (not $v.policies.secretNames) (not $v.policies.anySecret) }}
  {{- fail "policies.source kubernetes needs policies.secretNames, the Secrets that your policies name; or set policies.anySecret=true to let the gateway read every Secret in the namespaces that it watches" }}
{{- end }}
{{- if and $v.policies.anySecret (or $v.policies.secretNames (ne $v.policies.source "kubernetes")) }}
  {{- fail "policies.anySecret needs policies.source kubernetes and no policies.secretNames" }}
{{- end }}
{{- $store := include "allocgate.store" . }}
{{- if and (eq $store "memory") (gt (int (ternary $v.autoscaling.maxReplicas $v.replicas $v.autoscaling.enabled)) 1) }}
  {{- $cure := ternary "set valkey.enabled=true" "upgrade with --reset-then-reuse-values in place of --reuse-values, which installs a Valkey" (hasKey $v "valkey") }}
  {{- fail (printf "several replicas need a shared store, or a retry that reaches another replica gets a second server: %s, name a Redis in idempotency.redis.existingSecret, or set replicas=1 without autoscaling" $cure) }}
{{- end }}
{{- if and (eq $store "valkey") $v.disableSecretCreation (not $v.valkey.existingSecret) }}
  {{- fail "Valkey's password goes into a Secret, which disableSecretCreation forbids: name your own, with the key `password`, in valkey.existingSecret, or name a Redis in idempotency.redis.existingSecret" }}
{{- end }}
{{- if and $v.idempotency.redis.caFile (ne $store "redis") }}
  {{- fail "idempotency.redis.caFile needs a rediss:// URL in idempotency.redis.existingSecret" }}
{{- end }}
{{- range $v.extraVolumes }}
  {{- if hasKey (include "allocgate.volumes" $ | fromYaml) .name }}
    {{- fail (printf "extraVolumes: the chart has a volume named %s; choose another name" .name) }}
  {{- end }}
{{- end }}
{{- if and $v.localAllocator.secretName (not $v.localAllocator.address) }}
  {{- fail "localAllocator.secretName needs localAllocator.address" }}
{{- end }}
{{- if and $v.clients.existingConfigMap $v.clients.rules }}
  {{- fail "set only one of clients.existingConfigMap and clients.rules" }}
{{- end }}
{{- if and ($v.queues).existingConfigMap ($v.queues).rules }}
  {{- fail "set only one of queues.existingConfigMap and queues.rules" }}
{{- end }}
{{- if and (or $v.clients.issuers $v.clients.files) (not $v.clients.rules) }}
  {{- fail "clients.issuers and clients.files need clients.rules" }}
{{- end }}
{{- if and $v.optionalMTLS (not (or $v.clients.rules $v.clients.existingConfigMap)) }}
  {{- fail "optionalMTLS needs clients.rules or clients.existingConfigMap" }}
{{- end }}
{{- if and $v.serviceMonitor.enabled (not $v.serviceMetrics.http.enabled) }}
  {{- fail "serviceMonitor.enabled needs serviceMetrics.http.enabled" }}
{{- end }}
{{- end }}
