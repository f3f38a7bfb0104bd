"""Lookup of the operator's POI that a position belongs to."""

from functools import lru_cache
from math import cos, hypot, inf, radians

from h3.api import basic_int as h3

DEFAULT_RADIUS_METERS = 130.0
"""A POI's coordinates are one point of a building, and the fixes have an error too."""
MAX_MATCH_COUNT = 3

_METERS_PER_DEGREE = 111_195.0
# (maximum radius, H3 resolution). Two rings around a cell contain every point within twice that radius of it.
_RESOLUTIONS = ((140, 9), (1000, 7), (inf, 5))
# Lookups are cached per tile. Every point of a tile is within the margin of its center.
_TILES_PER_DEGREE, _TILE_MARGIN_METERS = 4000, 25
_MAX_CACHED_TILES = 4096

_Circle = tuple[str, float, float, float]
"""A POI with its latitude, longitude and radius."""


def subtract_longitudes(lon: float, other_lon: float) -> float:
    """Return the difference in degrees, from -180 to 180."""
    return (lon - other_lon + 180.0) % 360.0 - 180.0


def compute_distance(lat: float, lon: float, other_lat: float, other_lon: float) -> float:
    """Return the distance in meters, by an equirectangular projection that is accurate over a few kilometers.

    >>> round(compute_distance(60, 179.9995, 60, -179.9995))
    56
    """
    if not -180.0 < (lon_difference := lon - other_lon) < 180.0:
        lon_difference = subtract_longitudes(lon, other_lon)
    return hypot(lat - other_lat, lon_difference * cos(radians(lat))) * _METERS_PER_DEGREE


class PoiIndex:
    """The circles of the POIs that have coordinates. A lookup does not depend on the order of insertion."""

    def __init__(self) -> None:
        self._cell_by_poi: dict[str, int] = {}
        self._circles_by_cell: dict[int, dict[str, _Circle]] = {}
        self._resolutions: set[int] = set()
        self._get_tile_circles = lru_cache(_MAX_CACHED_TILES)(self._find_tile_circles)

    def set_poi(self, poi: str, lat: float, lon: float, radius: float | None = None) -> None:
        """Add or move `poi`. `radius` is in meters."""
        self.remove_poi(poi)
        radius = radius or DEFAULT_RADIUS_METERS
        resolution = next(resolution for max_radius, resolution in _RESOLUTIONS if radius <= max_radius)
        self._resolutions.add(resolution)
        cell = self._cell_by_poi[poi] = h3.latlng_to_cell(lat, lon, resolution)
        self._circles_by_cell.setdefault(cell, {})[poi] = poi, lat, lon, radius

    def remove_poi(self, poi: str) -> None:
        self._get_tile_circles.cache_clear()
        if (cell := self._cell_by_poi.pop(poi, None)) is not None:
            del self._circles_by_cell[cell][poi]
            if not self._circles_by_cell[cell]:
                del self._circles_by_cell[cell]

    def find_nearest_pois(self, lat: float, lon: float) -> list[tuple[float, str]]:
        """Return the distance and id of the `MAX_MATCH_COUNT` nearest POIs whose circles contain the position."""
        circles = self._get_tile_circles(round(lat * _TILES_PER_DEGREE), round(lon * _TILES_PER_DEGREE))
        lon_scale = cos(radians(lat))  # `compute_distance` is inlined, since this is most of the detector's time.
        matches = [
            (distance, poi)
            for poi, poi_lat, poi_lon, radius in circles
            if (distance := hypot(lat - poi_lat, (lon - poi_lon) * lon_scale) * _METERS_PER_DEGREE) <= radius
        ]
        matches.sort()
        return matches[:MAX_MATCH_COUNT]

    def _find_tile_circles(self, tile_row: int, tile_column: int) -> list[_Circle]:
        """Return the circles that can be among the `MAX_MATCH_COUNT` nearest for a point of the tile.

        Their longitudes are unwrapped to within 180 degrees of the tile's.
        """
        lat, lon = tile_row / _TILES_PER_DEGREE, tile_column / _TILES_PER_DEGREE
        nearby_circles = sorted(
            (distance, circle)
            for resolution in self._resolutions
            for cell in h3.grid_disk(h3.latlng_to_cell(lat, lon, resolution), 2)
            for circle in self._circles_by_cell.get(cell, {}).values()
            if (distance := compute_distance(lat, lon, circle[1], circle[2])) <= circle[3] + _TILE_MARGIN_METERS
        )
        covering_distances = [
            distance for distance, circle in nearby_circles if distance <= circle[3] - _TILE_MARGIN_METERS
        ]
        max_distance = min(covering_distances[MAX_MATCH_COUNT - 1 :], default=inf) + 2 * _TILE_MARGIN_METERS
        return [
            (poi, poi_lat, poi_lon + 360 * round((lon - poi_lon) / 360), radius)
            for distance, (poi, poi_lat, poi_lon, radius) in nearby_circles
            if distance <= max_distance
        ]
