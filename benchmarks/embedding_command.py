"""Wall time and peak memory of the whole `trailcast embed` command, beside gensim and DeepWalk scripts."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import TRAILCAST, measure_command


def create_city_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="directory of CITY.csv.gz; without it, a simulated city"
    )
    parser.add_argument("--city", default="nyc")
    return parser


@contextmanager
def open_city_file(args: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    """The city's name and its file."""
    if args.data:
        yield args.city, args.data / f"{args.city}.csv.gz"
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "city.csv.gz")
        size = ["--users", "1000", "--places", "3000", "--days", "30"]
        subprocess.run([*TRAILCAST, "simulate", "--out", path, "--no-app-events", *size], check=True)
        yield "simulated city", path


def main() -> None:
    args = create_city_parser(__doc__).parse_args()
    with open_city_file(args) as (name, path), tempfile.TemporaryDirectory() as directory:
        output_path, gensim = Path(directory, "vectors.txt"), [sys.executable, "-m", "benchmarks.embedding_gensim"]
        os.environ["XDG_CACHE_HOME"] = directory
        commands: dict[str, list[str | Path]] = {
            "`trailcast embed`, first start": [*TRAILCAST, "embed", path, "--out", output_path],
            "`trailcast embed`": [*TRAILCAST, "embed", path, "--out", output_path],
            "LocationTrails on gensim": [*gensim, "trails", path, output_path],
            "DeepWalk on gensim": [*gensim, "deepwalk", path, output_path],
        }
        results = {label: measure_command(*command) for label, command in commands.items()}
    print(f"| Whole command, {name} | Seconds | Peak MiB |\n|---|---|---|")
    for label, (seconds, memory) in results.items():
        print(f"| {label} | {seconds:.2f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
