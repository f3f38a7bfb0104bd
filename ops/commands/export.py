"""`trailcast export`: write every user's current recommendation to a file."""

import argparse
from contextlib import closing
from pathlib import Path

from trailcast.errors import UsageError
from trailcast.ops.commands.model import load_service_settings
from trailcast.stream.kafka.admin import acls
from trailcast.stream.kafka.backup.export import compute_recommendations
from trailcast.stream.kafka.backup.state_reader import list_reader_acls
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.offline.recommendation_export import write_recommendations
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ("recommendations", "kafka")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .parquet, .csv or .jsonl file")


def run(args: argparse.Namespace, settings: Settings) -> None:
    poi_topic = acls.Acl("topic", settings.kafka.topic_names.pois, ("Read",))
    with acls.checked_access(settings.kafka, *list_reader_acls(settings.kafka), poi_topic):
        with closing(ModelStore(settings.kafka)) as model_store:
            model = model_store.read_served_model()
        settings = load_service_settings(settings, model)
        if not settings.recommendations.score:
            raise UsageError("the service runs with --no-score, so it has no recommendations")
        user_count = write_recommendations(args.out, compute_recommendations(settings, model))
    print(f"wrote the recommendations of {user_count:,} users from model {model.version} to {args.out}")
