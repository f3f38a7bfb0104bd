"""`trailcast restore`: load a backup under an unused prefix."""

import argparse
import shlex
from pathlib import Path

from trailcast.ops.settings import build_settings, flatten_settings, iter_settings, read_setting_values
from trailcast.stream.backup.directory import Backup
from trailcast.stream.kafka.backup.restoration import RestoreResult, restore_backup
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = Settings.__struct_fields__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="directory that `trailcast backup` wrote")


def run(args: argparse.Namespace, settings: Settings) -> None:
    backup = Backup(args.directory)
    settings = build_settings(backup.manifest.settings | read_setting_values(args))
    result = restore_backup(backup, settings)
    print(f"restored {result.user_count:,} users to {settings.windows.partitions} partitions")
    if result.is_retraining:
        print("the model's shape differs from the backup's, so the learners will train a new model on the histories")
    if not result.resumed_topics:
        print("the backup's input topics are not on this cluster, so the new input is read from its beginning")
    if backup.manifest.is_holding_trails:
        print("trails are held until `trailcast cutover release`")
    print(f"start the service with these settings: {_format_run_flags(backup, settings, result)}")


def _format_run_flags(backup: Backup, settings: Settings, result: RestoreResult) -> str:
    """Return the flags on which the restored state depends, except those with default values."""
    names = {*backup.manifest.settings, *settings.get_model_config(), "prefix", "partitions", "shards", "input_topics"}
    own_topics = {settings.kafka.topic_names.events, settings.kafka.topic_names.backfill}
    input_topics = tuple(sorted({*settings.kafka.input_topics, *result.resumed_topics} - own_topics))
    values = flatten_settings(settings) | {"input_topics": input_topics}
    return shlex.join(
        setting.format_argument(values[setting.name])
        for setting in iter_settings()
        if setting.name in names and values[setting.name] != setting.default
    )
