"""The windowing job in Quix Streams: `python -m benchmarks.throughput_quix BROKER PREFIX STATE_DIR HISTORY ROUTING`.

It checks visits, drops repeated ids, keeps each user's open day and rolling sequence in durable state, and sends a
trail when the next day begins. Quix's own windows cannot follow each user's local day, so it uses keyed state.
Events may come with any key, so it groups them by user first; with ROUTING `keyed` it is spared that.
Unlike Trailcast, it closes no day by the clock.
"""

import sys
from datetime import date, datetime
from typing import Any

from quixstreams import Application, State

broker, prefix, state_dir, length = sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4])


def is_valid(event: dict[str, Any]) -> bool:
    return all(event.get(field) for field in ("user", "poi", "time", "id"))


def update_window(event: dict[str, Any], state: State) -> list[dict[str, Any]]:
    if "history" in event:  # The benchmark's way to initialize a history.
        state.set("history", event["history"])
        return []
    history = state.get("history", [])
    if any(seen[0] == event["id"] for seen in history):
        return []
    time = datetime.fromisoformat(event["time"])
    state.set("history", [*history[1 - length :], [event["id"], event["poi"], int(time.timestamp())]])
    day, trails = state.get("day"), []
    if day and day["day"] != time.date().isoformat():
        weekend = date.fromisoformat(day["day"]).weekday() >= 5
        trails.append(
            {"id": f"{event['user']}/{day['day']}/0", "user": event["user"], "part": 0, "weekend": weekend, **day}
        )
        day = None
    day = day or {"day": time.date().isoformat(), "visits": []}
    categories = {name: event.get(name, []) for name in ("poi_categories", "app_categories")}
    day["visits"].append({"id": event["id"], "poi": event["poi"], "time": event["time"], **categories})
    state.set("day", day)
    return trails


app = Application(
    broker, consumer_group=prefix + "peer", auto_offset_reset="earliest", state_dir=state_dir, loglevel="ERROR"
)
visits = app.dataframe(app.topic(prefix + "events", key_deserializer="str")).filter(is_valid)
if sys.argv[5] != "keyed":
    visits = visits.group_by("user")
visits.apply(update_window, stateful=True, expand=True).to_topic(app.topic(prefix + "trails", key_serializer="str"))
app.run()
