# Kafka, each role, Prometheus and Grafana on one machine. See docs/deployment.md.
name: trailcast

x-role: &role
  build: {context: ., target: training}
  environment:
    TRAILCAST_BROKER: kafka:19092
    # A role refuses to start while this is empty.
    TRAILCAST_API_TOKEN: ${TRAILCAST_API_TOKEN:-}
    TRAILCAST_API_READ_TOKEN: ${TRAILCAST_API_READ_TOKEN:-}
  depends_on:
    kafka: {condition: service_healthy}
  # All replicas share one volume. Each worker locks a subdirectory, and deletes abandoned ones.
  volumes: ["data:/data"]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  stop_grace_period: 45s

services:
  intake:
    <<: *role
    build: {context: ., target: serving}
    command: [run, --role, intake]

  worker:
    <<: *role
    build: {context: ., target: serving}
    command: [run, --role, worker]

  learner:
    <<: *role
    command: [run, --role, learner]

  # Any instance answers for any user. This one has the port because one aggregator is enough.
  aggregator:
    <<: *role
    command: [run, --role, aggregator]
    ports: ["127.0.0.1:8080:8080"]

  kafka:
    image: apache/kafka:4.1.2
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    volumes: ["kafka:/var/lib/kafka/data"]
    ports: ["127.0.0.1:9092:9092"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 15s
      timeout: 15s
      start_period: 60s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./ops/deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./ops/deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Anybody on this machine can look. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/trailcast.json
    volumes:
      - ./ops/deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/trailcast.yml:ro
      - ./ops/deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/trailcast.yml:ro
      - ./ops/deploy/grafana/dashboard.json:/etc/grafana/dashboards/trailcast.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 30s
    restart: unless-stopped

volumes:
  data:
  kafka:
  prometheus:
  grafana:
