{{- if include "allocgate-agent.enabled" . }}
{{- $service := .Values.service }}
{{- $type := $service.serviceType }}
apiVersion: v1
kind: Service
metadata: {{ merge (include "allocgate-agent.metadata" . | fromJson) (pick $service "annotations") | toJson }}
spec:
  type: {{ $type }}
  {{- if ne $type "ClusterIP" }}
  externalTrafficPolicy: {{ $service.externalTrafficPolicy }}
  {{- end }}
  {{- range $field, $value := pick $service "loadBalancerIP" "loadBalancerSourceRanges" "loadBalancerClass" }}
  {{- if and $value (eq $type "LoadBalancer") }}
  {{ $field }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  selector: {{ include "allocgate-agent.labels" . }}
  ports:
    - name: grpc
      protocol: TCP
      {{- /* Without this, Istio takes a port named `grpc` for plaintext. */}}
      appProtocol: tls
      port: {{ int $service.grpc.port }}
      targetPort: grpc
      {{- if and (eq $type "NodePort") $service.grpc.nodePort }}
      nodePort: {{ int $service.grpc.nodePort }}
      {{- end }}
{{- end }}
