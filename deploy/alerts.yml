# Alerting rules for Prometheus. List this file under `rule_files`, and scrape each server's --metrics address.
groups:
  - name: tensorhold
    rules:
      - alert: TensorholdDown
        # A server that has exported its metrics in the last day, whatever its job is called.
        expr: up == 0 and on (job, instance) last_over_time(tensorhold_tensors[1d])
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its log says why it stopped."

      - alert: TensorholdSaveFailing
        expr: increase(tensorhold_save_failures_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write to its data directory. See whether the disk is full."

      - alert: TensorholdSaveLagging
        expr: tensorhold_save_lag_seconds > 120
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has writes that have waited minutes for the disk. A crash would lose them."

      - alert: TensorholdMemoryNearlyFull
        expr: tensorhold_memory_used_bytes / tensorhold_memory_limit_bytes > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is over 90% full. `tensorhold du` says with what."

      - alert: TensorholdRefusingCalls
        expr: sum without (method, door, code) (increase(tensorhold_calls_total{code="RESOURCE_EXHAUSTED"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is refusing calls for lack of memory. `tensorhold du` says where it has gone."

      - alert: TensorholdPinnedMemoryGrowing
        # Transfers make the gauge jump, so this follows its lowest level. That has risen in each of the last two
        # half hours, and is over a tenth of the quota.
        expr: |
          min_over_time(tensorhold_memory_pinned_bytes[30m]) > 0.1 * tensorhold_memory_limit_bytes
          and min_over_time(tensorhold_memory_pinned_bytes[30m])
            > min_over_time(tensorhold_memory_pinned_bytes[30m] offset 30m)
          and min_over_time(tensorhold_memory_pinned_bytes[30m] offset 30m)
            > min_over_time(tensorhold_memory_pinned_bytes[30m] offset 1h)
        labels: { severity: warning }
        annotations:
          summary: "Old values are piling up on {{ $labels.device }} of {{ $labels.instance }}. `tensorhold holders` says who keeps them."

  - name: tensorhold-cluster
    rules:
      - alert: TensorholdClusterDisconnected
        expr: tensorhold_cluster_connected == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd, so it neither publishes nor learns of releases."

      - alert: TensorholdReleaseLagging
        expr: tensorhold_release_lag > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has been behind on {{ $labels.prefix }} for ten minutes. `tensorhold cluster` says why."

      - alert: TensorholdReleaseShortOfCopies
        # Every host reports the same counts, so these two alerts fire once for each prefix.
        expr: min by (job, prefix) (0 < tensorhold_release_copies < tensorhold_release_copies_wanted)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The release of {{ $labels.prefix }} has fewer copies than it was published with."

      - alert: TensorholdReleaseLost
        expr: max by (job, prefix) (tensorhold_release_copies) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No live host holds the release of {{ $labels.prefix }}. Restart one that did, or publish it again."
