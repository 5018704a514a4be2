# Add this file to Prometheus's rule_files, or put its groups in a PrometheusRule.
# No rule pages: an engine whose cache fails is slower, but still right.
groups:
  - name: shmcache
    rules:
      - alert: ShmCacheDaemonDown
        expr: up == 0 and on (job, instance) max_over_time(shmcache_size_bytes[6h])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon at {{ $labels.instance }} does not answer.
          description: Engines go on using the pool, but without its tiers. Read the daemon's log.

      - alert: ShmCacheClientLeaksPins
        expr: >-
          min_over_time(shmcache_client_pins[10m]) > 0
          and on (job, instance) increase(shmcache_expired_pins_total[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The client {{ $labels.client }} at {{ $labels.instance }} leaks pins.
          description: The timeout frees them, but each holds memory until then. Fix the client.

      - alert: ShmCacheStoresRefused
        expr: >-
          rate(shmcache_refused_total{reason=~"full|busy"}[5m])
          > ignoring (reason) group_left 0.1 * rate(shmcache_stores_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The pool at {{ $labels.instance }} refuses stores as {{ $labels.reason }}.
          description: >-
            If full, too much is pinned or being written: see `shmcache stats`.
            If busy, a stopped client holds the writer lock: resume or kill it.

      - alert: ShmCachePoolTooSmall
        expr: >-
          rate(shmcache_recently_evicted_misses_total[1h])
          > 0.2 * sum without (operation) (rate(shmcache_misses_total[1h]))
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Over a fifth of the misses at {{ $labels.instance }} were evicted recently.
          description: Raise --size or add --disk. `shmcache replay` shows what each size gives.

      - alert: ShmCacheTierFailing
        expr: rate(shmcache_tier_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.tier }} tier at {{ $labels.instance }} keeps failing.
          description: Each failure is a miss. The daemon's log has the cause.

      - alert: ShmCacheTierBehind
        expr: >-
          rate(shmcache_tier_skipped_total[15m])
          > ignoring (tier) group_left 0.1 * rate(shmcache_stores_total[15m])
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The {{ $labels.tier }} tier at {{ $labels.instance }} skips many chunks.
          description: It is slower than the engines store. Give it a faster disk, link or more CPU.

      - alert: ShmCacheNotRegisteredWithCuda
        expr: shmcache_client_device_failures > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The client {{ $labels.client }} at {{ $labels.instance }} copies slowly.
          description: It could not register the pool with CUDA. Its log has the reason.
