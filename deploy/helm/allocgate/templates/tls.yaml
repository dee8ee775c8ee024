{{- /* The listener's certificate. */ -}}
{{- $source := include "allocgate.tlsSource" . }}
{{- $secretName := include "allocgate.tlsSecretName" . }}
{{- $addresses := include "allocgate.addresses" . | fromJsonArray }}
{{- $serviceHosts := include "allocgate.serviceHosts" . | fromJsonArray }}

{{- if eq $source "inline" }}
apiVersion: v1
kind: Secret
{{ include "allocgate.metadata" (dict "root" . "name" $secretName) }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc .Values.tlsCert }}
  tls.key: {{ b64enc .Values.tlsKey }}

{{- else if eq $source "cert-manager" }}
{{- $settings := .Values.tls.certManager }}
{{- $_ := required "tls.certManager.issuerRef.name is needed" $settings.issuerRef.name }}
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "allocgate.metadata" (dict "root" .) }}
spec:
  secretName: {{ quote $secretName }}
  issuerRef: {{ toJson $settings.issuerRef }}
  {{- /* A public issuer refuses the Service's own names, so they are only the default. */}}
  dnsNames: {{ .Values.tls.dnsNames | default $serviceHosts | toJson }}
  {{- with .Values.tls.ipAddresses }}
  ipAddresses: {{ toJson . }}
  {{- end }}
  usages: [digital signature, key encipherment, server auth]
  {{- with $settings.duration }}
  duration: {{ . }}
  {{- end }}
  {{- with $settings.renewBefore }}
  renewBefore: {{ . }}
  {{- end }}

{{- else if eq $source "generated" }}
{{- /* The CA outlives the certificate, so that callers still trust one reissued for new names. */}}
{{- $caName := print (include "allocgate.fullname" .) "-ca" }}
{{- $ca := (lookup "v1" "Secret" .Release.Namespace $caName).data }}
{{- if not $ca }}
{{- $new := genCA $caName 3650 }}
{{- $ca = dict "tls.crt" (b64enc $new.Cert) "tls.key" (b64enc $new.Key) }}
{{- end }}
{{- $hosts := concat $serviceHosts .Values.tls.dnsNames | uniq }}
{{- $issuedFor := concat $hosts $addresses | sortAlpha | join "," }}
{{- $stored := lookup "v1" "Secret" .Release.Namespace $secretName }}
{{- $data := $stored.data }}
{{- $sameNames := eq (dig "metadata" "annotations" "allocgate.dev/issued-for" "" $stored) $issuedFor }}
{{- $sameCA := eq (dig "data" "ca.crt" "" $stored) (get $ca "tls.crt") }}
{{- if not (and $sameNames $sameCA) }}
{{- $new := genSignedCert (first $hosts) $addresses $hosts 3650 (buildCustomCert (get $ca "tls.crt") (get $ca "tls.key")) }}
{{- $data = dict "tls.crt" (b64enc $new.Cert) "tls.key" (b64enc $new.Key) "ca.crt" (get $ca "tls.crt") }}
{{- end }}
apiVersion: v1
kind: Secret
{{ include "allocgate.metadata" (dict "root" . "name" $caName) }}
type: kubernetes.io/tls
data:
  {{- toYaml $ca | nindent 2 }}
---
apiVersion: v1
kind: Secret
{{ include "allocgate.metadata" (dict "root" . "name" $secretName "annotations" (dict "allocgate.dev/issued-for" $issuedFor)) }}
type: kubernetes.io/tls
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
