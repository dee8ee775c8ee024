# A plain Prometheus rule file; the chart wraps it in a PrometheusRule.
# Everything is summed over replicas and kept apart by `namespace` and `job`.
groups:
  - name: allocgate
    rules:
      - record: cluster:allocgate_attempts:rate5m
        expr: sum by (namespace, job, cluster) (rate(allocgate_attempts_total[5m]))

      # The ratios have no value for a cluster that got no attempts.
      - record: cluster:allocgate_attempts_allocated:ratio_rate5m
        expr: |
          sum by (namespace, job, cluster) (rate(allocgate_attempts_total{outcome="allocated"}[5m]))
            / (cluster:allocgate_attempts:rate5m > 0)

      - record: cluster:allocgate_attempts_failed:ratio_rate5m
        expr: |
          sum by (namespace, job, cluster) (rate(allocgate_attempts_total{outcome=~"unreachable|unknown"}[5m]))
            / (cluster:allocgate_attempts:rate5m > 0)

      - record: job:allocgate_unallocated:ratio_rate5m
        expr: |
          sum by (namespace, job) (rate(allocgate_unallocated_total[5m]))
            / (sum by (namespace, job) (rate(allocgate_requests_total[5m])) > 0)

      - record: name:allocgate_certificate_expiry_timestamp_seconds:min
        expr: min by (namespace, job, role, name) (allocgate_certificate_expiry_timestamp_seconds)

      # A cluster is drained so that it can be switched off.
      - alert: AllocgateClusterDown
        expr: |-
          avg by (namespace, job, cluster) (allocgate_cluster_up) <= 0.5
            unless min by (namespace, job, cluster) (allocgate_cluster_drained) == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Cluster {{ $labels.cluster }} is down for at least half of the replicas.
          runbook_url: docs/runbook.md#allocgateclusterdown

      - alert: AllocgateAllClustersDown
        expr: max by (namespace, job) (allocgate_cluster_up) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No cluster can be reached.
          runbook_url: docs/runbook.md#allocgateallclustersdown

      # Not by gRPC code: that depends on the configured unallocated status.
      - alert: AllocgateNoCapacity
        expr: job:allocgate_unallocated:ratio_rate5m > 0.05
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls find no free game server."
          runbook_url: docs/runbook.md#allocgatenocapacity

      # Every replica has these series, so they are not summed.
      - alert: AllocgateFleetAtMaximum
        expr: |
          max by (namespace, job, cluster, fleet_namespace, fleet) (
            allocgate_fleet_waiting > 0 and allocgate_fleet_target >= allocgate_fleet_max)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Fleet {{ $labels.fleet }} in cluster {{ $labels.cluster }} is at its maximum, and calls are waiting.
          runbook_url: docs/runbook.md#allocgatefleetatmaximum

      - alert: AllocgateFleetStoppedReporting
        expr: |
          max by (namespace, job, cluster, fleet_namespace, fleet) (allocgate_fleet_reporting) == 0
            and min by (namespace, job, cluster, fleet_namespace, fleet) (allocgate_fleet_max) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Fleet {{ $labels.fleet }} in cluster {{ $labels.cluster }} has stopped calling the scaling webhook.
          runbook_url: docs/runbook.md#allocgatefleetstoppedreporting

      # A fleet that is refused from its first review on has no series for the alert above.
      - alert: AllocgateReviewsRefused
        expr: sum by (namespace, job, status) (increase(allocgate_scaling_reviews_total{status!="200"}[2m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The scaling webhook keeps refusing reviews ({{ $labels.status }}).
          runbook_url: docs/runbook.md#allocgatereviewsrefused

      # It must hold for longer than its window, so that one stray call does not raise it.
      - alert: AllocgateDemandUnmatched
        expr: sum by (namespace, job) (increase(allocgate_scaling_unmatched_calls_total[5m])) > 0
        for: 6m
        labels:
          severity: warning
        annotations:
          summary: Calls keep finding no server, and no fleet that the gateway scales meets their selectors.
          runbook_url: docs/runbook.md#allocgatedemandunmatched

      # A fleet that starts from zero falls back too, but not for this long.
      - alert: AllocgateVersionNotServing
        expr: |
          sum by (namespace, job, queue, version) (rate(allocgate_queue_calls_total{version!="", outcome=~"fell_back|no_server"}[5m]))
            > sum by (namespace, job, queue, version) (rate(allocgate_queue_calls_total{outcome="allocated"}[5m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Most calls that draw {{ $labels.version }} in queue {{ $labels.queue }} get no server of that version.
          runbook_url: docs/runbook.md#allocgateversionnotserving

      - alert: AllocgateConfigRefused
        expr: min by (namespace, job, kind) (allocgate_config_valid) == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.kind }} configuration is refused.
          runbook_url: docs/runbook.md#allocgateconfigrefused

      - alert: AllocgateIssuerDown
        expr: min by (namespace, job, issuer) (allocgate_issuer_up) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The keys of token issuer {{ $labels.issuer }} cannot be fetched.
          runbook_url: docs/runbook.md#allocgateissuerdown

      # A short-lived certificate is always near its end; one that was renewed within a day is fine.
      - alert: AllocgateCertificateExpiring
        expr: |
          (name:allocgate_certificate_expiry_timestamp_seconds:min - time() < 14 * 86400)
            and name:allocgate_certificate_expiry_timestamp_seconds:min
              == name:allocgate_certificate_expiry_timestamp_seconds:min offset 1d
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.role }} certificate {{ $labels.name }} ends within 14 days.
          runbook_url: docs/runbook.md#allocgatecertificateexpiring

      - alert: AllocgateCertificateEnding
        expr: name:allocgate_certificate_expiry_timestamp_seconds:min - time() < 600
        labels:
          severity: critical
        annotations:
          summary: The {{ $labels.role }} certificate {{ $labels.name }} has ended, or ends within 10 minutes.
          runbook_url: docs/runbook.md#allocgatecertificateending

      - alert: AllocgateKeyStoreDown
        expr: min by (namespace, job) (allocgate_idempotency_store_up) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Redis does not answer.
          runbook_url: docs/runbook.md#allocgatekeystoredown

      - alert: AllocgateKeyStoreFull
        expr: max by (namespace, job) (allocgate_idempotency_store_full) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The idempotency store is full, and refuses new keys.
          runbook_url: docs/runbook.md#allocgatekeystorefull

      - alert: AllocgateRedisMayEvict
        expr: max by (namespace, job) (allocgate_idempotency_store_evicts) == 1
        labels:
          severity: critical
        annotations:
          summary: Redis's maxmemory-policy lets it evict idempotency keys.
          runbook_url: docs/runbook.md#allocgateredismayevict

      - alert: AllocgateRecoveriesAbandoned
        expr: sum by (namespace, job, cluster) (increase(allocgate_unknown_outcomes_total{result="abandoned"}[30m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Game servers may have leaked in cluster {{ $labels.cluster }}.
          runbook_url: docs/runbook.md#allocgaterecoveriesabandoned
