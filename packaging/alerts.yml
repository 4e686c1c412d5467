# Alert rules for Prometheus, on the figures of metrics.textfile. Add this file to rule_files.
groups:
  - name: sstage
    rules:
      - alert: SstageResultsExpireSoon
        expr: sstage_kept_expiry_timestamp_seconds - time() < 24 * 3600
        labels:
          severity: critical
        annotations:
          summary: Results that never got home are deleted from {{ $labels.instance }} within a day.
          description: Run `sstage status` there to see whose they are, and `sstage fetch` to bring them home.

      - alert: SstageResultsNotGettingHome
        expr: sstage_results_pending{state="failing"} > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A running job on {{ $labels.instance }} cannot copy its saves out.
          description: Run `sstage status` there for the cause. A volume may be full or hung.

      - alert: SstageScratchUnusable
        expr: sstage_scratch_usable == 0
        labels:
          severity: critical
        annotations:
          summary: Jobs on {{ $labels.instance }} get no scratch.
          description: Run `sstage doctor` there.

      # The cache and the trash give way, so they count as room.
      - alert: SstageScratchNearlyFull
        expr: >
          sstage_scratch_free_bytes + sum without (use) (sstage_scratch_used_bytes{use=~"cache|trash"})
            < 0.1 * sstage_scratch_size_bytes
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Less than a tenth of scratch can be had on {{ $labels.instance }}.
          description: Run `sstage status` there to see who fills it.

      # A missing or closed source is its user's slip, and says nothing of the node.
      - alert: SstageCopiesFailing
        expr: sum without (cause, phase) (increase(sstage_failures_total{cause=~"no_space|stalled|killed"}[1h])) >= 3
        labels:
          severity: warning
        annotations:
          summary: Copies on {{ $labels.instance }} keep running out of room, stalling or being killed.
          description: Its syslog has the cause of each, under the name sstage.
