"""A synthetic city of users and POIs, for demos, tests and benchmarks.

>>> visit = next(simulate_events(City(users=5, days=1)))[0]
>>> visit.id, visit.time[:10]
('v0', '2024-01-01')
"""

from trailcast.stream.simulator.city import City
from trailcast.stream.simulator.generator import simulate_events
from trailcast.stream.simulator.pois import get_closed_pois

__all__ = ["City", "get_closed_pois", "simulate_events"]
