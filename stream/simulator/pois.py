"""Simulated POIs: a square grid of districts, each with POIs of every public category."""

import math

import numpy as np

from trailcast.stream.simulator.city import POI_CATEGORIES, City
from trailcast.stream.simulator.sampling import SegmentSampler

POIS_PER_DISTRICT = 44
DISTRICT_SIZE_DEGREES = np.array([0.009, 0.013])  # Latitude and longitude; about 1 km each.
GRID_ORIGIN_DEGREES = np.array([48.0, 11.0])
PUBLIC_CATEGORY_COUNT = len(POI_CATEGORIES) - 1


class PoiGrid:
    """The public POIs. Those with the same category and district form a segment of consecutive indices.

    Attributes:
        side_length: The number of districts along each axis.
        categories: The index into `POI_CATEGORIES` of each POI.
        districts: The district index of each POI.
        coordinates: The latitude and longitude of each POI.
        closed_mask: Whether each POI closes on `City.shift_day`.
    """

    def __init__(self, city: City) -> None:
        rng = np.random.default_rng([city.seed, 0])
        poi_count = city.places
        self.side_length = max(1, math.isqrt(poi_count // POIS_PER_DISTRICT))
        self.district_count = self.side_length**2
        segment_count = PUBLIC_CATEGORY_COUNT * self.district_count
        segments = np.arange(poi_count) * segment_count // poi_count
        segment_starts = np.searchsorted(segments, np.arange(segment_count + 1))
        self.categories = segments // self.district_count + 1
        self.districts = segments % self.district_count
        self.coordinates = self.sample_coordinates(self.districts, rng)
        # Popularity follows Zipf's law within a segment. Ranks are shuffled, so POI ids do not reveal them.
        ranks = np.lexsort((rng.random(poi_count), segments)) - segment_starts[segments] + 1
        self.closed_mask = rng.permutation(poi_count) < poi_count // 3
        self._sampler_before_shift = SegmentSampler(1 / ranks, segment_starts)
        self._sampler_after_shift = SegmentSampler(~self.closed_mask / ranks, segment_starts)

    def sample_coordinates(self, districts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a uniformly distributed (latitude, longitude) row within each of `districts`."""
        cells = np.stack(np.divmod(districts, self.side_length), axis=1)
        return (GRID_ORIGIN_DEGREES + (cells + rng.random(cells.shape)) * DISTRICT_SIZE_DEGREES).round(6)

    def sample_nearby_districts(self, districts: np.ndarray, uniform_samples: np.ndarray) -> np.ndarray:
        """Displace `districts` by Laplace-distributed steps. `uniform_samples` has one row per grid axis."""
        log_tail = np.log(1 - np.abs(2 * uniform_samples - 1) + 1e-12)
        steps = np.rint(0.6 * np.sign(uniform_samples - 0.5) * log_tail).astype(np.int64)
        rows, columns = np.clip(np.divmod(districts, self.side_length) + steps, 0, self.side_length - 1)
        return rows * self.side_length + columns

    def sample_pois(
        self, categories: np.ndarray, districts: np.ndarray, uniform_samples: np.ndarray, is_shifted: np.ndarray
    ) -> np.ndarray:
        """Return a POI index per category and district, by popularity. Closed POIs are excluded where `is_shifted`."""
        segments = (categories - 1) * self.district_count + districts
        pois = self._sampler_before_shift.sample_indices(segments, uniform_samples)
        pois[is_shifted] = self._sampler_after_shift.sample_indices(segments[is_shifted], uniform_samples[is_shifted])
        return pois


def get_closed_pois(city: City) -> frozenset[str]:
    """Return the ids of the POIs that receive no visits from `city.shift_day` onward."""
    if city.shift_day is None:
        return frozenset()
    return frozenset(f"p{poi_index}" for poi_index in np.flatnonzero(PoiGrid(city).closed_mask))
