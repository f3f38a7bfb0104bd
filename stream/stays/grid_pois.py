"""POIs for stays away from the operator's POIs: cells of the H3 grid, which have fixed ids and cannot grow."""

from h3.api import basic_int as h3

from trailcast.stream.stays.poi_index import compute_distance

GRID_POI_PREFIX = "h3:"
MAX_GRID_POI_RADIUS_METERS = 80
"""A known cell never assigns a stay to a grid POI whose center is farther away."""

_POI_RESOLUTION = 10  # Cells are about 150 m wide.
_KNOWN_CELL_RESOLUTION = 12  # Cells are about 20 m wide.
_MAX_KNOWN_CELL_DISTANCE_METERS = 45
_MAX_KNOWN_CELLS = 24


def assign_grid_poi(known_cells: list[int], lat: float, lon: float) -> tuple[str, tuple[float, float]]:
    """Return the id and center of the grid POI for a stay at `lat` and `lon`.

    Args:
        known_cells: The small cells of the user's earlier stays, least recently used first. It is updated. A stay near
            a known cell gets that cell's POI, so that noise does not split a home on the border of two POIs.
    """
    nearby_cells = [
        (distance, known_cell)
        for known_cell in known_cells
        if (distance := compute_distance(lat, lon, *h3.cell_to_latlng(known_cell))) <= _MAX_KNOWN_CELL_DISTANCE_METERS
        and compute_distance(lat, lon, *h3.cell_to_latlng(_get_poi_cell(known_cell))) <= MAX_GRID_POI_RADIUS_METERS
    ]
    known_cell = min(nearby_cells)[1] if nearby_cells else h3.latlng_to_cell(lat, lon, _KNOWN_CELL_RESOLUTION)
    known_cells[:] = [*(other for other in known_cells if other != known_cell), known_cell][-_MAX_KNOWN_CELLS:]
    cell = _get_poi_cell(known_cell)
    center_lat, center_lon = h3.cell_to_latlng(cell)
    return f"{GRID_POI_PREFIX}{cell:x}", (round(center_lat, 6), round(center_lon, 6))


def _get_poi_cell(known_cell: int) -> int:
    return h3.cell_to_parent(known_cell, _POI_RESOLUTION)
