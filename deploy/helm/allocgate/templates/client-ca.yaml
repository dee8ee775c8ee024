{{- /* The callers that the listener trusts. */ -}}
{{- if eq (include "allocgate.clientCASource" .) "chart" }}
{{- $trusted := dict }}
{{- range $file, $pem := .Values.clientCAs }}
{{- $_ := set $trusted $file (b64enc $pem) }}
{{- end }}

{{- if .Values.generateClientTLS }}
{{- $name := print (include "allocgate.fullname" .) "-client" }}
{{- $client := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $client }}
{{- $new := genSelfSignedCert "matchmaker" nil nil 3650 }}
{{- $client = dict "tls.crt" (b64enc $new.Cert) "tls.key" (b64enc $new.Key) }}
{{- end }}
{{- $_ := set $trusted "generated-client.crt" (get $client "tls.crt") }}
apiVersion: v1
kind: Secret
{{ include "allocgate.metadata" (dict "root" . "name" $name) }}
type: kubernetes.io/tls
data:
  {{- toYaml $client | nindent 2 }}
---
{{- end }}
apiVersion: v1
kind: Secret
{{ include "allocgate.metadata" (dict "root" . "name" (include "allocgate.clientCASecretName" .)) }}
data:
  {{- toYaml $trusted | nindent 2 }}
{{- end }}
