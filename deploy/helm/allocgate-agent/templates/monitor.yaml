{{- if and (include "allocgate-agent.enabled" .) .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ merge (include "allocgate-agent.metadata" . | fromJson) (pick .Values.podMonitor "labels") | toJson }}
spec:
  selector:
    matchLabels: {{ include "allocgate-agent.labels" . }}
  podMetricsEndpoints:
    # Keeps our `namespace` label, which is the GameServers' and not the pod's.
    - {port: admin, honorLabels: true}
{{- end }}
