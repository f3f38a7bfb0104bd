"""Loading the served model into a worker, from the parts that it has not applied yet."""

from collections.abc import Callable
from functools import partial

from trailcast.fed_agg.messages import validate_model_config
from trailcast.learners.serving.poi_vector_table import EncodedChanges, PoiVectorTable
from trailcast.learners.serving.serving_model import ServingModel
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.serving.recommender import PreparedModel, Recommender
from trailcast.stream.settings import Settings


class ModelLoader:
    """Runs in its own thread. `run_on_loop` calls a function in the thread that ranks queries, and waits for it."""

    def __init__(
        self,
        settings: Settings,
        store: ModelStore,
        recommender: Recommender,
        run_on_loop: Callable[[Callable[[], None]], None],
    ) -> None:
        self._settings, self._store, self._recommender, self._run_on_loop = settings, store, recommender, run_on_loop
        self._table = recommender.scorer.model.poi_table
        self._last_part: str | None = None

    def activate_served_model(self) -> int:
        """Switch the recommender to the served model, and return its version."""
        return self._store.retry_served_read(self._activate_version)

    def update_index(self) -> None:
        self._table.update_index()

    def _activate_version(self, version: int) -> int | None:
        """Return `version` once it is active, or None if one of its blobs could not be read."""
        if not (base := self._store.read_base(version)):
            return None
        (model, parts), settings = base, self._settings
        validate_model_config("the served model", model.header.model_config, settings.get_model_config())
        model_settings = settings.scorer, settings.embedding, settings.random.seed
        # 1. Continue from the rows in use, or else fill a new table.
        table, part_names = self._table, parts.list_parts_after(self._last_part) if parts else None
        if part_names is None:
            table, part_names = PoiVectorTable(*model_settings), parts.list_all_parts() if parts else ()
            table.load_weights(model.weights)
        # 2. Apply all parts but the last. A worker that has missed versions thus takes several short steps.
        changes = EncodedChanges([], [])
        for index, name in enumerate(part_names):
            if table is not self._table:
                table.apply_changes(changes)
            elif index:
                self._run_on_loop(partial(table.apply_changes, changes))
                self._last_part = part_names[index - 1]
            if (part := self._store.read_part(name)) is None:
                return None
            changes = table.encode_changes(part)
        # 3. Apply the last part and switch the networks, between two batches of recommendations.
        serving_model = ServingModel(model.weights, *model_settings, table)
        self._run_on_loop(partial(self._switch_model, PreparedModel(version, serving_model), changes))
        self._table, self._last_part = table, parts.last_part if parts else None
        return version

    def _switch_model(self, prepared: PreparedModel, changes: EncodedChanges) -> None:
        prepared.serving_model.poi_table.apply_changes(changes)
        prepared.serving_model.attach_rows()
        self._recommender.activate_model(prepared)
