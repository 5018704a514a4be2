# For `promtool test rules`: each alert fires for the sick pool, and none for the healthy one.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="well"}', values: 1x120}
      - {series: 'up{instance="gone"}', values: 1x60 0x60}
      - {series: 'up{instance="another program"}', values: 0x120}
      - {series: 'shmcache_size_bytes{instance="well"}', values: 1x120}
      - {series: 'shmcache_size_bytes{instance="gone"}', values: 1x60}

      - {series: 'shmcache_stores_total{instance="well"}', values: 0+1000x120}
      - {series: 'shmcache_client_pins{instance="well",client="busy"}', values: 3x120}
      - {series: 'shmcache_expired_pins_total{instance="well"}', values: 7x120}
      - {series: 'shmcache_refused_total{instance="well",reason="full"}', values: 0+1x120}
      - {series: 'shmcache_misses_total{instance="well",operation="lookup"}', values: 0+100x120}
      - {series: 'shmcache_recently_evicted_misses_total{instance="well"}', values: 0+5x120}
      - {series: 'shmcache_tier_errors_total{instance="well",tier="disk"}', values: 2x120}
      - {series: 'shmcache_tier_skipped_total{instance="well",tier="disk"}', values: 0+1x120}
      - {series: 'shmcache_client_device_failures{instance="well",client="busy"}', values: 0x120}

      - {series: 'shmcache_stores_total{instance="sick"}', values: 0+10x120}
      - {series: 'shmcache_client_pins{instance="sick",client="leaker"}', values: 1+1x120}
      - {series: 'shmcache_client_pins{instance="sick",client="tidy"}', values: 0x120}
      - {series: 'shmcache_expired_pins_total{instance="sick"}', values: 0+1x120}
      - {series: 'shmcache_refused_total{instance="sick",reason="full"}', values: 0+50x120}
      - {series: 'shmcache_misses_total{instance="sick",operation="lookup"}', values: 0+100x120}
      - {series: 'shmcache_recently_evicted_misses_total{instance="sick"}', values: 0+50x120}
      - {series: 'shmcache_tier_errors_total{instance="sick",tier="disk"}', values: 0+1x120}
      - {series: 'shmcache_tier_skipped_total{instance="sick",tier="disk"}', values: 0+5x120}
      - {series: 'shmcache_client_device_failures{instance="sick",client="tidy"}', values: 1x120}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="ShmCacheDaemonDown",instance="gone"}', value: 1}
          - {labels: '{alertname="ShmCacheClientLeaksPins",instance="sick"}', value: 1}
          - {labels: '{alertname="ShmCacheStoresRefused",instance="sick"}', value: 1}
          - {labels: '{alertname="ShmCachePoolTooSmall",instance="sick"}', value: 1}
          - {labels: '{alertname="ShmCacheTierFailing",instance="sick"}', value: 1}
          - {labels: '{alertname="ShmCacheTierBehind",instance="sick"}', value: 1}
          - {labels: '{alertname="ShmCacheNotRegisteredWithCuda",instance="sick"}', value: 1}
