{{/* A parent chart shares one set of template names with all its subcharts, so these carry the chart's whole name. */}}

{{/* Empty when `enabled` is false. */}}
{{- define "allocgate-agent.enabled" -}}
{{ if ne (toString .Values.enabled) "false" }}true{{ end }}
{{- end }}

{{/* Under an alias, .Chart.Name is the alias, which keeps two agents of one release apart. */}}
{{- define "allocgate-agent.name" -}}
{{- $name := .Chart.Name | lower | replace "_" "-" | trimPrefix "allocgate-" -}}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{ .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Also the selector, so nothing here may change with an upgrade. */}}
{{- define "allocgate-agent.labels" -}}
{{ dict "app.kubernetes.io/name" .Chart.Name "app.kubernetes.io/instance" .Release.Name | toJson }}
{{- end }}

{{- define "allocgate-agent.metadata" -}}
{{ dict "name" (include "allocgate-agent.name" .) "namespace" .Release.Namespace "labels" (include "allocgate-agent.labels" . | fromJson) | toJson }}
{{- end }}
