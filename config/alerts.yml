# Prometheus alert rules for devwatch. Add this file to `rule_files`, and scrape the nodes as job "devwatch".
groups:
  - name: devwatch memory
    rules:
      - alert: DevwatchPoolRunningOut
        expr: |
          devwatch_pool_time_left_seconds < 300
          and devwatch_pool_free_bytes / devwatch_pool_size_bytes < 0.25
        for: 15s
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.source }} on {{ $labels.instance }} runs out in {{ $value | humanizeDuration }}"

      # Not for GPUs: servers fill them on purpose.
      - alert: DevwatchMemoryLow
        expr: |
          devwatch_pool_free_bytes{source=~"host|shm"} / devwatch_pool_size_bytes < 0.05
          and devwatch_pool_free_bytes < 8 * 1024^3
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.source }} on {{ $labels.instance }} has {{ $value | humanizePercentage }} free"

      - alert: DevwatchJobEnded
        expr: increase(devwatch_actions_total{action=~"stop|kill", outcome="done"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "devwatch on {{ $labels.instance }} ended a job ({{ $labels.action }})"

      - alert: DevwatchActionFailed
        expr: |
          increase(devwatch_actions_total{action=~"checkpoint|stop|kill|command|notify", outcome=~"failed|timed_out"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.action }} on {{ $labels.instance }}: {{ $labels.outcome }}"

  - name: devwatch health
    rules:
      - alert: DevwatchDown
        expr: up{job="devwatch"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "devwatch on {{ $labels.instance }} does not answer, so its jobs may be unguarded"

      - alert: DevwatchSourceLost
        expr: devwatch_source_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.source }} on {{ $labels.instance }} cannot be read, so no rule fires on it"

      - alert: DevwatchConfigRejected
        expr: devwatch_config_applied == 0
        labels: { severity: warning }
        annotations:
          summary: "devwatch on {{ $labels.instance }} rejected its config, and would not start again with it"

      - alert: DevwatchSamplingLate
        expr: |
          rate(devwatch_loop_lag_seconds_sum[5m]) / rate(devwatch_loop_lag_seconds_count[5m]) > 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "samples on {{ $labels.instance }} are {{ $value | humanizeDuration }} late on average"
