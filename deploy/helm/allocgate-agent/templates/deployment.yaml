{{- if include "allocgate-agent.enabled" . }}
{{- $v := .Values }}
{{- $labels := include "allocgate-agent.labels" . }}
{{- $players := join "," $v.players }}
{{- if and (has $players (list "" "ignore")) (ne $v.unjoinedAfter "never") }}
{{- fail "unjoinedAfter needs players to be counter:NAME or list:NAME" }}
{{- end }}
{{- if eq (int $v.adminPort) (int $v.service.grpc.targetPort) }}
{{- fail "adminPort and service.grpc.targetPort must differ" }}
{{- end }}

{{- /* A mount with a subPath would never see a renewed certificate. */}}
{{- $volumes := list }}
{{- $mounts := list }}
{{- range list
  (dict "name" "allocgate-tls" "secret" $v.tls.existingSecret "folder" $v.tlsDir "value" "tls")
  (dict "name" "allocgate-client-ca" "secret" $v.clientCA.existingSecret "folder" $v.clientCaDir "value" "clientCA")
}}
{{- if .secret }}
{{- $volumes = append $volumes (dict "name" .name "secret" (dict "secretName" .secret)) }}
{{- $mounts = append $mounts (dict "name" .name "mountPath" .folder "readOnly" true) }}
{{- else if not $v.extraVolumeMounts }}
{{- fail (printf "set %s.existingSecret, or provide %s with extraVolumeMounts" .value .folder) }}
{{- end }}
{{- end }}

{{- /*
After readinessShutdownDuration, the agent gives its calls up to 20 s and their events 2 s.
The 999 ms round up. Helm parses a duration only to move a date.
*/}}
{{- $start := toDate "2006-01-02" "2000-01-01" }}
{{- $end := $start | mustDateModify (toString $v.readinessShutdownDuration) | mustDateModify "22s999ms" }}
{{- $drain := sub (unixEpoch $end) (unixEpoch $start) }}
{{- /* A mesh's sidecar must be up before the agent's first connection, and stay until the drain has ended. */}}
{{- $forMeshes := dict
  "proxy.istio.io/config" (dict "holdApplicationUntilProxyStarts" true "terminationDrainDuration" (print $drain "s") | toJson)
  "config.alpha.linkerd.io/proxy-wait-before-exit-seconds" (toString $drain)
}}
apiVersion: apps/v1
kind: Deployment
metadata: {{ include "allocgate-agent.metadata" . }}
spec:
  replicas: {{ int $v.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  # Lets load balancers take in a new pod before an old one stops.
  minReadySeconds: 10
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ merge (fromJson $labels) ($v.labels | default dict) (dict "app.kubernetes.io/version" .Chart.AppVersion) | toJson }}
      annotations: {{ merge (dict) ($v.annotations | default dict) $forMeshes | toJson }}
    spec:
      serviceAccountName: {{ include "allocgate-agent.name" . | quote }}
      # A Service named "admin" or "grpc" would inject ADMIN_PORT or GRPC_PORT, which are settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $drain 5 }}
      securityContext: {{ toJson $v.podSecurityContext }}
      {{- pick $v "nodeSelector" "tolerations" "affinity" "priorityClassName" | toYaml | nindent 6 }}
      topologySpreadConstraints:
        {{- with $v.topologySpreadConstraints }} {{ toJson . }}
        {{- else }}
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ $labels }}
        {{- end }}
        {{- end }}
      imagePullSecrets:
        {{- range $v.image.pullSecrets }}
        - name: {{ quote . }}
        {{- else }} []
        {{- end }}
      containers:
        - name: agent
          {{- with $v.image }}
          image: {{ print .repository (ternary ":" "@" (empty .digest)) (coalesce .digest .tag $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          args:
            - agent
            - --namespaces={{ join "," $v.namespaces | required "set namespaces to those of your GameServers" }}
            - --grpc-port={{ int $v.service.grpc.targetPort }}
            - --admin-port={{ int $v.adminPort }}
            - {{ print "--bind-address=" $v.bindAddress | quote }}
            - {{ print "--tls-dir=" $v.tlsDir | quote }}
            - {{ print "--client-ca-dir=" $v.clientCaDir | quote }}
            - --max-in-flight={{ int $v.maxInFlight }}
            - --max-connections={{ int $v.maxConnections }}
            - --max-connection-age={{ $v.maxConnectionAge }}
            - --readiness-shutdown-duration={{ $v.readinessShutdownDuration }}
            - --log-level={{ $v.logLevel }}
            {{- if $players }}
            - {{ print "--players=" $players | quote }}
            - --grace={{ $v.grace }}
            - --unjoined-after={{ $v.unjoinedAfter }}
            - --deletions-per-second={{ int $v.deletionsPerSecond }}
            - --dry-run={{ $v.dryRun }}
            {{- end }}
          ports:
            - name: grpc
              containerPort: {{ int $v.service.grpc.targetPort }}
            - name: admin
              containerPort: {{ int $v.adminPort }}
          livenessProbe:
            httpGet: {path: /live, port: admin}
          readinessProbe:
            httpGet: {path: /ready, port: admin}
            periodSeconds: 3
          {{- pick $v "resources" "securityContext" | toYaml | nindent 10 }}
          volumeMounts: {{ concat $mounts ($v.extraVolumeMounts | default list) | toJson }}
      volumes: {{ concat $volumes ($v.extraVolumes | default list) | toJson }}
{{- end }}
