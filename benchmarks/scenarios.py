"""The simulated cities of the drift benchmark. The shift was fixed before the detector was tuned, on seeds from 100."""

from trailcast.stream.simulator import City

SEEDS = (1, 2, 3)
SHIFT_DAY = 28
YEAR = City(users=50, days=365, places=200, seed=1, visits_per_day=20, app_events=False)
"""Busy enough for every bounded buffer to fill well before the year ends."""


def create_shifting_city(seed: int) -> City:
    """After four weeks a third of the places close and habits change. Three more weeks follow."""
    return City(users=200, days=SHIFT_DAY + 21, places=400, seed=seed, app_events=False, shift_day=SHIFT_DAY)


def create_small_city(seed: int, shift_day: int | None) -> City:
    """A city with about 400 visits a day."""
    return City(users=100, days=SHIFT_DAY + 14, places=150, seed=seed, app_events=False, shift_day=shift_day)


def create_steady_city(seed: int) -> City:
    return City(users=200, days=SHIFT_DAY + 21, places=400, seed=seed, app_events=False)
