{{- if include "allocgate-agent.enabled" . }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ include "allocgate-agent.metadata" . }}
{{- range .Values.namespaces }}
{{- /* Releases of one name in two namespaces must not share a role. */}}
{{- $name := printf "%s:%s" $.Release.Namespace (include "allocgate-agent.name" $) }}
{{- $metadata := merge (dict "name" $name "namespace" .) (include "allocgate-agent.metadata" $ | fromJson) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ toJson $metadata }}
rules:
  - apiGroups: [agones.dev]
    resources: [gameservers]
    verbs: [get, list, watch, patch{{ if $.Values.players }}, delete{{ end }}]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ toJson $metadata }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "allocgate-agent.name" $ | quote }}
    namespace: {{ quote $.Release.Namespace }}
{{- end }}
{{- end }}
