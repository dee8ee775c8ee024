{{- if include "allocgate-reaper.enabled" . }}
{{- $v := .Values }}
{{- $players := join "," $v.players }}
{{- if and (eq $players "ignore") (ne $v.unjoinedAfter "never") }}
{{- fail "unjoinedAfter needs players to be counter:NAME or list:NAME" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{ include "allocgate-reaper.metadata" . }}
spec:
  replicas: {{ int $v.replicas }}
  # A new pod cannot know that nobody has joined a server from before its start. The old pod needs 15 s
  # to note that on the server.
  minReadySeconds: 20
  selector:
    matchLabels: {{ include "allocgate-reaper.labels" . }}
  template:
    metadata:
      labels: {{ merge (include "allocgate-reaper.labels" . | fromJson) ($v.labels | default dict) (dict "app.kubernetes.io/version" .Chart.AppVersion) | toJson }}
      annotations: {{ toJson $v.annotations }}
    spec:
      serviceAccountName: {{ include "allocgate-reaper.name" . | quote }}
      enableServiceLinks: false
      securityContext: {{ toJson $v.podSecurityContext }}
      {{- pick $v "nodeSelector" "tolerations" "affinity" "priorityClassName" | toYaml | nindent 6 }}
      imagePullSecrets:
        {{- range $v.image.pullSecrets }}
        - name: {{ quote . }}
        {{- else }} []
        {{- end }}
      containers:
        - name: reaper
          {{- with $v.image }}
          image: {{ print .repository (ternary ":" "@" (empty .digest)) (coalesce .digest .tag $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          args:
            - reap
            - --namespaces={{ join "," $v.namespaces | required "set namespaces to those of your GameServers" }}
            - {{ required "set players to counter:NAME, list:NAME or ignore" $players | print "--players=" | quote }}
            - --grace={{ $v.grace }}
            - --unjoined-after={{ $v.unjoinedAfter }}
            - --deletions-per-second={{ int $v.deletionsPerSecond }}
            - --dry-run={{ $v.dryRun }}
            - --log-level={{ $v.logLevel }}
            - --admin-port={{ int $v.adminPort }}
            - {{ print "--bind-address=" $v.bindAddress | quote }}
          ports:
            - name: admin
              containerPort: {{ int $v.adminPort }}
          livenessProbe:
            httpGet: {path: /live, port: admin}
          readinessProbe:
            httpGet: {path: /ready, port: admin}
          {{- pick $v "resources" "securityContext" | toYaml | nindent 10 }}
          {{- with $v.extraVolumeMounts }}
          volumeMounts: {{ toJson . }}
          {{- end }}
      {{- with $v.extraVolumes }}
      volumes: {{ toJson . }}
      {{- end }}
{{- end }}
