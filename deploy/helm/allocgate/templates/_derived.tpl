{{/* What follows from the values. Each of these is needed by more than one template. */}}

{{/* Empty when `enabled` is false. */}}
{{- define "allocgate.enabled" -}}
{{ if ne (toString .Values.enabled) "false" }}true{{ end }}
{{- end }}

{{/* Takes a value of --idempotency-store. Like the process, it ignores letter case and outer spaces. An empty one names no Redis. */}}
{{- define "allocgate.storeAt" -}}
{{ ternary "memory" "redis" (has (. | default "" | toString | trim | lower) (list "" "memory")) }}
{{- end }}

{{/*
Where the keys are: redis, valkey or memory. extraArgs win over the environment, as in the process.
`helm upgrade --reuse-values` from an older chart has no `valkey`, or only what the upgrade sets in it.
*/}}
{{- define "allocgate.store" -}}
{{- $v := .Values -}}
{{- $store := ternary "valkey" "memory" (and (not (empty $v.valkey)) (ne (toString ($v.valkey).enabled) "false")) -}}
{{- if $v.idempotency.redis.existingSecret }}{{ $store = "redis" }}{{ end -}}
{{- range concat ($v.env | default list) ($v.extraEnv | default list) -}}
{{- if eq .name "IDEMPOTENCY_STORE" }}{{ $store = ternary (include "allocgate.storeAt" .value) "redis" (empty .valueFrom) }}{{ end -}}
{{- end -}}
{{- $previous := "" -}}
{{- range $v.extraArgs | default list | toStrings -}}
{{- if or (eq $previous "--idempotency-store") (hasPrefix "--idempotency-store=" .) -}}
{{- $store = include "allocgate.storeAt" (trimPrefix "--idempotency-store=" .) -}}
{{- end -}}
{{- $previous = . -}}
{{- end -}}
{{- if eq $store "valkey" -}}
{{- $given := $v.valkey -}}
{{- range $name, $value := dict "image" $given.image "maxMemory" $given.maxMemory "networkPolicy" $given.networkPolicy "persistence.enabled" ($given.persistence).enabled "persistence.size" ($given.persistence).size -}}
{{- if kindIs "invalid" $value -}}
{{- fail (printf "valkey.%s has no value; upgrade with --reset-then-reuse-values in place of --reuse-values, which leaves out the defaults of new values" $name) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{ $store }}
{{- end }}

{{/*
Not empty when the store is the chart's Valkey, and no argument may have changed how it writes.
It needs no claim for that: an emptyDir outlives a container, and a new pod starts with no records.
*/}}
{{- define "allocgate.valkeyIsDurable" -}}
{{- if eq (include "allocgate.store" .) "valkey" -}}
{{ if not (regexMatch "(?i)append|replicaof|slaveof|include" (toJson .Values.valkey.extraArgs)) }}true{{ end }}
{{- end -}}
{{- end }}

{{- define "allocgate.valkeySecretName" -}}
{{ .Values.valkey.existingSecret | default (include "allocgate.valkeyName" .) }}
{{- end }}

{{/* Valkey's port, and those to which Linkerd and Istio's ambient mode move a connection to it. */}}
{{- define "allocgate.valkeyPorts" -}}
[{port: 6379}, {port: 4143}, {port: 15008}]
{{- end }}

{{/* Not empty when one Service port carries both protocols. */}}
{{- define "allocgate.onePort" -}}
{{- with .Values.service -}}
{{ if and .http.enabled .grpc.enabled (eq (int .http.port) (int .grpc.port)) }}true{{ end }}
{{- end -}}
{{- end }}

{{/* The ports that the process listens on, by protocol. One Service port has one target, so gRPC follows REST there. */}}
{{- define "allocgate.listeners" -}}
{{- $service := .Values.service -}}
{{- if $service.http.enabled }}
http: {{ int $service.http.targetPort }}
{{- end }}
{{- if $service.grpc.enabled }}
grpc: {{ int (ternary $service.http $service.grpc (eq (include "allocgate.onePort" .) "true")).targetPort }}
{{- end }}
{{- end }}

{{/* The scaling port, or nothing. `helm upgrade --reuse-values` from an older chart has no `scaling`. */}}
{{- define "allocgate.scalingPort" -}}
{{- if (.Values.scaling).enabled }}{{ int .Values.scaling.targetPort }}{{ end -}}
{{- end }}

{{/* The longest time from SIGTERM to exit, in whole seconds. Helm parses a duration only to move a date. */}}
{{- define "allocgate.drainSeconds" -}}
{{- $start := toDate "2006-01-02" "2000-01-01" -}}
{{- $end := $start -}}
{{- range list .Values.readinessShutdownDuration .Values.totalRemoteAllocationTimeout .Values.remoteAllocationTimeout "5s" "999ms" -}}
{{- $end = mustDateModify (toString .) $end -}}
{{- end -}}
{{ sub (unixEpoch $end) (unixEpoch $start) }}
{{- end }}

{{/* Where the listener's certificate comes from: none, existing, cert-manager, inline or generated. */}}
{{- define "allocgate.tlsSource" -}}
{{- if .Values.disableTLS -}} none
{{- else if .Values.tls.existingSecret -}} existing
{{- else if .Values.tls.certManager.enabled -}} cert-manager
{{- else if .Values.disableSecretCreation -}} existing
{{- else if .Values.tlsCert -}} inline
{{- else if .Values.generateTLS -}} generated
{{- else -}}
{{ fail "generateTLS is false: set tls.existingSecret, tls.certManager.enabled, or tlsCert and tlsKey" }}
{{- end -}}
{{- end }}

{{/* An inline certificate has a Secret of its own, since Helm may not take over the one that the setup Job made. */}}
{{- define "allocgate.tlsSecretName" -}}
{{- if eq (include "allocgate.tlsSource" .) "existing" -}}
{{ .Values.tls.existingSecret | default "allocator-tls" }}
{{- else if eq (include "allocgate.tlsSource" .) "inline" -}}
{{ include "allocgate.fullname" . }}-tls-given
{{- else -}}
{{ include "allocgate.fullname" . }}-tls
{{- end -}}
{{- end }}

{{/* Where the trusted callers come from: none, existing or chart. */}}
{{- define "allocgate.clientCASource" -}}
{{- if or .Values.disableTLS .Values.disableMTLS -}} none
{{- else if or .Values.clientCA.existingSecret .Values.disableSecretCreation -}} existing
{{- else if or .Values.clientCAs .Values.generateClientTLS -}} chart
{{- else -}}
{{ fail "no caller would be trusted: set clientCAs, clientCA.existingSecret or generateClientTLS" }}
{{- end -}}
{{- end }}

{{- define "allocgate.clientCASecretName" -}}
{{- if eq (include "allocgate.clientCASource" .) "existing" -}}
{{ .Values.clientCA.existingSecret | default "allocator-client-ca" }}
{{- else -}}
{{ include "allocgate.fullname" . }}-callers
{{- end -}}
{{- end }}

{{/* The names under which the cluster's own pods reach the Services. */}}
{{- define "allocgate.serviceHosts" -}}
{{- $names := list (include "allocgate.serviceName" .) -}}
{{- if include "allocgate.scalingPort" . -}}
{{- $names = append $names (print (include "allocgate.fullname" .) "-scaling") -}}
{{- end -}}
{{- $hosts := list -}}
{{- range $name := $names -}}
{{- $qualified := printf "%s.%s" $name $.Release.Namespace -}}
{{- $hosts = concat $hosts (list $name $qualified (print $qualified ".svc") (print $qualified ".svc.cluster.local")) -}}
{{- end -}}
{{ toJson $hosts }}
{{- end }}

{{- define "allocgate.addresses" -}}
{{ concat .Values.tls.ipAddresses (list .Values.service.loadBalancerIP (.Values.scaling).loadBalancerIP) | compact | uniq | toJson }}
{{- end }}

{{/* The names and addresses in a generated certificate, with commas between them. */}}
{{- define "allocgate.generatedNames" -}}
{{ concat (include "allocgate.serviceHosts" . | fromJsonArray) .Values.tls.dnsNames (include "allocgate.addresses" . | fromJsonArray) | uniq | join "," }}
{{- end }}
