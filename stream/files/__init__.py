"""Event file input, shared by `publish`, `replay` and `embed`.

A `FileSource` provides the bytes, an `InputTable` detects the format and columns and yields chunks of rows, and a
`RowValidator` converts the rows to events. `read_events` sorts the events by time, and `read_visits` collects the
visits in arrays.
"""

from trailcast.stream.files.chunk import RejectedRow
from trailcast.stream.files.reader import read_events
from trailcast.stream.files.visit_arrays import VisitArrays, read_visits

__all__ = ["RejectedRow", "VisitArrays", "read_events", "read_visits"]
