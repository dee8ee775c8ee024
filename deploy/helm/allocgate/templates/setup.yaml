{{- /*
The Job that runs `allocgate setup` before each install, upgrade and rollback, with rights that
last only as long as it does. Argo CD runs these hooks in the PreSync phase of each sync.
`kubectl apply` knows no hooks, so there the Job runs after the other objects have been applied,
and then removes itself and its rights.
*/ -}}
{{- if include "allocgate.enabled" . }}
{{- $v := .Values }}
{{- $settings := $v.setupJob | default dict }}
{{- $fullname := include "allocgate.fullname" . }}
{{- $name := print $fullname "-setup" }}
{{- $secrets := dict }}
{{- if eq (include "allocgate.tlsSource" .) "generated" }}
{{- $secrets = dict "ca" (print $fullname "-ca") "tls" (include "allocgate.tlsSecretName" .) }}
{{- end }}
{{- if and (eq (include "allocgate.clientCASource" .) "chart") $v.generateClientTLS }}
{{- $_ := set $secrets "client" (print $fullname "-client") }}
{{- end }}
{{- if and (eq (include "allocgate.store" .) "valkey") (not $v.valkey.existingSecret) }}
{{- $_ := set $secrets "password" (include "allocgate.valkeyName" .) }}
{{- end }}
{{- /*
With `kubectl apply`, the Job of the apply that turns autoscaling on comes too late, so the Job of
each apply before it has to keep the replicas. Only an upgrade by Helm is known not to need that.
*/}}
{{- $isHelmUpgrade := and .Release.IsUpgrade (lookup "apps/v1" "Deployment" .Release.Namespace $fullname) }}
{{- $inAdvance := and $v.rbac.create (gt (int $v.replicas) 1) (not $isHelmUpgrade) }}
{{- $keepReplicas := and (dig "keepReplicas" true $v.autoscaling) (or $v.autoscaling.enabled $inAdvance) }}

{{- if or $secrets $keepReplicas }}
{{- $events := dict "helm.sh/hook" "pre-install,pre-upgrade,pre-rollback" }}
{{- $forRights := merge (dict "helm.sh/hook-weight" "-2" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed") $events }}
{{- $forJob := merge (dict "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" "helm.sh/hook-output-log-policy" "hook-failed") $events }}
{{- $labels := dict "app.kubernetes.io/component" "setup" }}
{{- $account := $settings.serviceAccountName | default $name }}
{{- $job := dict "root" . "labels" $labels "account" $account "secrets" $secrets "keepReplicas" $keepReplicas }}
{{- /*
A Job's pod cannot be edited, so `kubectl apply` needs another name for another spec. A changed
Deployment gets its own Job too, since an earlier one may still be there and would not run again.
*/}}
{{- $hash := print (include "allocgate.setupSpec" $job) (include (print .Template.BasePath "/deployment.yaml") .) | sha256sum | trunc 8 }}
{{- $jobName := printf "%s-setup-%s" ($fullname | trunc 48 | trimSuffix "-") $hash }}
{{- if not $settings.serviceAccountName }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "allocgate.metadata" (dict "root" . "name" $name "labels" $labels "annotations" $forRights) }}
{{- end }}
{{- if $v.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "allocgate.metadata" (dict "root" . "name" $name "labels" $labels "annotations" $forRights) }}
rules:
  {{- with $secrets }}
  # The Job creates a Secret by server-side apply, which resourceNames can limit.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ values . | sortAlpha | toJson }}
    verbs: [get, create, patch]
  {{- end }}
  {{- if $keepReplicas }}
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [{{ quote $fullname }}]
    verbs: [get, patch]
  {{- end }}
  # With these, a Job that kubectl made removes itself and its rights.
  - apiGroups: [batch]
    resources: [jobs]
    resourceNames: [{{ quote $jobName }}]
    verbs: [get, patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles]
    resourceNames: [{{ quote $name }}]
    verbs: [get, delete]
  # Some clusters let only those who may delete an object give it an owner.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: [{{ quote $name }}]
    verbs: [patch, delete]
  {{- if not $settings.serviceAccountName }}
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [{{ quote $name }}]
    verbs: [patch, delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "allocgate.metadata" (dict "root" . "name" $name "labels" $labels "annotations" $forRights) }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    name: {{ quote $account }}
    namespace: {{ quote .Release.Namespace }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
{{ include "allocgate.metadata" (dict "root" . "name" $jobName "labels" $labels "annotations" $forJob) }}
{{ include "allocgate.setupSpec" (set $job "name" $jobName) }}
{{- end }}
{{- end }}

{{- define "allocgate.setupSpec" -}}
{{- $root := .root -}}
{{- $v := $root.Values -}}
{{- $settings := $v.setupJob | default dict -}}
spec:
  backoffLimit: 2
  # An image that cannot be pulled is no failure to a Job, and would hold a sync for ever.
  activeDeadlineSeconds: 600
  # Removes a failed Job too, which no later one of another name would replace.
  ttlSecondsAfterFinished: 3600
  template:
    # The Job stays out of a mesh, because a sidecar that never exits would keep it from finishing.
    metadata:
      labels:
        {{- merge (include "allocgate.partLabels" (list $root "setup") | fromYaml) .labels ($settings.labels | default dict) (dict "sidecar.istio.io/inject" "false") | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict) ($settings.annotations | default dict) (dict "linkerd.io/inject" "disabled") | toYaml | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ quote .account }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      {{- include "allocgate.pullSecrets" $root | nindent 6 }}
      {{- include "allocgate.fields" (dict "securityContext" $v.podSecurityContext "nodeSelector" $v.nodeSelector "tolerations" $v.tolerations "affinity" (pick ($v.affinity | default dict) "nodeAffinity")) | nindent 6 }}
      containers:
        - name: setup
          image: {{ include "allocgate.image" $root | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          args:
            - setup
            - --namespace={{ $root.Release.Namespace }}
            {{- range $role, $secret := .secrets }}
            - --{{ $role }}-secret={{ $secret }}
            {{- end }}
            {{- if .secrets.tls }}
            - {{ include "allocgate.generatedNames" $root | print "--san=" | quote }}
            {{- end }}
            {{- if .keepReplicas }}
            - --keep-replicas={{ include "allocgate.fullname" $root }}
            {{- end }}
            {{- if $v.rbac.create }}
            - --job={{ .name }}
            - --job-role={{ include "allocgate.fullname" $root }}-setup
            {{- if not $settings.serviceAccountName }}
            - --job-account={{ .account }}
            {{- end }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "allocgate.fields" (dict "resources" $v.resources "securityContext" $v.securityContext) | nindent 10 }}
{{- end }}
