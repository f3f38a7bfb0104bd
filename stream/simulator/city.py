"""Simulation parameters, and the POI and app categories that all simulated cities share."""

from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

from trailcast.errors import UsageError


class PoiCategory(NamedTuple):
    """A simulated POI category.

    Attributes:
        app_category: The app category that users tend to use before a visit to this category.
        peak_hours: The local hours at which visits are most frequent.
        weekday_weight: The relative visit frequency from Monday to Friday.
        weekend_weight: The relative visit frequency on Saturday and Sunday.
        duration_factor: The visit duration, relative to the user's mean interval between visits.
    """

    name: str
    app_category: str
    peak_hours: tuple[float, ...]
    weekday_weight: float
    weekend_weight: float
    duration_factor: float


POI_CATEGORIES = (
    PoiCategory("Home (private)", "Smart Home", (7, 19, 22), 1.6, 2.0, 1.5),
    PoiCategory("Office", "Business", (8.5, 10, 14), 3.5, 0.1, 1.8),
    PoiCategory("Café", "News", (8, 15), 1.2, 1.4, 0.5),
    PoiCategory("Restaurant", "Food & Drink", (12.5, 19.5), 1.5, 1.8, 0.8),
    PoiCategory("Train Station", "Navigation", (8, 17.5), 1.3, 0.4, 0.3),
    PoiCategory("Gym", "Health & Fitness", (7, 18), 0.9, 0.7, 0.8),
    PoiCategory("Supermarket", "Finance", (11, 18), 0.7, 1.1, 0.5),
    PoiCategory("Bar", "Social", (20, 22.5), 0.7, 1.6, 1.2),
    PoiCategory("Park", "Weather", (11, 16), 0.4, 1.6, 1.0),
    PoiCategory("Shopping Mall", "Shopping", (13, 17), 0.3, 1.4, 1.0),
    PoiCategory("Cinema", "Video", (20,), 0.4, 1.1, 1.2),
    PoiCategory("Museum", "Travel", (13,), 0.2, 1.1, 1.1),
)
HOME_CATEGORY, OFFICE_CATEGORY = 0, 1  # Indices into POI_CATEGORIES.
APP_CATEGORIES = (*(category.app_category for category in POI_CATEGORIES), "Music", "Games", "Messaging", "Photography")


@dataclass(frozen=True)
class City:
    """Simulation parameters. The field names are the flags of `trailcast simulate`.

    Equal parameters produce equal events, and increasing `days` only appends events. The app, departure and
    fix parameters do not affect the time or POI of any visit.

    Attributes:
        users: The number of users.
        days: The number of simulated days, beginning on `start`.
        places: The number of public POIs. Each user also has a home POI.
        visits_per_day: The approximate mean per user.
        apps_per_visit: The mean number of app uses per visit.
        app_events: Whether the app uses after a visit's first are separate events, rather than part of the visit.
        app_link: Whether the apps used during a visit correlate with the category of the next visit.
        shift_day: The zero-based day on which a third of the public POIs close and user preferences change.
        departures: Whether each visit is followed by a departure event.
        fix_minutes: If it is set, users send a GPS fix at this interval during each stay instead of visits and
            departures, and the events begin with the metadata of the public POIs.
    """

    users: int = 200
    days: int = 28
    places: int = 400
    seed: int = 0
    start: date = date(2024, 1, 1)
    visits_per_day: float = 4.0
    apps_per_visit: float = 2.0
    app_events: bool = True
    app_link: bool = True
    shift_day: int | None = None
    departures: bool = False
    fix_minutes: float | None = None

    def __post_init__(self) -> None:
        limits = {
            "users": (1, 100_000_000),
            "places": (len(POI_CATEGORIES), 100_000_000),
            "days": (1, (date(2105, 1, 1) - self.start) // timedelta(days=1)),
            "seed": (0, 2**63),
            "visits_per_day": (0.001, 1000),
            "apps_per_visit": (0, 1000),
            "shift_day": (0, 50_000),
            "fix_minutes": (0.1, 1440),
            "start": (date(1971, 1, 1), date(2104, 1, 1)),
        }
        for name, (minimum, maximum) in limits.items():
            if (value := getattr(self, name)) is not None and not minimum <= value <= maximum:
                raise UsageError(f"simulation parameter {name} must be from {minimum} to {maximum}, not {value}")
