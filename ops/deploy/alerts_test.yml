# promtool test rules ops/deploy/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy service with a restart, a few bad records and a late update raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="trailcast"}', values: 1x180}
      - {series: 'trailcast_role_ready{role="intake"}', values: 1x180}
      - {series: 'trailcast_role_ready{role="worker"}', values: 1x100 0 1x79}
      - {series: 'trailcast_role_restarts_total{role="worker"}', values: 0x100 1x80}
      - {series: 'trailcast_lag_records{role="worker"}', values: 0x100 50000x3 0x77}
      - {series: 'trailcast_answer_delay_seconds_bucket{le="0.05"}', values: 0+999x180}
      - {series: 'trailcast_answer_delay_seconds_bucket{le="+Inf"}', values: 0+1000x180}
      - {series: 'trailcast_http_requests_total{code="200"}', values: 0+1000x180}
      - {series: 'trailcast_http_requests_total{code="503"}', values: 0+10x180}
      - {series: trailcast_records_total, values: 0+1000x180}
      - {series: 'trailcast_rejected_total{reason="invalid"}', values: 0+10x180}
      - {series: 'trailcast_lag_records{role="backfill"}', values: 1000000x180}
      - {series: 'trailcast_role_stalled{role="worker"}', values: 0x100 1 0x79}
      - {series: trailcast_trails_total, values: 0+100x180}
      - {series: 'trailcast_model_number{role="worker"}', values: 0+1x180}
      - {series: 'trailcast_models_total{outcome="served"}', values: 0+9x180}
      - {series: 'trailcast_models_total{outcome="refused"}', values: 0+1x180}
      - {series: 'trailcast_updates_total{outcome="merged"}', values: 0+2x180}
      - {series: 'trailcast_updates_total{outcome="stale"}', values: 0+1x180}
      - {series: 'trailcast_accuracy_ratio{ranker="model", k="10"}', values: 0.7x180}
      - {series: 'trailcast_accuracy_ratio{ranker="counter", k="10"}', values: 0.65x180}
      - {series: trailcast_drift_alarms_total, values: 0x180}
      - {series: 'trailcast_hub_up{site="north"}', values: 1x180}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[3h])', eval_time: 3h, exp_samples: []}

  - name: an idle service raises nothing, however old its model
    interval: 1m
    input_series:
      - {series: 'trailcast_role_ready{role="intake"}', values: 1x180}
      - {series: 'trailcast_role_ready{role="worker-2"}', values: 1x180}
      - {series: trailcast_records_total, values: 500x180}
      - {series: 'trailcast_rejected_total{reason="invalid"}', values: 400x180}
      - {series: trailcast_trails_total, values: 100x180}
      - {series: 'trailcast_model_number{role="worker"}', values: 3x180}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[3h])', eval_time: 3h, exp_samples: []}

  - name: a loss that the first scrape already shows raises an alert for one hour
    interval: 1m
    input_series:
      - {series: 'trailcast_data_loss_timestamp_seconds{source="input"}', values: _x120 7190x90}
      - {series: 'trailcast_data_loss_timestamp_seconds{source="state"}', values: _x120 0x90}
    alert_rule_test:
      - alertname: TrailcastEventsExpired
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: critical, source: input}
            exp_annotations: {summary: "Records of input expired or were truncated before they were read."}
      - {alertname: TrailcastEventsExpired, eval_time: 180m, exp_alerts: []}

  - name: every fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="trailcast", instance="a:8080"}', values: 0x90}
      # Intake has left service discovery, and so has no series at all.
      - {series: 'trailcast_role_ready{role="worker", instance="b:8080"}', values: 0x90}
      - {series: 'trailcast_role_restarts_total{role="worker", instance="b:8080"}', values: 0+2x90}
      - {series: 'trailcast_lag_records{role="learner"}', values: 20000x90}
      - {series: 'trailcast_answer_delay_seconds_bucket{le="1"}', values: 0+90x90}
      - {series: 'trailcast_answer_delay_seconds_bucket{le="10"}', values: 0+100x90}
      - {series: 'trailcast_answer_delay_seconds_bucket{le="+Inf"}', values: 0+100x90}
      - {series: 'trailcast_http_requests_total{code="200"}', values: 0+90x90}
      - {series: 'trailcast_http_requests_total{code="503"}', values: 0+10x90}
      - {series: trailcast_records_total, values: 0+100x90}
      - {series: 'trailcast_rejected_total{reason="invalid"}', values: 0+10x90}
      - {series: 'trailcast_data_loss_timestamp_seconds{source="packs"}', values: _x60 3600x30}
      - {series: 'trailcast_role_stalled{role="aggregator", instance="c:8080"}', values: 0x80 1x10}
      - {series: trailcast_trails_total, values: 0+10x90}
      - {series: 'trailcast_model_number{role="worker"}', values: 3x90}
      - {series: 'trailcast_models_total{outcome="served"}', values: 0+1x90}
      - {series: 'trailcast_models_total{outcome="refused"}', values: 0+2x90}
      - {series: 'trailcast_updates_total{outcome="non-finite"}', values: 0x80 1x10}
      - {series: 'trailcast_accuracy_ratio{ranker="model", k="10"}', values: 0.5x90}
      - {series: 'trailcast_accuracy_ratio{ranker="counter", k="10"}', values: 0.65x90}
      - {series: trailcast_drift_alarms_total, values: 0x80 1x10}
      - {series: 'trailcast_hub_up{site="north"}', values: 0x90}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="TrailcastInstanceDown"}', value: 1}
          - {labels: '{alertname="TrailcastNoIntake"}', value: 1}
          - {labels: '{alertname="TrailcastNoWorker"}', value: 1}
          - {labels: '{alertname="TrailcastRoleNotReady"}', value: 1}
          - {labels: '{alertname="TrailcastRoleRestarting"}', value: 1}
          - {labels: '{alertname="TrailcastLagging"}', value: 1}
          - {labels: '{alertname="TrailcastSlowAnswers"}', value: 1}
          - {labels: '{alertname="TrailcastApiFailing"}', value: 1}
          - {labels: '{alertname="TrailcastManyRejected"}', value: 1}
          - {labels: '{alertname="TrailcastEventsExpired"}', value: 1}
          - {labels: '{alertname="TrailcastRoleStalled"}', value: 1}
          - {labels: '{alertname="TrailcastModelStale"}', value: 1}
          - {labels: '{alertname="TrailcastModelsRefused"}', value: 1}
          - {labels: '{alertname="TrailcastBadUpdates"}', value: 1}
          - {labels: '{alertname="TrailcastWorseThanCounting"}', value: 1}
          - {labels: '{alertname="TrailcastDrift"}', value: 1}
          - {labels: '{alertname="TrailcastHubAway"}', value: 1}
    alert_rule_test:
      - {alertname: TrailcastRoleNotReady, eval_time: 9m, exp_alerts: []}
      - alertname: TrailcastRoleNotReady
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, role: worker, instance: "b:8080"}
            exp_annotations: {summary: "The worker on b:8080 is not ready."}
