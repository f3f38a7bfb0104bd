"""Replays event files and writes the outputs, the model and the report to a directory."""

import itertools
import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from trailcast.errors import UsageError
from trailcast.ops.pages.report import write_report
from trailcast.stream import files
from trailcast.stream.evaluation.report import ReplayEvaluator
from trailcast.stream.offline import saved_model
from trailcast.stream.offline.public_model import select_public_model
from trailcast.stream.offline.replay import Replay, ReplayOutputs, attach_next_visit_times
from trailcast.stream.offline.vector_export import open_private_file
from trailcast.stream.schema.events import Event, EventValidationError
from trailcast.stream.schema.outputs import RejectedRecord, encode_json
from trailcast.stream.schema.timestamps import get_timezone, parse_timestamp
from trailcast.stream.serving.recommender import PredictionTime
from trailcast.stream.settings import Settings
from trailcast.stream.stays import split_departures

_APPLIED_TYPES = ("visit", "app", "departure", "position", "poi", "forget", "retract", "merge")
_DROPPED_OUTCOMES = ("duplicate", "erased", "skipped")


class OutputWriter:
    """Writes a replay's three JSON Lines files and counts their contents. `stack` closes the files."""

    def __init__(self, output_directory: Path, stack: ExitStack) -> None:
        self._recommendations_file = stack.enter_context(open_private_file(output_directory / "recommendations.jsonl"))
        self._trails_file = stack.enter_context(open_private_file(output_directory / "trails.jsonl"))
        self._rejected_file = stack.enter_context(open_private_file(output_directory / "rejected.jsonl"))
        self.input_count = self.trail_count = self._visit_count = 0
        self._users: set[str] = set()
        self._pois: set[str] = set()
        self.rejected_counts = Counter[str]()

    def write_outputs(self, outputs: ReplayOutputs) -> None:
        self._recommendations_file.write(b"\n".join([*outputs.records, b""]))
        _write_json_lines(self._trails_file, outputs.trails)
        for trail in outputs.trails:
            self.trail_count += 1
            self._visit_count += len(trail.visits)
            self._users.add(trail.user)
            self._pois.update(visit.poi for visit in trail.visits)
        for record in outputs.rejected:
            self._write_rejected_record(record)

    def filter_rejected_rows(self, rows: Iterable[Event | files.RejectedRow]) -> Iterator[Event]:
        """Yield the events in `rows`, and write each rejected row to `rejected.jsonl`."""
        for row in rows:
            self.input_count += 1
            if isinstance(row, files.RejectedRow):
                record = RejectedRecord(
                    reason=row.reason,
                    field=row.field,
                    detail=row.detail,
                    topic=str(row.file),
                    partition=None,
                    offset=row.line,
                )
                self._write_rejected_record(record)
            else:
                yield row

    def count_trail_contents(self) -> dict[str, int]:
        return {"visits": self._visit_count, "users": len(self._users), "pois": len(self._pois)}

    def _write_rejected_record(self, record: RejectedRecord) -> None:
        _write_json_lines(self._rejected_file, [record])
        self.rejected_counts[record.reason] += 1


def replay_files(
    paths: Sequence[Path],
    output_directory: Path,
    settings: Settings,
    freeze_at: str | None = None,
    known_time: bool = False,
    include_private: bool = False,
    new_only: bool = False,
) -> dict[str, Any]:
    """Replay the events in `paths`, write the results to `output_directory`, and return the report.

    Training stops at the event time `freeze_at`. With `known_time`, each recommendation is computed for the time of
    the user's next visit. With `include_private`, `vectors.txt` also lists the POIs that are not public. With
    `new_only`, recommendations hold only POIs that the user has not visited.
    """
    start_time, freeze_time_ms = time.monotonic(), _parse_freeze_time_ms(freeze_at, settings)
    batches = iter(files.read_events(paths, settings.inputs))
    first_batch = next(batches, [])  # An unreadable file fails here, before earlier results are overwritten.
    replay = Replay(settings, freeze_time_ms)
    catalog = replay.recommender.catalog
    evaluator = ReplayEvaluator(discovery_catalog=catalog if new_only else None)
    replay.recommender.new_only = new_only
    output_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        writer = OutputWriter(output_directory, stack)
        rows = itertools.chain(first_batch, itertools.chain.from_iterable(batches))
        events = split_departures(writer.filter_rejected_rows(rows))
        timed_events = attach_next_visit_times(events) if known_time else ((event, None) for event in events)
        _process_events(timed_events, replay, writer, evaluator)

    model = replay.aggregator.served
    state = saved_model.SavedState.from_partitions([store.rows for store in replay.stores], settings)
    saved_model.save_model(output_directory / "model", model, state)
    exported_model = model if include_private else select_public_model(model, catalog)
    saved_model.save_vectors([output_directory / "vectors.txt"], exported_model, catalog, settings)
    report = evaluator.build_report() | ({} if settings.recommendations.score else writer.count_trail_contents())
    report |= {
        "files": [path.name for path in paths],
        "top": settings.recommendations.top,
        "freeze_at": freeze_at,
        "known_time": known_time,
        "events": dict(sorted(replay.event_counts.items())),
        "records": writer.input_count,
        "outcomes": _count_outcomes(replay.event_counts, writer.rejected_counts.total()),
        "trails": writer.trail_count,
        "rejected": dict(sorted(writer.rejected_counts.items())),
        "models": model.version,
        "updates": dict(sorted(replay.aggregator.outcome_counts.items())),
    }
    (output_directory / "report.json").write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    write_report(report | {"seconds": round(time.monotonic() - start_time, 1)}, output_directory / "report.html")
    return report


def _process_events(
    timed_events: Iterable[tuple[Event, PredictionTime | None]],
    replay: Replay,
    writer: OutputWriter,
    evaluator: ReplayEvaluator,
) -> None:
    progress = tqdm(timed_events, "replaying", unit=" events", delay=3, mininterval=2, leave=False)
    for outputs in replay.process_events(progress):
        writer.write_outputs(outputs)
        for user_id in outputs.erased_users:
            evaluator.erase_user(user_id)
        evaluator.record_requests(outputs.requests, outputs.recommendations)
    writer.write_outputs(replay.finish_stream())


def _count_outcomes(event_counts: Counter[str], rejected_count: int) -> dict[str, int]:
    """Return the number of input records with each outcome. Every record has exactly one."""
    applied_count = sum(event_counts[event_type] for event_type in _APPLIED_TYPES)
    return {
        "applied": applied_count,
        **{name: event_counts[name] for name in _DROPPED_OUTCOMES},
        "rejected": rejected_count,
    }


def _write_json_lines(file: BinaryIO, records: Iterable[Any]) -> None:
    file.write(b"".join([encode_json(record) + b"\n" for record in records]))


def _parse_freeze_time_ms(freeze_at: str | None, settings: Settings) -> int | None:
    try:
        return None if freeze_at is None else parse_timestamp(freeze_at, get_timezone(settings.inputs.timezone))[1]
    except EventValidationError as error:
        raise UsageError(f"--freeze-at {freeze_at!r}: {error.detail}") from None
