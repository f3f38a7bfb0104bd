"""`trailcast cutover`: hold a deployment's trails before a backup, and release them in its successor."""

import argparse

from trailcast.stream.kafka.admin import acls
from trailcast.stream.kafka.backup.trail_hold import set_trail_hold
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ("kafka",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", choices=("hold", "release"), help="hold: keep serving, but close no day; release: close days again"
    )


def run(args: argparse.Namespace, settings: Settings) -> None:
    kafka, is_held = settings.kafka, args.action == "hold"
    required_acls = (
        acls.Acl("topic", kafka.topic_names.event_batches, ("Write",)),
        acls.Acl("group", kafka.prefix + "worker", ("Describe",)),
    )
    with acls.checked_access(kafka, *required_acls):
        set_trail_hold(kafka, is_held)
    print(f"the trails of {kafka.prefix} are {'held; take the backup now' if is_held else 'released'}")
