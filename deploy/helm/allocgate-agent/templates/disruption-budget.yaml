{{- if and (include "allocgate-agent.enabled" .) .Values.pdb.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ include "allocgate-agent.metadata" . }}
spec:
  maxUnavailable: {{ .Values.pdb.maxUnavailable }}
  selector:
    matchLabels: {{ include "allocgate-agent.labels" . }}
{{- end }}
