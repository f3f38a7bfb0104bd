"""The metrics that a worker derives periodically from its partitions and its recommender."""

from trailcast.learners.catalog.visibility import VisibilityRule
from trailcast.stream import metrics
from trailcast.stream.kafka.compat.faust_adapter import FaustAdapter
from trailcast.stream.kafka.worker.processor import Worker
from trailcast.stream.serving.recommender import Recommender
from trailcast.stream.state.totals import UNAPPLIED_OUTCOMES


class MetricsReporter:
    def __init__(self, recommender: Recommender | None) -> None:
        self._recommender = recommender
        self._reported_scored_count = self._reported_drift_alarm_count = 0

    def update_metrics(self, adapter: FaustAdapter, worker: Worker) -> None:
        recommender = self._recommender
        next_offsets = {index: assigned.next_batch_offset for index, assigned in worker.assigned.items()}
        open_day_count = sum(assigned.partition.cursor.open_day_count for assigned in worker.assigned.values())
        metrics.LAG.labels("worker").set(adapter.get_lag(next_offsets))
        metrics.OPEN_DAYS.set(max(open_day_count, 0))
        for outcome in ("applied", *UNAPPLIED_OUTCOMES):
            counts = (assigned.partition.outcome_counts.get(outcome, 0) for assigned in worker.assigned.values())
            metrics.INPUT_RECORDS.labels(outcome).set(sum(counts))
        if recommender:
            poi_counts = recommender.catalog.count_pois_by_rule()
            for rule in VisibilityRule:
                metrics.POIS.labels("public" if rule.is_public else "private", rule.value).set(poi_counts.get(rule, 0))
        metrics.FALLBACK_ACTIVE.set(bool(recommender and recommender.scorer.fallback_selector.is_fallback_active))
        if recommender and (accuracy := recommender.accuracy) and accuracy.scored_count > self._reported_scored_count:
            for (ranker, k), rolling_accuracy in accuracy.compute_accuracy().items():
                metrics.ACCURACY.labels(ranker, k).set(rolling_accuracy)
            for (ranker, k), discovery_accuracy in accuracy.compute_discovery_accuracy().items():
                metrics.DISCOVERY_ACCURACY.labels(ranker, k).set(discovery_accuracy)
            for labels, (loss, coverage) in accuracy.compute_time_metrics().items():
                metrics.TIME_LOSS.labels(*labels).set(loss)
                metrics.TIME_COVERAGE.labels(*labels).set(coverage)
            metrics.ACCURACY_WINDOW.set(len(accuracy.model_versions))
            metrics.ACCURACY_MODEL.labels("oldest").set(min(accuracy.model_versions))
            metrics.ACCURACY_MODEL.labels("newest").set(max(accuracy.model_versions))
            metrics.ACCURACY_TIME.set_to_current_time()
            metrics.SCORED_PREDICTIONS.inc(accuracy.scored_count - self._reported_scored_count)
            metrics.DRIFT_ALARMS.inc(accuracy.drift_alarm_count - self._reported_drift_alarm_count)
            self._reported_scored_count = accuracy.scored_count
            self._reported_drift_alarm_count = accuracy.drift_alarm_count
