{{- if include "allocgate.enabled" . }}
{{- if and (eq .Values.policies.source "files") (not .Values.policies.existingConfigMap) }}
---
apiVersion: v1
kind: ConfigMap
{{ include "allocgate.metadata" (dict "root" . "suffix" "-policies") }}
{{- with .Values.policies.files }}
data:
  {{- range $file, $content := . }}
  {{- dict $file (ternary $content (toYaml $content) (kindIs "string" $content)) | toYaml | nindent 2 }}
  {{- end }}
{{- end }}
{{- end }}
{{- with (.Values.queues).rules }}
---
apiVersion: v1
kind: ConfigMap
{{ include "allocgate.metadata" (dict "root" $ "suffix" "-queues") }}
data:
  queues.yaml: |
    {{- dict "queues" . | toYaml | nindent 4 }}
{{- end }}
{{- with .Values.clients.rules }}
---
apiVersion: v1
kind: ConfigMap
{{ include "allocgate.metadata" (dict "root" $ "suffix" "-clients") }}
data:
  clients.yaml: |
    {{- with $.Values.clients.issuers }}
    {{- dict "issuers" . | toYaml | nindent 4 }}
    {{- end }}
    {{- dict "clients" . | toYaml | nindent 4 }}
  {{- with $.Values.clients.files }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
{{- end }}
