"""The `trailcast` command. Only the selected command's module is imported, which keeps startup fast."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from trailcast.errors import TrailcastError, UsageError
from trailcast.ops import logs, settings
from trailcast.ops.runtime import gc_config

COMMANDS = {
    "demo": "Run a simulated city through the service and show its predictions.",
    "run": "Run the service or some of its roles.",
    "broker": "Run a local Apache Kafka broker.",
    "topics": "List the topics, groups and ACLs that the service requires, or create the topics.",
    "publish": "Publish events from files to the service.",
    "tail": "Print recommendations, trails or rejected records.",
    "replay": "Predict and learn from files, with no broker, and report the accuracy.",
    "embed": "Learn POI vectors from files with LocationTrails.",
    "simulate": "Write the events of a simulated city.",
    "keygen": "Create the key pair of a federation's site or hub.",
    "model": "List, show, export, import or roll back the service's models.",
    "export": "Write every user's current recommendation to a file.",
    "backup": "Write a consistent copy of a running service.",
    "restore": "Load a backup under an unused prefix, with any number of partitions.",
    "cutover": "Hold or release trails while a new deployment replaces an old one.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 for a failure, 2 for a usage error, or 130 after Ctrl-C."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="trailcast", description="Predict where each user goes next.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            command = importlib.import_module(f"trailcast.ops.commands.{name}")
            command.add_arguments(subparser)
            settings.add_flags(subparser, command.SETTINGS_GROUPS)
    args = parser.parse_args(argv)
    if args.version:
        print("trailcast", importlib.import_module("importlib.metadata").version("trailcast"))
        return 0
    if not args.command:
        parser.error("a COMMAND is required")
    try:
        loaded_settings = settings.load_settings(args)
        logs.configure_logging(loaded_settings.service.log_json)
        gc_config.configure_gc()
        command.run(args, loaded_settings)
    except BrokenPipeError:  # The reader closed the pipe, as in `trailcast tail | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (TrailcastError, OSError) as error:
        print(f"trailcast {args.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
