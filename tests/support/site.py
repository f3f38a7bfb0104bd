"""A replay that takes events as dictionaries and answers queries, for tests of what users are shown."""

from datetime import UTC, datetime, timedelta

from trailcast.ops.settings import build_settings
from trailcast.stream.decoding import EventParser
from trailcast.stream.offline.replay import Replay
from trailcast.stream.serving.queries import QueryService
from trailcast.stream.serving.query_options import QueryOptions

START_TIME = datetime(2024, 3, 4, 9, tzinfo=UTC)  # A Monday.
CENTER = {"lat": 51.5, "lon": -0.12}  # In London, whose offset is zero in winter.


class Site:
    """Unless `is_training` is set, it serves the prior ranker. Each visit without a time is one minute later."""

    def __init__(self, is_training=False, **settings):
        self.settings = build_settings({"text_encoder": "none", "partitions": 2, **settings})
        self.replay = Replay(self.settings, freeze_at=None if is_training else 0)
        self.catalog = self.replay.recommender.catalog
        self.queries = QueryService(self.settings, self.replay.partitions.__getitem__, self.replay.recommender)
        self.time, self.evaluator = START_TIME, None
        self._parser = EventParser(self.settings.inputs)

    def send_event(self, **fields):
        """Apply an event, and return the recommendations that it causes."""
        outputs = self.replay.process_event(self._parser.parse_fields(fields))
        assert outputs.rejected == []
        if self.evaluator:
            self.evaluator.record_requests(outputs.requests, outputs.recommendations)
        self.replay.write_checkpoint()
        return outputs.recommendations

    def send_visit(self, user, poi, **fields):
        self.time += timedelta(minutes=1)
        return self.send_event(**{"user": user, "poi": poi, "time": self.time} | fields)

    def send_visitors(self, poi, visitor_count=5, **fields):
        """Send one visit by each of the users u0, u1 and so on, by default to a café at `CENTER`."""
        for index in range(visitor_count):
            self.send_visit(f"u{index}", poi, **{"poi_categories": ["Café"]} | CENTER | fields)

    def erase_user(self, user):
        self.time += timedelta(minutes=1)
        self.send_event(type="forget", user=user, time=self.time)

    def get_recommendation(self, user, **options):
        return self.queries.get_recommendation(user, QueryOptions(**options))

    def get_poi_ids(self, user, **options):
        return [scored["poi"] for scored in self.get_recommendation(user, **options)["pois"]]
