"""`trailcast backup`: write a consistent copy of a running service."""

import argparse
from pathlib import Path

from trailcast.stream.kafka.admin import acls, shared_settings
from trailcast.stream.kafka.backup.creation import create_backup
from trailcast.stream.kafka.backup.state_reader import list_reader_acls
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ("kafka",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="new directory for the backup")


def run(args: argparse.Namespace, settings: Settings) -> None:
    intake_group = acls.Acl("group", settings.kafka.prefix + "intake", ("Describe",))
    with acls.checked_access(settings.kafka, *list_reader_acls(settings.kafka), intake_group):
        manifest = create_backup(settings.kafka, shared_settings.read_stored_settings(settings.kafka), args.out)
    print(f"wrote a backup of {manifest.partition_count} partitions to {args.out}")
