"""The in-process Python API: a trained model with its user histories."""

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from trailcast.errors import TrailcastError
from trailcast.ops import settings as all_settings
from trailcast.ops.replay_runner import replay_files
from trailcast.stream.decoding import EventParser
from trailcast.stream.offline import saved_model
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.events import EventValidationError
from trailcast.stream.schema.outputs import Recommendation, ScoredPoi
from trailcast.stream.serving.queries import QueryService
from trailcast.stream.serving.query_options import Position, QueryOptions
from trailcast.stream.serving.responses import ExplainedRecommendation

Id = str | int
PathArgument = str | PathLike[str]


class Predictor:
    """Created by `replay` or `load`. `report` is the content of the replay's `report.json`, or None."""

    def __init__(self, directory: Path, settings: Mapping[str, Any]) -> None:
        model, state = saved_model.load_model(directory)
        if not state.partitions:
            raise TrailcastError(f"{directory} has weights but no users or POIs; load the output directory of a replay")
        resolved_settings = all_settings.build_settings(state.settings | dict(settings))
        self._parser = EventParser(resolved_settings.inputs)
        self._replay = Replay.from_saved_state(resolved_settings, model, state.partitions)
        self._queries = QueryService(resolved_settings, self._replay.partitions.__getitem__, self._replay.recommender)
        report_path = directory / "report.json"
        self.report: dict[str, Any] | None = json.loads(report_path.read_bytes()) if report_path.exists() else None

    def predict(
        self,
        user: Id | None,
        top: int = 10,
        *,
        at: str | datetime | None = None,
        category: str | Iterable[str] | None = None,
        exclude: Id | Iterable[Id] = (),
        new: bool = False,
        near: Position | None = None,
        radius: float = 1000,
        tag: str | Iterable[str] | None = None,
        open: bool = False,
        position: Position | None = None,
        history: Iterable[Mapping[str, Any]] = (),
        explain: bool = False,
    ) -> Recommendation:
        """Return the `top` most probable next POIs and categories. An unknown `user` gets popular POIs.

        Args:
            user: A user id, or None for an anonymous session.
            at: The time of the next visit.
            category: Only POIs with any of these categories.
            exclude: Ids of POIs to leave out.
            new: Only POIs that the user has not visited.
            near: Only POIs within `radius` meters of this latitude and longitude.
            tag: Only POIs with all of these tags.
            open: Only POIs whose opening hours include `at`, or else the current time.
            position: The user's present latitude and longitude. It changes scores.
            history: The visits of an anonymous session, in the schema of events. They are not stored.
            explain: Whether to return an `ExplainedRecommendation`, whose POIs have `reasons`.

        Raises:
            ValueError: An argument is invalid.
        """
        options = QueryOptions(
            top=top,
            at=_format_datetime(at),
            position=position,
            explain=explain,
            categories=_list_names(category),
            tags=_list_names(tag),
            is_open=open,
            exclude=_list_names(exclude),
            new=new,
            near=near,
            radius=radius,
        )
        visits = self._queries.parse_history(list(history))
        return _convert_recommendation(self._queries.get_recommendation(_format_user(user), options, visits), explain)

    def rank(
        self,
        user: Id | None,
        pois: Id | Iterable[Id],
        *,
        at: str | datetime | None = None,
        position: Position | None = None,
        history: Iterable[Mapping[str, Any]] = (),
        explain: bool = False,
    ) -> Recommendation:
        """Return exactly `pois`, at most 1,000, best first and with scores that sum to 1.

        A POI that `user` may not see scores like an unknown one. The other arguments are those of `predict`.
        """
        options = QueryOptions(at=_format_datetime(at), position=position, explain=explain)
        visits = self._queries.parse_history(list(history))
        ranking = self._queries.rank_pois(_format_user(user), _list_names(pois), options, visits)
        return _convert_recommendation(ranking, explain)

    def observe(self, event: Mapping[str, Any]) -> None:
        """Apply an event, in the input topic's schema, to the histories and statistics. Weights do not change."""
        try:
            validated_event = self._parser.parse_fields(event)
        except EventValidationError as error:
            raise ValueError(error.detail) from None
        for rejected in self._replay.process_event(validated_event).rejected:
            raise ValueError(rejected.detail)
        self._replay.complete_pending_work()

    def describe_poi(self, poi: Id) -> dict[str, Any]:
        """Return the metadata, visitor count and visibility of `poi`. Raises KeyError if it is unknown."""
        if (status := self._queries.get_poi_status(str(poi))) is None:
            raise KeyError(poi)
        return status

    def similar(self, poi: Id, top: int = 10) -> list[ScoredPoi]:
        """Return the `top` public POIs nearest to `poi` by LocationTrails vector. Raises KeyError if it is unknown."""
        if (nearest := self._queries.find_similar_pois(str(poi), top)) is None:
            raise KeyError(poi)
        return msgspec.convert(nearest, list[ScoredPoi])


def replay(
    files: PathArgument | Sequence[PathArgument],
    out: PathArgument | None = None,
    *,
    freeze_at: str | datetime | None = None,
    known_time: bool = False,
    include_private: bool = False,
    new: bool = False,
    **settings: Any,
) -> Predictor:
    """Run `trailcast replay` on `files`, and return the trained model. Without `out`, no file is kept."""
    paths = [Path(file) for file in ([files] if isinstance(files, str | PathLike) else files)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(out or temporary_directory)
        replay_files(
            paths,
            output_directory,
            all_settings.build_settings(settings),
            _format_datetime(freeze_at),
            known_time,
            include_private,
            new,
        )
        return Predictor(output_directory, {})


def load(folder: PathArgument, **settings: Any) -> Predictor:
    """Load `folder`, the output directory of a replay or a backup. `settings` override those stored in it."""
    return Predictor(Path(folder), settings)


def _format_datetime(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else value


def _format_user(user: Id | None) -> str | None:
    return None if user is None else str(user)


def _list_names(names: Id | Iterable[Id] | None) -> list[str]:
    """Return one id or name, or several, as a list of strings. None and "" mean none."""
    values = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return [str(value) for value in values if value is not None and value != ""]


def _convert_recommendation(fields: dict[str, Any], is_explained: bool) -> Recommendation:
    return msgspec.convert(fields, ExplainedRecommendation if is_explained else Recommendation)
