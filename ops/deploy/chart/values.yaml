# See docs/deployment.md. Required: both images, settings.broker, and an API token.

images:
  # The Dockerfile's two targets, pushed to your registry.
  serving: ""
  training: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Any setting of docs/settings.md, except secrets. Every role gets the same values.
settings:
  broker: ""
  partitions: 4
  shards: 2
  log_json: true
  # Time for the Service to stop sending requests to a terminating pod.
  drain_delay: 5

secrets:
  # A Secret whose keys are environment variables: TRAILCAST_API_TOKEN, and optionally TRAILCAST_API_READ_TOKEN,
  # TRAILCAST_SASL_PASSWORD and TRAILCAST_TLS_KEY_PASSWORD.
  existingSecret: ""
  # Without existingSecret, the chart creates that Secret from these values.
  api_token: ""
  api_read_token: ""
  sasl_password: ""
  tls_key_password: ""
  # A Secret of files, such as Kafka's certificates, mounted at /etc/trailcast. Refer to them in `settings`,
  # for example `tls_ca: /etc/trailcast/ca.crt`.
  filesSecret: ""

ports:
  http: 8080
  worker: 8081

# The requests follow the sizing rules of docs/operations.md. Each role also takes nodeSelector, tolerations,
# affinity and podAnnotations.
roles:
  # One core for every 10,000 events a second. These pods also serve the API.
  intake:
    replicas: 2
    resources:
      requests: {cpu: 500m, memory: 512Mi}
  # One core for every 1,000 visits a second, up to `partitions` replicas. 1 GB, plus the catalog and the model.
  worker:
    replicas: 2
    resources:
      requests: {cpu: "1", memory: 1536Mi}
  # One core and 1.5 GB for every 500 visits a second, up to `shards` replicas.
  learner:
    replicas: 1
    resources:
      requests: {cpu: "1", memory: 1536Mi}
  # One is active, and the others are standbys.
  aggregator:
    replicas: 1
    resources:
      requests: {cpu: 250m, memory: 1Gi}

# Each worker's volume: 100 bytes for each stored visit of its partitions.
workerVolume:
  size: 20Gi
  storageClassName: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the HTTP port: API clients and Prometheus. Default: this namespace.
  httpPeers:
    - podSelector: {}

# A ServiceMonitor and a PrometheusRule. Both require the Prometheus Operator.
monitoring:
  enabled: false
  interval: 15s
  # Labels by which your Prometheus selects them.
  labels: {}

backup:
  enabled: false
  # In UTC.
  schedule: "0 3 * * *"
  # Older backups are deleted after each successful one. An erased user stays in the earlier backups until then.
  retentionDays: 7
  # An existing PersistentVolumeClaim. Without it, the chart creates one, which outlasts the release.
  existingClaim: ""
  size: 50Gi
  storageClassName: ""
  resources:
    requests: {cpu: 500m, memory: 1Gi}
