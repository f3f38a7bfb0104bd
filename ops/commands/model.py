"""`trailcast model`: list, show, export, import and roll back the service's models."""

import argparse
import json
from collections.abc import Mapping
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trailcast.errors import TrailcastError, UsageError
from trailcast.fed_agg import serialization
from trailcast.fed_agg.messages import Model
from trailcast.ops.commands.deployment import prepare_deployment
from trailcast.ops.settings import build_settings, flatten_settings
from trailcast.stream.kafka.admin import acls, model_operations, pending_import, shared_settings, state_import
from trailcast.stream.kafka.stores.catalog_reader import CatalogReader
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.offline import saved_model
from trailcast.stream.offline.public_model import select_public_model
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ("kafka",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("list", "show", "export", "import", "rollback"))
    parser.add_argument(
        "target",
        nargs="?",
        metavar="NUMBER|DIR",
        help="show, export: model number [served model]; rollback: model number [previous model]; import: directory",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="export: directory for the weights and POI vectors")
    parser.add_argument("--include-private", action="store_true", help="export: keep private POIs and category names")


def run(args: argparse.Namespace, settings: Settings) -> None:
    if args.action == "import" and not args.target:
        raise UsageError("import requires DIR, a directory written by `replay` or `model export`")
    if args.action == "export" and not args.out:
        raise UsageError("export requires --out DIR")
    if args.action == "import":
        _import_directory(Path(args.target), settings)
        return
    required_acls = model_operations.get_required_acls(settings, args.action)
    with acls.checked_access(settings.kafka, *required_acls), closing(ModelStore(settings.kafka)) as store:
        match args.action:
            case "list":
                _print_models(store)
            case "show":
                print(json.dumps(describe_model(_read_model(store, args.target, store.served_version)), indent=2))
            case "export":
                model = _read_model(store, args.target, store.served_version)
                _export_model(model, args.out, settings, args.include_private)
            case "rollback":
                model = _read_model(store, args.target, store.rollback_version)
                version = model_operations.request_model_install(
                    settings, store, model, f"rollback to {model.version}", model.header.weights_version
                )
                print(f"serving model {version}, with the weights of {model.version}")


def build_settings_from(settings: Settings, stored_values: Mapping[str, Any]) -> Settings:
    """Return `settings` with `stored_values`, by setting name, in place of its own."""
    return build_settings(flatten_settings(settings) | dict(stored_values))


def load_service_settings(settings: Settings, model: Model) -> Settings:
    """Return `settings` with the values that the service's workers and `model` use."""
    return build_settings_from(
        settings, shared_settings.read_stored_settings(settings.kafka) | model.header.model_config
    )


def describe_model(model: Model) -> dict[str, Any]:
    """Return the JSON object that `model show` prints. Its keys are a public interface."""
    header, arrays = model.header, serialization.flatten_weights(model.weights)
    return {
        "number": header.version,
        "shape": header.model_config,
        "merged": {
            sender: {
                "sequence": state.sequence,
                "model": state.model_version,
                "outcome": state.outcome,
                "checks": state.is_evaluator,
            }
            for sender, state in header.sender_states.items()
        },
        "visits": header.visit_count,
        "since": header.min_base_version,
        "installed": header.installed_version,
        "weights_of": header.weights_version,
        "origin": header.origin,
        "pois": len(model.last_updated_versions.keys),
        "arrays": {name: array.shape for name, array in arrays.items() if ".keys/" not in name},
    }


def _read_model(store: ModelStore, version_argument: str | None, default_version: int) -> Model:
    if version_argument and not version_argument.isdecimal():
        raise UsageError(f"expected a model number, got {version_argument!r}")
    version = int(version_argument) if version_argument else default_version
    if not version or not (model := store.read_model(version)):
        requested = f"model {version}" if version_argument else "such model"
        stored_versions = ", ".join(map(str, store.versions)) or "none"
        raise TrailcastError(f"there is no {requested}; those kept are: {stored_versions}")
    return model


def _print_models(store: ModelStore) -> None:
    print(f"{'model':>6}  {'state':9}  {'published (UTC)':19}  {'visits':>12}  origin")
    served_version = store.served_version
    for version in store.versions:
        header, publish_time = store.get_header(version), datetime.fromtimestamp(store.get_publish_time(version), UTC)
        state = "served" if version == served_version else "candidate" if version > served_version else "kept"
        print(f"{version:6}  {state:9}  {publish_time:%Y-%m-%d %H:%M:%S}  {header.visit_count:12,}  {header.origin}")


def _import_directory(directory: Path, settings: Settings) -> None:
    """Import a model and its users. If the service is not running, leave them in Kafka for its next start."""
    model, state = saved_model.load_model(directory)
    kafka, state_settings = settings.kafka, build_settings_from(settings, state.settings)
    with prepare_deployment(settings, kafka.topic_names.models):
        has_workers = model_operations.has_workers(kafka)
        if state.partitions and not has_workers:
            raise UsageError("no worker runs on this broker; a replay contains personal data, so import it on a site")
        with acls.checked_access(kafka, *model_operations.get_required_acls(settings, "import")):
            if has_workers and not model_operations.is_worker_running(kafka):
                pending_import.queue_import(state_settings, model, state)
                print("the service is not running; it completes the import when it starts, and logs the counts")
                return
            with closing(ModelStore(kafka)) as store:
                print(f"serving model {model_operations.request_model_install(settings, store, model, 'import')}")
            if state.partitions:
                counts = state_import.complete_import(kafka, state_import.send_state(state_settings, state))
                print(*state_import.format_counts(counts), sep="\n")


def _export_model(model: Model, output_directory: Path, settings: Settings, include_private: bool) -> None:
    if not model_operations.has_workers(settings.kafka):  # A hub, whose model has only public POIs.
        saved_model.save_model(output_directory, model)
        print(
            f"wrote model {model.version} to {output_directory}; "
            "this broker has no POI ids, so export the vectors on a site"
        )
        return
    settings = load_service_settings(settings, model)
    with closing(CatalogReader(settings)) as catalog_reader:
        catalog = catalog_reader.read_catalog()
    if not include_private:
        model = select_public_model(model, catalog)
    saved_model.save_model(output_directory, model)
    vector_paths = [output_directory / "vectors.txt", output_directory / "vectors.npz"]
    saved_model.save_vectors(vector_paths, model, catalog, settings)
    print(f"wrote model {model.version} and its POI vectors to {output_directory}")
