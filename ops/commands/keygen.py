"""`trailcast keygen`: create the identity of a site or a hub."""

import argparse
from pathlib import Path

from trailcast.fed_agg.federation.identity import write_key_pair
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", required=True, type=Path, metavar="NAME", help="write NAME.key and NAME.pub; NAME is a site or `hub`"
    )


def run(args: argparse.Namespace, _settings: Settings) -> None:
    private_path, public_path = write_key_pair(args.out)
    print(f"Wrote {private_path}: keep it secret, and pass it as --identity-key.")
    print(f"Wrote {public_path}: copy it to the --trusted-keys directory of the hub and of every site.")
