# A plain Prometheus rule file; the chart wraps it in a PrometheusRule.
# A gateway has the series about certificates too, so those rules keep only the pods that have a view.
groups:
  - name: allocgate-agent
    rules:
      - alert: AllocgateAgentViewStale
        expr: min by (namespace, job) (allocgate_agent_current) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An agent has no current view of the GameServers of {{ $labels.namespace }}."
          description: Its log has the cause. That replica is not ready meanwhile.
      - alert: AllocgateAgentAllViewsStale
        expr: max by (namespace, job) (allocgate_agent_current) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No agent has a current view of the GameServers of {{ $labels.namespace }}."
          description: Their logs have the cause. No replica is ready meanwhile.
      # It must hold for longer than its window, so that one failed write does not raise it.
      - alert: AllocgateAgentWritesFailing
        expr: sum by (namespace, job, result) (increase(allocgate_agent_writes_total{result=~"refused|unanswered"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent's writes to the API server keep ending {{ $labels.result }}."
          description: Its log has the cause.
      - alert: AllocgateAgentReloadFailed
        expr: min by (namespace, job, kind) (allocgate_config_valid and on (job, instance) allocgate_agent_current) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The agent refuses what is in its {{ $labels.kind }} folder."
          description: Its log has the cause. It goes on with what it had, but a new pod may not start.
      - record: name:allocgate_agent_certificate_expiry_timestamp_seconds:min
        expr: |
          min by (namespace, job, role, name) (
            allocgate_certificate_expiry_timestamp_seconds and on (job, instance) allocgate_agent_current)
      # A short-lived certificate is always near its end; one that was renewed within a day is fine.
      - alert: AllocgateAgentCertificateExpiring
        expr: |
          (name:allocgate_agent_certificate_expiry_timestamp_seconds:min - time() < 14 * 86400)
            and name:allocgate_agent_certificate_expiry_timestamp_seconds:min
              == name:allocgate_agent_certificate_expiry_timestamp_seconds:min offset 1d
        labels: {severity: warning}
        annotations:
          summary: "The agent's {{ $labels.role }} certificate {{ $labels.name }} ends within 14 days."
          description: Renew it in its Secret. The agent needs no restart.
      - alert: AllocgateAgentCertificateEnding
        expr: name:allocgate_agent_certificate_expiry_timestamp_seconds:min - time() < 600
        labels: {severity: critical}
        annotations:
          summary: "The agent's {{ $labels.role }} certificate {{ $labels.name }} has ended, or ends within 10 minutes."
          description: Renew it in its Secret. The agent needs no restart.
