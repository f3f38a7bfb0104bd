global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts and the dashboard expect this job name.
  - job_name: trailcast
    # In Compose, a service's name resolves to all of its replicas.
    dns_sd_configs:
      - names: [intake, worker, learner, aggregator]
        type: A
        port: 8080
        refresh_interval: 10s
