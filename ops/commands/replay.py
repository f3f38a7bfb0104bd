"""`trailcast replay`: predict each visit in event files, then train on it."""

import argparse
from pathlib import Path

from trailcast.ops.replay_runner import replay_files
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ("inputs", "windows", "recommendations", "privacy", "embedding", "scorer", "rounds", "random")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="files of events; - is standard input")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="output directory for results and model")
    parser.add_argument("--freeze-at", metavar="TIME", help="stop training at this event time; histories still update")
    parser.add_argument("--known-time", action="store_true", help="predict for the time of each user's next visit")
    parser.add_argument("--new", action="store_true", help="recommend and score only POIs new to each user")
    parser.add_argument("--include-private", action="store_true", help="also list private POIs in vectors.txt")


def run(args: argparse.Namespace, settings: Settings) -> None:
    report = replay_files(
        args.files, args.out, settings, args.freeze_at, args.known_time, args.include_private, args.new
    )
    print(
        f"{report['visits']:,} visits by {report['users']:,} users to {report['pois']:,} POIs; "
        f"{report['trails']:,} trails, {sum(report['rejected'].values()):,} rejected, {report['models']} models"
    )
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in report["outcomes"].items())
    print(f"{report['records']:,} input records: {outcomes}")
    rankers, target_name = (report["discovery"], "first visits") if args.new else (report["accuracy"], "visits")
    if target_count := rankers["served"]["targets"]:
        metric_names = ("acc@1", "acc@5", "acc@10", "mrr@20" if report["top"] >= 20 else "mrr@10")
        print(f"\n{f'last {target_count:,} {target_name}':26}" + "".join(f"{name:>8}" for name in metric_names))
        for ranker, metrics in rankers.items():
            label = "Trailcast" if ranker == "served" else ranker
            print(f"{label:26}" + "".join(f"{metrics[name]:8.3f}" for name in metric_names))
    print(f"\nreport: {args.out / 'report.html'}")
