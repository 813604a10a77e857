# Prometheus rules for servers with --radix-cache-backend unified-cache --enable-metrics.
groups:
  - name: unified-cache
    rules:
      - record: instance:unified_cache_prompt_tokens:rate10m
        expr: |
          sum by (instance) (rate(sglang:unified_cache_hit_tokens_total[10m]))
          + sum by (instance) (rate(sglang:unified_cache_miss_tokens_total[10m]))

      - record: instance:unified_cache_hit_ratio:rate10m
        expr: |
          sum by (instance) (rate(sglang:unified_cache_hit_tokens_total[10m]))
          / (instance:unified_cache_prompt_tokens:rate10m > 0)

      # Below 100 prompt tokens a second, a share says little and costs little.
      - alert: UnifiedCachePoolTooSmall
        expr: |
          sum by (instance, reason) (
            rate(sglang:unified_cache_miss_tokens_total{reason=~".*_evicted"}[10m])
          )
          / on (instance) group_left () (instance:unified_cache_prompt_tokens:rate10m > 100)
          > 0.2
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of prompt tokens miss as {{ $labels.reason }}"
          description: The server's log names the flag to change, and `unified-cache plan` can size the pools.

      - alert: UnifiedCacheHitRateFell
        expr: |
          instance:unified_cache_hit_ratio:rate10m
          < (avg_over_time(instance:unified_cache_hit_ratio:rate10m[6h] offset 30m) > 0.1) / 2
          and instance:unified_cache_prompt_tokens:rate10m > 100
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The hit rate is {{ $value | humanizePercentage }}, under half of its usual level"
          description: If never_seen has risen, a client may have changed the start of its prompts. UNIFIED_CACHE_EXPLAIN=1 shows where.

      - alert: UnifiedCacheTenantCrowdedOut
        expr: |
          (
            sum by (instance, tenant) (
              rate(sglang:unified_cache_tenant_miss_tokens_total{reason=~".*_evicted"}[10m])
            )
            / (
              sum by (instance, tenant) (rate(sglang:unified_cache_tenant_hit_tokens_total[10m]))
              + sum by (instance, tenant) (rate(sglang:unified_cache_tenant_miss_tokens_total[10m]))
              > 10
            )
          ) > 0.2
          and
          sum by (instance, tenant) (sglang:unified_cache_tenant_resident_bytes{tier="device"})
          < on (instance) group_left ()
          max by (instance) (
            sum by (instance, tenant) (sglang:unified_cache_tenant_resident_bytes{tier="device"})
          ) / 4
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.tenant }} loses {{ $value | humanizePercentage }} of its prompt tokens to eviction"
          description: Another tenant holds over four times as much. UNIFIED_CACHE_TENANT_SHARE caps that.

      - alert: UnifiedCacheHintsIgnored
        expr: |
          sum by (instance, outcome) (
            rate(sglang:unified_cache_hints_total{outcome=~"refused|disabled|cut_short|malformed"}[10m])
          )
          / on (instance) group_left ()
          sum by (instance) (
            rate(sglang:unified_cache_hints_total{outcome!~"unknown|cut_short|lapsed"}[10m])
          )
          > 0.25
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "{{ $value | humanizePercentage }} of hints are {{ $labels.outcome }}"
          description: The log says what is wrong with malformed hints. For the others, shorten the lifetimes, or set or raise UNIFIED_CACHE_RETAIN_SHARE.

      - alert: UnifiedCacheStorageFailing
        expr: |
          sum by (instance, kind) (
            rate(sglang:unified_cache_storage_errors_total{kind=~"failed|timeout|skipped"}[5m])
          ) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Storage errors of kind {{ $labels.kind }}: {{ $value | humanize }} a second"
          description: The store is down or slow. Outputs are not affected, but hits are.

      - alert: UnifiedCacheStorageDamaged
        expr: |
          sum by (instance) (
            increase(sglang:unified_cache_storage_errors_total{kind="damaged"}[30m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: The store has returned damaged objects
          description: They were not used, and the next computation repairs them. Check the store's disks and network.
