"""The service's Prometheus metrics. Label values come from fixed sets, never from users' data.

Each role is a separate process, so each gauge declares its aggregation for prometheus-client's multiprocess mode.
"""

from prometheus_client import Counter, Gauge, Histogram

_DELAY_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)
_TRAINING_BUCKETS_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

RECORDS = Counter("trailcast_records", "Records that intake has read.")
REJECTED = Counter("trailcast_rejected", "Records rejected.", ["reason"])
EVENTS = Counter("trailcast_events", "Events applied, by type.", ["type"])
DROPPED_EVENTS = Counter("trailcast_dropped_events", "Events dropped as a duplicate, or as erased.", ["reason"])
LATE_VISITS = Counter("trailcast_late_visits", "Visits that arrived after a later one of the same user.")
STAYS = Counter("trailcast_stays", "Visits derived from positions.")
TRAILS = Counter("trailcast_trails", "Trails sent.")
RECOMMENDATIONS = Counter("trailcast_recommendations", "Recommendations sent.")
SCORED_PREDICTIONS = Counter(
    "trailcast_scored_predictions", "Predictions that have been scored against the next visit."
)
DRIFT_ALARMS = Counter("trailcast_drift_alarms", "Sustained decreases in live accuracy.")
UPDATES = Counter("trailcast_updates", "Updates that the aggregator received, by outcome.", ["outcome"])
UPDATE_BYTES = Counter("trailcast_update_bytes", "Size of the updates sent, before compression.", ["to"])
MODELS = Counter("trailcast_models", "Candidate models, by outcome.", ["outcome"])
ATTEMPTS = Counter("trailcast_federation_attempts", "The hub's attempts to sum the sites' changes.", ["outcome"])
REJECTED_MESSAGES = Counter("trailcast_federation_rejected_messages", "Federation messages that were rejected.")
RESTARTS = Counter("trailcast_role_restarts", "Restarts of role processes that exited.", ["role"])

RECOMMENDATION_DELAY = Histogram(
    "trailcast_answer_delay_seconds",
    "Time from intake until the recommendation is sent.",
    buckets=_DELAY_BUCKETS_SECONDS,
)
CHECKPOINT_DURATION = Histogram(
    "trailcast_checkpoint_seconds", "Time to checkpoint a partition.", buckets=_DELAY_BUCKETS_SECONDS
)
TRAINING_DURATION = Histogram(
    "trailcast_training_seconds", "Time to train one shard for a round.", buckets=_TRAINING_BUCKETS_SECONDS
)

LAG = Gauge("trailcast_lag_records", "Records waiting for a role.", ["role"], multiprocess_mode="livesum")
INPUT_RECORDS = Gauge(
    "trailcast_input_records",
    "Input records by outcome since the deployment was created. Restarts do not reset it.",
    ["outcome"],
    multiprocess_mode="livesum",
)
DATA_LOSS_TIME = Gauge(
    "trailcast_data_loss_timestamp_seconds",
    "When records were last found to have expired or been truncated.",
    ["source"],
    multiprocess_mode="max",
)
STALLED = Gauge(
    "trailcast_role_stalled",
    "Whether a role makes no progress while work is pending.",
    ["role"],
    multiprocess_mode="livemax",
)
POIS = Gauge(
    "trailcast_pois",
    "POIs by visibility, and by the rule that decided it.",
    ["visibility", "rule"],
    multiprocess_mode="livemax",
)
OPEN_DAYS = Gauge("trailcast_open_windows", "Users' days that are still open.", multiprocess_mode="livesum")
ACCURACY = Gauge("trailcast_accuracy_ratio", "Live Acc@k.", ["ranker", "k"], multiprocess_mode="livemostrecent")
ACCURACY_WINDOW = Gauge(
    "trailcast_accuracy_window_predictions", "Predictions that live Acc@k covers.", multiprocess_mode="livemostrecent"
)
ACCURACY_TIME = Gauge(
    "trailcast_accuracy_timestamp_seconds", "When a prediction was last scored.", multiprocess_mode="livemax"
)
ACCURACY_MODEL = Gauge(
    "trailcast_accuracy_model_number",
    "The oldest and newest model version that live Acc@k covers.",
    ["bound"],
    multiprocess_mode="livemostrecent",
)
DISCOVERY_ACCURACY = Gauge(
    "trailcast_discovery_accuracy_ratio",
    "Live Acc@k among unvisited POIs, on first visits to public POIs.",
    ["ranker", "k"],
    multiprocess_mode="livemostrecent",
)
TIME_LOSS = Gauge(
    "trailcast_time_loss",
    "Mean pinball loss of predicted times, on ln(1 + minutes).",
    ["target", "predictor"],
    multiprocess_mode="livemostrecent",
)
TIME_COVERAGE = Gauge(
    "trailcast_time_coverage_ratio",
    "Fraction of actual times between the predicted p10 and p90.",
    ["target", "predictor"],
    multiprocess_mode="livemostrecent",
)
LOSS = Gauge("trailcast_loss", "The served model's loss on held-out examples.", multiprocess_mode="livemostrecent")
MODEL = Gauge(
    "trailcast_model_number", "The model version that a role has loaded.", ["role"], multiprocess_mode="livemin"
)
FALLBACK_ACTIVE = Gauge(
    "trailcast_model_overruled", "Whether recommendations use the fallback ranker.", multiprocess_mode="livemax"
)
MODEL_TIME = Gauge(
    "trailcast_model_timestamp_seconds", "When the served model was published.", multiprocess_mode="livemax"
)
ROUND_TIME = Gauge("trailcast_round_timestamp_seconds", "When a round last closed.", multiprocess_mode="livemax")
HUB_UP = Gauge("trailcast_hub_up", "Whether a site reaches its hub.", ["site"], multiprocess_mode="livemax")

# Initialize each series to zero, so that `rate` includes its first increment.
for _reason in ("malformed", "missing", "invalid", "limit", "future", "conflict", "expired", "truncated"):
    REJECTED.labels(_reason)
for _outcome in ("merged", "stale", "settings", "malformed", "shape", "non-finite", "too-large"):
    UPDATES.labels(_outcome)
for _outcome in ("served", "refused"):
    MODELS.labels(_outcome)
for _role in ("intake", "worker", "learner", "aggregator"):
    RESTARTS.labels(_role)
for _source in ("input", "packs", "state", "examples"):
    DATA_LOSS_TIME.labels(_source)

_EVENT_TYPES = ("visit", "app", "poi", "forget", "departure", "position", "retract", "merge")
EVENT_COUNTERS = {
    **{name: EVENTS.labels(name) for name in _EVENT_TYPES},
    **{name: DROPPED_EVENTS.labels(name) for name in ("duplicate", "erased", "skipped")},
    "late": LATE_VISITS,
    "stay": STAYS,
}
"""Counters by key of `Partition.event_counts`. Rejections are counted from their records, which have the reason."""
