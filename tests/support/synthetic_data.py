"""A small synthetic dataset that feeds a catalog, a scorer and a trainer directly."""

from collections import Counter, defaultdict

import numpy as np

from trailcast.fed_agg.merge import add_weights
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.statistics import (
    MAX_SUCCESSOR_COUNT,
    CategoryStatistics,
    PoiStatistics,
    increment_count,
)
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.visit_records import TrainingTrail, encode_visit, join_histories
from trailcast.learners.core.weights import Weights
from trailcast.learners.serving.query import Query
from trailcast.learners.serving.scorer import Scorer
from trailcast.learners.settings import EmbeddingSettings, PrivacySettings, ScorerSettings
from trailcast.learners.trainer import Trainer

SCORER_SETTINGS = ScorerSettings(text_encoder="none")
EMBEDDING_SETTINGS = EmbeddingSettings(dimension=16)
START_SECONDS = 1_700_000_000


class SyntheticDataset:
    def __init__(self, settings=SCORER_SETTINGS):
        self.settings = settings
        self.catalog = Catalog(PrivacySettings())
        self.scorer = Scorer(self.catalog, settings, EMBEDDING_SETTINGS, 0)
        self.histories, self.statistics_by_key = defaultdict(bytes), {}
        self.trails, self.examples = [], []
        self._users_by_app, self._users_by_day = defaultdict(set), defaultdict(set)
        self._visitors_by_key, self._last_key_by_user = defaultdict(set), {}

    def add_visit(self, user, poi, hours, categories=(), apps=(), location=(None, None)):
        """Record a visit `hours` after `START_SECONDS`, with its training example and a trail of that one visit."""
        key, seconds = hash_id(poi), START_SECONDS + int(hours * 3600)
        visit = encode_visit(key, seconds * 1000, 0, apps)
        if (last_key := self._last_key_by_user.get(user)) is not None:
            if example := self.build_example(user, visit):
                self.examples.append((user, example))
            increment_count(self.statistics_by_key[last_key].successor_counts, key, MAX_SUCCESSOR_COUNT)
            self.catalog.set_statistics(0, last_key, self.statistics_by_key[last_key])
        statistics = self.statistics_by_key.setdefault(key, PoiStatistics(poi))
        if user not in self._visitors_by_key[key]:
            self._visitors_by_key[key].add(user)
            statistics.visitor_count += 1
            statistics.category_votes = dict(Counter(statistics.category_votes) + Counter(categories))
            if None not in location:
                statistics.position_votes[location] = statistics.position_votes.get(location, 0) + 1
        statistics.add_visit(seconds, 0)
        self._users_by_day[seconds // 86_400].add(user)
        self.catalog.set_daily_user_counts(0, {day: len(users) for day, users in self._users_by_day.items()})
        self.catalog.set_statistics(0, key, statistics)
        for name in apps:
            self._users_by_app[name].add(user)
            name_statistics = CategoryStatistics(name, app_user_count=len(self._users_by_app[name]))
            self.catalog.set_category_statistics(0, hash_id(name), name_statistics)
        self.histories[user] += visit
        self._last_key_by_user[user] = key
        self.trails.append(TrainingTrail(len(self.trails), user, False, visit, [tuple(categories)], [tuple(apps)]))

    def build_example(self, user, visit):
        logger, history = self.scorer.example_logger, self.histories[user]
        return logger.build_examples([user], join_histories([history + visit]), [logger.find_features(user, history)])[
            0
        ]

    def generate_visits(self, user_count=20, step_count=60):
        """Each user cycles through 5 of 40 POIs. Some POIs lack coordinates or categories; some visits lack apps."""
        rng = np.random.default_rng(0)
        cycles = [rng.choice(40, 5, replace=False) for _ in range(user_count)]
        for step in range(step_count):
            for user in range(user_count):
                poi = int(cycles[user][step % 5] if rng.random() < 0.9 else rng.integers(40))
                categories = (f"c{poi % 7}", f"d{poi % 3}")[: poi % 3]
                apps = (f"a{poi % 4}", "chat")[: rng.integers(3)]
                location = (40 + poi / 500, -74 + poi % 5 / 100) if poi % 6 else (None, None)
                self.add_visit(user, f"p{poi}", step * 5 + rng.random() * 4, categories, apps, location)
        return self

    def build_trainer(self, text_encoder=None):
        trainer = Trainer(self.settings, EMBEDDING_SETTINGS, seed=0, shard_index=0, text_encoder=text_encoder)
        trainer.add_training_data(self.trails, self.examples)
        return trainer

    def train_model(self, base_model=None):
        """Train one round from `base_model`, load the result into the scorer and return it."""
        model, trainer = base_model or Weights(), self.build_trainer()
        trainer.load_model(model)
        model = add_weights(model, trainer.train_round())
        self.scorer.load_model(self.scorer.prepare_model(model))
        return model

    def rank_for_user(self, user, top_k=10, poi_filter=None, prediction_time=None):
        return self.scorer.rank_query(Query(user, self.histories[user], prediction_time), top_k, poi_filter)

    def rank_poi_ids(self, user, top_k=10, poi_filter=None):
        return [poi for poi, _ in self.rank_for_user(user, top_k, poi_filter).pois]
