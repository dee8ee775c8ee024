{{- if include "allocgate.enabled" . }}
{{- $v := .Values }}
{{- $strategy := $v.updateStrategy | default dict }}
{{- $listeners := include "allocgate.listeners" . | fromYaml }}
{{- $volumes := include "allocgate.volumes" . | fromYaml }}
{{- $selector := include "allocgate.selectorLabels" . | fromYaml }}
{{- $environment := include "allocgate.environment" . | fromYaml }}
{{- $extraEnv := concat ($v.env | default list) ($v.extraEnv | default list) }}
{{- range $extraEnv }}
{{- $environment = omit $environment .name }}
{{- end }}
{{- /* Argo CD compares no hooks, so it needs this annotation to see that new names call for a sync. */}}
{{- $annotations := dict }}
{{- if eq (include "allocgate.tlsSource" .) "generated" }}
{{- $annotations = dict "allocgate.dev/certificate-names" (include "allocgate.generatedNames" .) }}
{{- end }}
{{- /* A mesh's sidecar must be up before the gateway's first connection, and stay until the drain has ended. */}}
{{- $drain := include "allocgate.drainSeconds" . }}
{{- $forMeshes := dict
  "proxy.istio.io/config" (dict "holdApplicationUntilProxyStarts" true "terminationDrainDuration" (print $drain "s") | toJson)
  "config.alpha.linkerd.io/proxy-wait-before-exit-seconds" $drain
}}
apiVersion: apps/v1
kind: Deployment
{{ include "allocgate.metadata" (dict "root" . "annotations" $annotations) }}
spec:
  {{- if not $v.autoscaling.enabled }}
  replicas: {{ int $v.replicas }}
  {{- else }}
  {{- /*
  When Helm applies client-side, as Helm 3 does, it removes a field that has left its manifest, and
  no hook can stop that. kubectl removes it before any hook has run, also server-side. So for those
  two the manifest states the running number. A plain render has no cluster to look in, and states none.
  */}}
  {{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "allocgate.fullname" .) }}
  {{- $jobKeepsIt := false }}
  {{- $isFromHelm := hasKey (.metadata.annotations | default dict) "meta.helm.sh/release-name" }}
  {{- range .metadata.managedFields }}
  {{- if and $isFromHelm (eq .operation "Apply") }}{{ $jobKeepsIt = true }}{{ end }}
  {{- end }}
  {{- if not $jobKeepsIt }}
  replicas: {{ int .spec.replicas }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- if eq ($strategy.type | default "") "Recreate" }}
  strategy:
    type: Recreate
  {{- else if $strategy }}
  {{- /* Kubernetes's own defaults are spelt out: Helm cannot remove a field it never set, and Recreate forbids these. */}}
  {{- $given := $strategy.rollingUpdate | default dict }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ dig "maxSurge" "25%" $given }}
      maxUnavailable: {{ dig "maxUnavailable" "25%" $given }}
  {{- else }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 0
  # Lets load balancers take in a new pod before an old one stops.
  minReadySeconds: 10
  {{- end }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  # No checksum of policies or certificates here: they reload without a restart.
  template:
    metadata:
      labels:
        {{- merge (dict) $selector ($v.labels | default dict) (dict "app.kubernetes.io/version" .Chart.AppVersion) | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict) ($v.annotations | default dict) $forMeshes | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "allocgate.serviceAccountName" . | quote }}
      automountServiceAccountToken: {{ or (eq $v.policies.source "kubernetes") (not (empty $v.clients.mountServiceAccountToken)) }}
      # A Service named "admin" or "http" would inject ADMIN_PORT or HTTP_PORT, which are settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ int $v.terminationGracePeriodSeconds | default (add $drain 5) }}
      {{- include "allocgate.pullSecrets" . | nindent 6 }}
      {{- include "allocgate.fields" (merge (dict "securityContext" $v.podSecurityContext) (pick $v "nodeSelector" "tolerations" "affinity" "priorityClassName")) | nindent 6 }}
      topologySpreadConstraints:
        {{- with $v.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- toYaml $selector | nindent 14 }}
        {{- end }}
        {{- end }}
      containers:
        - name: allocgate
          image: {{ include "allocgate.image" . | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          args:
            {{- prepend ($v.extraArgs | default list) "serve" | toYaml | nindent 12 }}
          env:
            {{- range $name, $value := $environment }}
            {{- if $value }}
            - name: {{ $name }}
              value: {{ quote $value }}
            {{- end }}
            {{- end }}
            {{- with $v.idempotency.redis.existingSecret }}
            - name: IDEMPOTENCY_STORE
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: {{ quote $v.idempotency.redis.key }}
            {{- end }}
            {{- if eq (include "allocgate.store" .) "valkey" }}
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: {{ include "allocgate.valkeySecretName" . | quote }}
                  key: password
            - name: IDEMPOTENCY_STORE
              value: redis://:$(VALKEY_PASSWORD)@{{ include "allocgate.valkeyName" . }}.{{ .Release.Namespace }}.svc:6379
            {{- end }}
            {{- with $extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            {{- with $listeners.http }}
            - name: https
              containerPort: {{ . }}
            {{- end }}
            {{- if and $listeners.grpc (ne (int $listeners.grpc) (int $listeners.http)) }}
            - name: grpc
              containerPort: {{ $listeners.grpc }}
            {{- end }}
            {{- with include "allocgate.scalingPort" . }}
            - name: scaling
              containerPort: {{ . }}
            {{- end }}
            - name: admin
              containerPort: {{ int $v.serviceMetrics.http.targetPort }}
          # The first load may wait for the API server; until it ends, liveness is not judged.
          startupProbe:
            httpGet: {path: /live, port: admin}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /live, port: admin}
            {{- toYaml $v.healthCheck | nindent 12 }}
          readinessProbe:
            httpGet: {path: /ready, port: admin}
            {{- toYaml $v.readiness | nindent 12 }}
          {{- include "allocgate.fields" (pick $v "resources" "securityContext") | nindent 10 }}
          volumeMounts:
            {{- range $name, $_ := $volumes }}
            - name: {{ $name }}
              mountPath: /etc/allocgate/{{ $name }}
              readOnly: true
            {{- end }}
            {{- with $v.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- range $name, $source := $volumes }}
        - name: {{ $name }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
        {{- with $v.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
