"""Simulated users: the time and POI of each user's next visit, and the apps used before it.

Seeded output depends on the order and the sizes of all random draws in this package.
"""

import numpy as np

from trailcast.learners.core.local_time import SECONDS_PER_HOUR, is_weekend
from trailcast.stream.schema.events import UNIX_EPOCH
from trailcast.stream.simulator.city import APP_CATEGORIES, HOME_CATEGORY, OFFICE_CATEGORY, POI_CATEGORIES, City
from trailcast.stream.simulator.pois import PoiGrid
from trailcast.stream.simulator.sampling import SegmentSampler, hash_to_uniform

# Simulation time counts only the active seconds of each day, from 07:00 to 23:00.
DAY_START_SECONDS = 7 * SECONDS_PER_HOUR
ACTIVE_SECONDS_PER_DAY = 16 * SECONDS_PER_HOUR
HOME_POI = -1  # The POI index that denotes the user's own home.
USER_PROFILE_COUNT = 6
EXPLORATION_PROBABILITY = 0.25
FIRST_FAVORITE_PROBABILITY = 0.75
FAVORITE_NEAR_WORK_PROBABILITY = 0.4
FAVORITE_REPLACEMENT_PROBABILITY = 0.5
LINKED_APP_PROBABILITY = 0.7

_REPLACEMENT_HASH_SALT = 9
_DURATION_FACTORS = np.array([category.duration_factor for category in POI_CATEGORIES])


def sample_transition_weights(rng: np.random.Generator) -> np.ndarray:
    """Return category weights, indexed by [is shifted, user profile, is weekend, hour, previous category, category]."""
    category_count = len(POI_CATEGORIES)
    hour_midpoints = np.arange(SECONDS_PER_HOUR // 2, ACTIVE_SECONDS_PER_DAY, SECONDS_PER_HOUR)
    hours = (DAY_START_SECONDS + hour_midpoints)[:, None] / SECONDS_PER_HOUR
    hour_weights = np.stack(
        [np.exp(-(((hours - category.peak_hours) / 1.8) ** 2)).max(axis=1) + 0.03 for category in POI_CATEGORIES],
        axis=1,
    )
    day_weights = np.array([(category.weekday_weight, category.weekend_weight) for category in POI_CATEGORIES]).T
    preferences = rng.lognormal(0, 0.6, (2, USER_PROFILE_COUNT, 1, 1, 1, category_count))
    repeat_penalty = 1 - 0.9 * np.eye(category_count)
    transitions = rng.lognormal(0, 1.1, (2, 1, 1, 1, category_count, category_count)) * repeat_penalty
    return preferences * transitions * day_weights[:, None, None, :] * hour_weights[:, None, :]


class UserPopulation:
    """The next visit of every user. All arrays are indexed by user.

    Attributes:
        next_times: The simulation time of the visit, in seconds.
        next_categories: Its index into `POI_CATEGORIES`.
        next_pois: Its POI index, or `HOME_POI`.
        home_coordinates: The latitude and longitude of the user's home.
    """

    def __init__(self, city: City, grid: PoiGrid) -> None:
        self._city, self._grid = city, grid
        self._visit_rng = rng = np.random.default_rng([city.seed, 1])
        # A separate generator keeps the visits independent of the app parameters.
        self._app_rng = np.random.default_rng([city.seed, 2])
        weights = sample_transition_weights(rng)
        self._context_shape = weights.shape[:-1]
        self._category_sampler = SegmentSampler(weights.ravel(), np.arange(0, weights.size + 1, len(POI_CATEGORIES)))
        self._home_districts = rng.integers(grid.district_count, size=city.users)
        intermediate_districts = grid.sample_nearby_districts(self._home_districts, rng.random((2, city.users)))
        self._work_districts = grid.sample_nearby_districts(intermediate_districts, rng.random((2, city.users)))
        self._mean_intervals = ACTIVE_SECONDS_PER_DAY / city.visits_per_day / rng.uniform(0.5, 1.5, city.users)
        self.home_coordinates = grid.sample_coordinates(self._home_districts, rng)
        self.next_times = (self._mean_intervals * rng.random(city.users)).astype(np.int64)
        self.next_categories = np.full(city.users, HOME_CATEGORY)
        self.next_pois = np.full(city.users, HOME_POI)
        self._next_districts = self._home_districts.copy()
        self._sample_destinations(np.arange(city.users))

    def advance_users(self, users: np.ndarray) -> None:
        """Replace the next visit of each of `users` with the following visit."""
        mean_durations = self._mean_intervals[users] * _DURATION_FACTORS[self.next_categories[users]]
        durations = mean_durations * self._visit_rng.gamma(4, 1 / 4, len(users))
        self.next_times[users] += durations.astype(np.int64) + 2
        self._sample_destinations(users)

    def sample_app_uses(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sample the app uses that precede the next visits of `users`.

        Returns:
            For each use: its index into `users` (ascending), its index into `APP_CATEGORIES`, and its time as a
            fraction of the current visit's duration.
        """
        rng, city = self._app_rng, self._city
        use_counts = (city.apps_per_visit + rng.random(len(users))).astype(np.int64)
        parent_indices = np.repeat(np.arange(len(users)), use_counts)
        use_count = len(parent_indices)
        random_apps = rng.integers(len(POI_CATEGORIES), size=len(users))
        linked_apps = self.next_categories[users] if city.app_link else random_apps
        preferences = hash_to_uniform(city.seed, users[parent_indices], rng.integers(2, size=use_count))
        preferred_apps = (preferences * len(APP_CATEGORIES)).astype(np.int64)
        apps = np.where(rng.random(use_count) < LINKED_APP_PROBABILITY, linked_apps[parent_indices], preferred_apps)
        return parent_indices, apps, rng.random(use_count)

    def _sample_destinations(self, users: np.ndarray) -> None:
        """Sample the category, district and POI of the visits at `next_times[users]`."""
        city, grid = self._city, self._grid
        uniform_samples = self._visit_rng.random((6, len(users)))
        category_samples, favorite_samples, exploration_samples = uniform_samples[:3]
        days, seconds = np.divmod(self.next_times[users], ACTIVE_SECONDS_PER_DAY)
        is_shifted = days >= (np.inf if city.shift_day is None else city.shift_day)
        context = (
            is_shifted,
            users % USER_PROFILE_COUNT,
            is_weekend(days + (city.start - UNIX_EPOCH.date()).days),
            seconds // SECONDS_PER_HOUR,
            self.next_categories[users],
        )
        segments = np.ravel_multi_index(context, self._context_shape)
        categories = self._category_sampler.sample_indices(segments, category_samples) % len(POI_CATEGORIES)
        is_home, is_office = categories == HOME_CATEGORY, categories == OFFICE_CATEGORY

        # A favorite POI is sampled like an exploration, but from the home or work district and with hashed, and
        # therefore constant, samples. The shift replaces some favorites by changing their hash key.
        replacement_samples = hash_to_uniform(city.seed, users, categories, _REPLACEMENT_HASH_SALT)
        is_replaced = is_shifted & (replacement_samples < FAVORITE_REPLACEMENT_PROBABILITY)
        favorite_keys = np.where(is_office, 0, favorite_samples > FIRST_FAVORITE_PROBABILITY) + 2 * is_replaced
        hashed_samples = hash_to_uniform(city.seed, users, categories, favorite_keys, np.arange(4)[:, None])
        is_near_work = is_office | (hashed_samples[3] < FAVORITE_NEAR_WORK_PROBABILITY)
        favorite_origins = np.where(is_near_work, self._work_districts[users], self._home_districts[users])

        is_exploring = (exploration_samples < EXPLORATION_PROBABILITY) & ~is_office
        location_samples = np.where(is_exploring, uniform_samples[3:], hashed_samples[:3])
        origins = np.where(is_exploring, self._next_districts[users], favorite_origins)
        districts = grid.sample_nearby_districts(origins, location_samples[:2])
        # The grid has no home POIs, so home visits sample an office, which is discarded below.
        pois = grid.sample_pois(np.maximum(categories, OFFICE_CATEGORY), districts, location_samples[2], is_shifted)

        self.next_categories[users] = np.where(is_home, HOME_CATEGORY, grid.categories[pois])
        self._next_districts[users] = np.where(is_home, self._home_districts[users], grid.districts[pois])
        self.next_pois[users] = np.where(is_home, HOME_POI, pois)
