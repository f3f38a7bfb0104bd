# Each expression is a query followed by its threshold, so that the query can be graphed unchanged.
groups:
  - name: trailcast-service
    rules:
      - alert: TrailcastInstanceDown
        expr: up{job="trailcast"} == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is not responding."}

      - alert: TrailcastNoIntake
        expr: (sum(trailcast_role_ready{role=~"intake.*"}) or vector(0)) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No intake is ready, so no event is read."}

      - alert: TrailcastNoWorker
        expr: (sum(trailcast_role_ready{role=~"worker.*"}) or vector(0)) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No worker is ready, so no recommendation is produced."}

      - alert: TrailcastRoleNotReady
        expr: trailcast_role_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.role }} on {{ $labels.instance }} is not ready."}

      - alert: TrailcastRoleStalled
        expr: trailcast_role_stalled == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The {{ $labels.role }} on {{ $labels.instance }} has pending work and makes no progress."}

      - alert: TrailcastRoleRestarting
        expr: increase(trailcast_role_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.role }} on {{ $labels.instance }} is restarting repeatedly; see its log."}

      - alert: TrailcastLagging
        expr: sum by (role) (trailcast_lag_records{role!="backfill"}) > 10000
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.role }} role is behind; add instances of it."}

      - alert: TrailcastSlowAnswers
        expr: histogram_quantile(0.99, sum by (le) (rate(trailcast_answer_delay_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Recommendation latency exceeds 1 s at p99."}

      - alert: TrailcastApiFailing
        expr: >-
          (sum(rate(trailcast_http_requests_total{code=~"5.."}[5m])) or vector(0))
          / sum(rate(trailcast_http_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 5% of API requests fail."}

  - name: trailcast-data
    rules:
      - alert: TrailcastManyRejected
        expr: sum(rate(trailcast_rejected_total[10m])) / sum(rate(trailcast_records_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of records are rejected; `trailcast tail rejected` shows the reasons."}

      # A timestamp, unlike the increase of a counter, also shows a loss that preceded the first scrape.
      - alert: TrailcastEventsExpired
        expr: max by (source) (trailcast_data_loss_timestamp_seconds) + 3600 - time() > 0
        labels: {severity: critical}
        annotations: {summary: "Records of {{ $labels.source }} expired or were truncated before they were read."}

  - name: trailcast-model
    rules:
      - alert: TrailcastModelStale
        expr: >-
          sum(increase(trailcast_trails_total[1h]))
          * (max(changes(trailcast_model_number{role="worker"}[1h])) == bool 0) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Trails are produced, but no new model is served; check the learners and the aggregator."}

      - alert: TrailcastModelsRefused
        expr: sum(increase(trailcast_models_total{outcome="refused"}[1h])) / sum(increase(trailcast_models_total[1h])) > 0.5
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "Most candidate models are rejected for higher loss."}

      - alert: TrailcastBadUpdates
        expr: sum by (outcome) (increase(trailcast_updates_total{outcome!~"merged|stale"}[30m])) > 0
        labels: {severity: warning}
        annotations: {summary: "The aggregator rejects updates: {{ $labels.outcome }}."}

      - alert: TrailcastWorseThanCounting
        expr: >-
          avg(trailcast_accuracy_ratio{ranker="counter", k="10"})
          - avg(trailcast_accuracy_ratio{ranker="model", k="10"}) > 0.03
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "The visit counter baseline outperforms the model; consider `trailcast model rollback`."}

      - alert: TrailcastDrift
        expr: sum(increase(trailcast_drift_alarms_total[1h])) > 0
        labels: {severity: info}
        annotations: {summary: "Live accuracy has fallen; user behavior, POIs or the input have changed."}

      - alert: TrailcastHubAway
        expr: max by (site) (trailcast_hub_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Site {{ $labels.site }} cannot reach its hub, and is training on local data only."}
