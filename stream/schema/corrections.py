"""The records of the `corrections` topic, which announce each applied `forget`, `retract` and `merge`."""

from trailcast.stream.schema.events import Correction, encode_event, get_event_key


def encode_correction(correction: Correction) -> tuple[bytes, bytes]:
    """Return the key, which is the user's or the POI's id, and the value, which is the event in the input schema."""
    return get_event_key(correction).encode(), encode_event(correction)
