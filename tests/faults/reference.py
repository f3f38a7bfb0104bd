"""Reference models of the output topics, derived from the documented contract. They import no service code.

The time at which a day closes depends on the wall clock, so the reference does not predict the part that contains a
visit. It requires each visit to be in exactly one trail, of the correct user and day.
"""

import json
from collections import Counter
from datetime import UTC, date, datetime

DISCARDED_ID_PREFIX = "discarded"
"""Starts the id of a visit that was aborted or deleted, and so must not appear in a trail."""
GPS_USER_PREFIX = "gps-"
"""Starts the id of a user who sends only fixes. The service chooses the ids of their visits."""
_COPIED_FIELDS = ("poi", "time", "end", "poi_categories")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def get_visit_id(user, visit_id, time):
    """Return the id under which the reference tracks a visit."""
    return f"{user} at {time}" if user.startswith(GPS_USER_PREFIX) else visit_id


class OutputReference:
    """Checks output records against `sent_visits`, a list that grows while the test runs.

    A conflicting record raises AssertionError at once. The `find_*` methods describe output that is still pending.
    `merge_targets` maps a merged user to the user whose trails may then hold their visits.
    """

    def __init__(self, sent_visits, erased_users=frozenset()):
        self._sent_visits, self._erased_users = sent_visits, erased_users
        self.merge_targets = {}
        self._received_visits = {}
        self.trails = {}
        self.trail_id_by_visit_id = {}
        self.recommendations = {}
        self.rejected_records = []
        self.resent_trail_count = 0
        self._verified_count = self._indexed_count = 0
        self._latest_visit_times, self._recommendation_times = {}, {}

    def add_trail(self, key, value):
        trail, user = json.loads(value), key.decode()
        trail_id = trail["id"]
        if trail_id in self.trails:
            assert value == self.trails[trail_id], f"Trail {trail_id} changed:\n{self.trails[trail_id]}\n{value}"
            self.resent_trail_count += 1
            return
        self.trails[trail_id] = value
        assert trail_id == f"{user}/{trail['day']}/{trail['part']}", f"Trail {trail_id} has an inconsistent id"
        assert trail["user"] == user, f"Trail {trail_id} has the record key of another user"
        is_weekend = date.fromisoformat(trail["day"]).weekday() >= 5
        assert trail["weekend"] == is_weekend, f"Trail {trail_id} must have weekend={is_weekend}"
        times = [_parse_time(visit) for visit in trail["visits"]]
        assert times and times == sorted(times), f"Trail {trail_id} is empty or not in time order"
        days = {time.date().isoformat() for time in times}
        assert days == {trail["day"]}, f"Trail {trail_id} contains visits of days {sorted(days)}"
        for visit in trail["visits"]:
            visit_id = get_visit_id(user, visit["id"], visit["time"])
            assert not visit_id.startswith(DISCARDED_ID_PREFIX), f"Trail {trail_id} contains discarded {visit_id}"
            other_trail_id = self.trail_id_by_visit_id.get(visit_id)
            assert other_trail_id is None, f"Visit {visit_id} is in both {other_trail_id} and {trail_id}"
            self.trail_id_by_visit_id[visit_id] = trail_id
            self._received_visits[visit_id] = visit | {"user": user}

    def add_recommendation(self, key, value):
        record = self.recommendations[key.decode()] = value and json.loads(value)
        self._recommendation_times[key.decode()] = _parse_time(record) if record else _EPOCH

    def clear_recommendations(self):
        self.recommendations.clear()
        self._recommendation_times.clear()

    def find_missing_visits(self, visit_count):
        """Describe each of the first `visit_count` visits that is in no trail yet.

        A visit that has passed is not compared again, because `add_trail` rejects any change to it.
        """
        descriptions = []
        for expected in self._sent_visits[self._verified_count : visit_count]:
            if actual := self._received_visits.get(expected["id"]):
                assert actual["user"] in (expected["user"], self._resolve_user(expected["user"])), (expected, actual)
                assert all(actual.get(name) == expected[name] for name in _COPIED_FIELDS if name in expected), (
                    expected,
                    actual,
                )
                assert set(actual["app_categories"]) <= {"Maps", *expected.get("app_categories", ())}, (
                    expected,
                    actual,
                )
                self._verified_count += not descriptions
            else:
                descriptions.append(f"{expected['id']} of {expected['user']} is in no trail")
        return descriptions

    def find_stale_recommendations(self, visit_count):
        """Describe each user whose last recommendation predates one of the first `visit_count` visits.

        `visit_count` must not decrease between calls.
        """
        visit_times = self._latest_visit_times
        for visit in self._sent_visits[self._indexed_count : visit_count]:
            visit_times[visit["user"]] = max(visit_times.get(visit["user"], _EPOCH), _parse_time(visit))
        self._indexed_count = visit_count
        return [
            f"{user} has a stale recommendation"
            for sender, visit_time in visit_times.items()
            if (user := self._resolve_user(sender)) not in self._erased_users
            and self._recommendation_times.get(user, _EPOCH) < visit_time
        ]

    def assert_complete(self):
        """Check the whole output. Call it after all events are sent and every day has closed."""
        mismatched_ids = self._received_visits.keys() ^ {visit["id"] for visit in self._sent_visits}
        assert not mismatched_ids, f"Visits are missing or unexpected: {sorted(mismatched_ids)}"
        part_counts = Counter(trail_id.rpartition("/")[0] for trail_id in self.trails)
        expected_ids = {f"{day}/{part}" for day, part_count in part_counts.items() for part in range(part_count)}
        assert self.trails.keys() == expected_ids, f"Trail parts are missing: {sorted(expected_ids - {*self.trails})}"
        for user, recommendation in self.recommendations.items():
            if recommendation:
                visit = self._received_visits[get_visit_id(user, recommendation["after"], recommendation["time"])]
                assert user not in self._erased_users, recommendation
                assert (self._resolve_user(visit["user"]), visit["time"]) == (user, recommendation["time"]), (
                    recommendation
                )

    def _resolve_user(self, user):
        return self.merge_targets.get(user, user)


class MergeReference:
    """Checks, from the JSON manifests of updates and models, that each update is merged exactly once."""

    def __init__(self):
        self.update_manifests = {}
        self.model_manifests = {}

    def add_manifest(self, key, value):
        if not value or not key.startswith((b"update/", b"model/")):
            return
        manifest = json.loads(value)
        header = manifest["note"]
        if key.startswith(b"update/"):
            first_manifest = self.update_manifests.setdefault((header["sender"], header["sequence"]), manifest)
            assert first_manifest["note"] == header, f"{key!r} has two headers for one sequence number"
            if manifest.get("chunks") != 0:  # An acknowledged update is rewritten without its data.
                assert first_manifest["checksum"] == manifest["checksum"], f"{key!r} has two checksums for {header}"
        else:  # An erasure rewrites a model's rows, but not its header.
            first_header = self.model_manifests.setdefault(header["number"], manifest)["note"]
            assert first_header == header, f"{key!r} has two headers: {first_header} and {header}"

    def count_merged_visits(self):
        """Return the newest verified model's visit count. Each model must add exactly the updates it newly lists."""
        previous_header = {"merged": {}, "visits": 0}
        for version in range(1, len(self.model_manifests) + 1):
            header, expected_count = self.model_manifests[version]["note"], previous_header["visits"]
            for sender, last_update in header["merged"].items():
                previous_sequence = previous_header["merged"].get(sender, {"sequence": 0})["sequence"]
                increment = last_update["sequence"] - previous_sequence
                assert increment in (0, 1), f"Model {version} advances the sequence of {sender} by {increment}"
                if not increment:
                    continue
                if not (manifest := self.update_manifests.get((sender, last_update["sequence"]))):
                    return previous_header["visits"]  # The update's manifest has not been consumed yet.
                if last_update["outcome"] == "merged":
                    expected_count += manifest["note"]["visits"]
            assert header["visits"] == expected_count, (
                f"Model {version} has visits={header['visits']}, expected {expected_count}"
            )
            previous_header = header
        return previous_header["visits"]


def _parse_time(record):
    return datetime.fromisoformat(record["time"])
