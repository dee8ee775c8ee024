{{- if and (include "allocgate-agent.enabled" .) .Values.prometheusRule.enabled }}
{{- $groups := (.Files.Get "files/rules.yaml" | fromYaml).groups }}
{{- if .Values.players }}
{{- /* That file is a link to the reaper's chart. `helm package` puts the text in its place. */}}
{{- $groups = concat $groups (.Files.Get "files/reaper-rules.yaml" | fromYaml).groups }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ merge (include "allocgate-agent.metadata" . | fromJson) (pick .Values.prometheusRule "labels") | toJson }}
spec:
  groups: {{ toJson $groups }}
{{- end }}
