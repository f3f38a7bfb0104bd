"""Helpers for tests that read event files."""

from trailcast.stream.files import read_events
from trailcast.stream.settings.input import InputSettings


def read_all_events(*paths, **settings):
    """Return the events and rejected rows of `paths` as one list."""
    return [event for batch in read_events(paths, InputSettings(**settings)) for event in batch]
