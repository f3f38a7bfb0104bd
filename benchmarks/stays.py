"""Stay detection beside trackintel: F1 against reference stays, speed, and the width of POIs without a POI table."""

import argparse
import time
import warnings
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, combinations
from pathlib import Path
from statistics import median

import geopandas
import pandas
import trackintel

from trailcast.stream.files import read_events
from trailcast.stream.schema.events import Departure, PoiMetadataEvent, Position, Visit
from trailcast.stream.settings.input import InputSettings
from trailcast.stream.simulator import City, simulate_events
from trailcast.stream.stays import PoiIndex, StayState, close_stays, detect_stays
from trailcast.stream.stays.detector import MAX_ACCURACY_METERS
from trailcast.stream.stays.poi_index import compute_distance

MIN_REFERENCE_STAY_MS = 30 * 60_000
TRACKINTEL_DISTANCES_METERS = (50, 100)

Stays = dict[str, list[tuple[str | None, int, int]]]
"""Each user's (POI, start, end), in epoch milliseconds."""


def collect_stays(events: Iterable[object]) -> Stays:
    visits_by_user: dict[str, list[Visit]] = defaultdict(list)
    for event in events:
        if isinstance(event, Visit):
            visits_by_user[event.user].append(event)
        elif isinstance(event, Departure):
            visits_by_user[event.user][-1].end_ms = event.timestamp_ms
    return {
        user: [(visit.poi, visit.timestamp_ms, visit.end_ms or visit.timestamp_ms) for visit in visits]
        for user, visits in visits_by_user.items()
    }


def load_data(directory: Path | None) -> tuple[dict[str, list[Position]], PoiIndex, Stays]:
    """Return each user's fixes, the POI index and the reference stays."""
    if directory:
        fix_batches = read_events(
            [directory / "studentlife-fixes.csv.gz", directory / "studentlife-pois.csv"], InputSettings()
        )
        reference = collect_stays(chain.from_iterable(read_events([directory / "studentlife.csv.gz"], InputSettings())))
    else:
        city = City(users=24, days=30, apps_per_visit=0, departures=True)
        fix_batches = simulate_events(replace(city, fix_minutes=10))
        stays = collect_stays(chain.from_iterable(simulate_events(city)))
        reference = {user: [stay for stay in stays[user] if not str(stay[0]).startswith("h")] for user in stays}
    fixes, poi_index = defaultdict(list), PoiIndex()
    for event in chain.from_iterable(fix_batches):
        if isinstance(event, Position):
            fixes[event.user].append(event)
        elif isinstance(event, PoiMetadataEvent) and event.lat and event.lon:
            poi_index.set_poi(event.poi, event.lat, event.lon)
    return fixes, poi_index, reference


def run_trailcast(fixes: dict[str, list[Position]], poi_index: PoiIndex) -> tuple[Stays, float]:
    start, events = time.process_time(), []
    for positions in fixes.values():
        state = StayState()
        for position in positions:
            events += detect_stays(state, position, poi_index)
        events += close_stays(state)
    return collect_stays(events), time.process_time() - start


def run_trackintel(fixes: dict[str, list[Position]], poi_index: PoiIndex, meters: int) -> tuple[Stays, float]:
    """Use the same accuracy filter as Trailcast, and the nearest POI. Only `generate_staypoints` is timed."""
    users = list(fixes)
    rows = [
        (user_index, fix.timestamp_ms, fix.lat, fix.lon)
        for user_index, user in enumerate(users)
        for fix in fixes[user]
        if (fix.accuracy or 0) <= MAX_ACCURACY_METERS
    ]
    frame = pandas.DataFrame(rows, columns=["user_id", "tracked_at", "lat", "lon"])
    frame["tracked_at"] = pandas.to_datetime(frame["tracked_at"], unit="ms", utc=True)
    geometry = geopandas.points_from_xy(frame.pop("lon"), frame.pop("lat"), crs="EPSG:4326")
    position_fixes, start = trackintel.Positionfixes(frame, geometry=geometry), time.process_time()
    position_fixes, points = position_fixes.generate_staypoints(
        dist_threshold=meters, time_threshold=5, gap_threshold=60, include_last=True
    )
    seconds, stays = time.process_time() - start, defaultdict(list)
    # A staypoint lasts until the next fix elsewhere, so with sparse sampling every single fix would be one.
    fix_times = position_fixes.groupby("staypoint_id")["tracked_at"].agg(["min", "max", "count"]).query("count > 1")
    for point_id, first, last, _ in fix_times.itertuples():
        center, user = points.geometry[point_id], users[points["user_id"][point_id]]
        poi = next((poi for _, poi in poi_index.find_nearest_pois(center.y, center.x)), None)
        stays[user].append((poi, first.timestamp() * 1000, last.timestamp() * 1000))
    return stays, seconds


def compute_f1(detected: Stays, reference: Stays, fixes: dict[str, list[Position]], users: list[str]) -> float:
    """Match overlapping stays at the same POI one to one.

    Recall is over the reference stays of 30 minutes and two fixes or more. Precision is over the detected stays that
    overlap any reference stay.
    """
    expected_count = recalled_count = judged_count = matched_count = 0
    for user in users:
        times, stays, matched = [fix.timestamp_ms for fix in fixes[user]], reference.get(user, []), set()
        for poi, start, end in detected.get(user, []):
            overlapping = [stay for stay in stays if stay[1] <= end and start <= stay[2]]
            judged_count += bool(overlapping)
            if candidates := [stay for stay in overlapping if stay[0] == poi and stay not in matched]:
                matched.add(max(candidates, key=lambda stay: stay[2] - stay[1]))
        for stay in stays:
            _, start, end = stay
            if end - start >= MIN_REFERENCE_STAY_MS and bisect_right(times, end) - bisect_left(times, start) >= 2:
                expected_count, recalled_count = expected_count + 1, recalled_count + (stay in matched)
        matched_count += len(matched)
    recall, precision = recalled_count / expected_count, matched_count / judged_count
    return 2 * recall * precision / (recall + precision)


def measure_widths(stays: Stays, fixes: dict[str, list[Position]]) -> list[float]:
    """Return each POI's largest distance between two of its stays, each located at the median of its fixes."""
    centers_by_poi = defaultdict(list)
    for user, user_stays in stays.items():
        times = [fix.timestamp_ms for fix in fixes[user]]
        for poi, start, end in user_stays:
            stay_fixes = fixes[user][bisect_left(times, start) : bisect_right(times, end)]
            stay_fixes = [fix for fix in stay_fixes if (fix.accuracy or 0) <= MAX_ACCURACY_METERS]
            centers_by_poi[poi].append((median(fix.lat for fix in stay_fixes), median(fix.lon for fix in stay_fixes)))
    return [
        max((compute_distance(*first, *second) for first, second in combinations(centers, 2)), default=0)
        for centers in centers_by_poi.values()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory with the StudentLife files; without it, a simulated city")
    fixes, poi_index, reference = load_data(parser.parse_args().data)
    warnings.simplefilter("ignore")
    users, fix_count = sorted(fixes), sum(map(len, fixes.values()))
    results = {"Trailcast": run_trailcast(fixes, poi_index)}
    for meters in TRACKINTEL_DISTANCES_METERS:
        results[f"trackintel, {meters} m"] = run_trackintel(fixes, poi_index, meters)
    print(f"{fix_count:,} fixes of {len(users)} users\n")
    print("| Detector | F1, tuning users | F1, other users | F1, all | Fixes a second |\n|---|--:|--:|--:|--:|")
    for name, (stays, seconds) in results.items():
        scores = (compute_f1(stays, reference, fixes, group) for group in (users[::2], users[1::2], users))
        print(f"| {name} | {' | '.join(f'{score:.3f}' for score in scores)} | {fix_count / seconds:,.0f} |")
    widths = measure_widths(run_trailcast(fixes, PoiIndex())[0], fixes)
    print(f"\nWithout a POI table: {len(widths)} POIs, of which the widest spans {max(widths):.0f} m")


if __name__ == "__main__":
    main()
