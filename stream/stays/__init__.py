"""Stays: their detection from GPS fixes, and the splitting of a visit into an arrival and a departure."""

from trailcast.stream.stays.departures import split_departures
from trailcast.stream.stays.detector import close_stays, detect_stays
from trailcast.stream.stays.poi_index import PoiIndex
from trailcast.stream.stays.state import StayState

__all__ = ["PoiIndex", "StayState", "close_stays", "detect_stays", "split_departures"]
