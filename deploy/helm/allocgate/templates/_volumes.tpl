{{/*
The volumes, by the name of their folder under /etc/allocgate. Each is mounted
whole: the kubelet never updates a subPath mount.
*/}}
{{- define "allocgate.volumes" -}}
{{- $v := .Values -}}
{{- $name := include "allocgate.fullname" . -}}
{{- $secretNames := list $v.localAllocator.secretName -}}
{{- if ne (include "allocgate.tlsSource" .) "none" }}
tls:
  secret:
    secretName: {{ include "allocgate.tlsSecretName" . | quote }}
{{- end }}
{{- if eq (include "allocgate.clientCASource" .) "existing" }}
client-ca:
  secret:
    secretName: {{ include "allocgate.clientCASecretName" . | quote }}
{{- else if eq (include "allocgate.clientCASource" .) "chart" }}
client-ca:
  projected:
    sources:
      {{- /* Optional and always listed, so that adding or removing `clientCAs` restarts nothing. */}}
      - secret:
          name: {{ include "allocgate.clientCASecretName" . | quote }}
          optional: true
      {{- if $v.generateClientTLS }}
      - secret:
          name: {{ print $name "-client" | quote }}
          items:
            - key: tls.crt
              path: generated-client.crt
      {{- end }}
{{- end }}
{{- if eq $v.policies.source "files" }}
{{- $secretNames = concat $secretNames $v.policies.secretNames }}
policies:
  configMap:
    name: {{ $v.policies.existingConfigMap | default (print $name "-policies") | quote }}
{{- end }}
{{- if or $v.clients.rules $v.clients.existingConfigMap }}
clients:
  configMap:
    name: {{ $v.clients.existingConfigMap | default (print $name "-clients") | quote }}
{{- end }}
{{- if include "allocgate.hasQueues" . }}
queues:
  configMap:
    name: {{ $v.queues.existingConfigMap | default (print $name "-queues") | quote }}
{{- end }}
secrets:
{{- with $secretNames | compact | uniq }}
  projected:
    sources:
      {{- range $secret := . }}
      {{- /* Optional, so that a missing Secret takes out its own cluster and not the pod. */}}
      - secret:
          name: {{ quote $secret }}
          optional: true
          items:
            {{- range list "tls.crt" "tls.key" "ca.crt" }}
            - key: {{ . }}
              path: {{ $secret }}/{{ . }}
            {{- end }}
      {{- end }}
{{- else }}
  emptyDir: {}
{{- end }}
{{- end }}

{{/* Values that are reused from an earlier release have no `queues`. */}}
{{- define "allocgate.hasQueues" -}}
{{- if or (.Values.queues).rules (.Values.queues).existingConfigMap }}true{{ end }}
{{- end }}
