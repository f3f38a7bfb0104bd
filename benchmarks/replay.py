"""The wall time of `trailcast replay`, training included, beside a checkout of version 0.1.0."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measure import TRAILCAST, measure_command

_WARM_UP_CITY = "--users", 60, "--days", 12


def measure_replay(command: list[str], file: Path, directory: Path) -> str:
    """Return the table cells of one replay, after that of a small city has filled the kernel cache."""
    measure_command(*TRAILCAST, "simulate", "--out", city := directory / "city.csv", *_WARM_UP_CITY)
    options = "--out", directory / "out", "--text-encoder", "none"
    measure_command(*command, "replay", city, *options)
    seconds, memory_mb = measure_command(*command, "replay", file, *options)
    accuracy = json.loads((directory / "out/report.json").read_bytes())["accuracy"]["served"]
    rates = " / ".join(f"{accuracy[name]:.4f}" for name in ("acc@1", "acc@5", "acc@10"))
    return f"{seconds:.0f} | {memory_mb:,.0f} | {rates}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the events to replay")
    parser.add_argument("--baseline", type=Path, help="a checkout of version 0.1.0, with its own .venv")
    args = parser.parse_args()
    commands = {"This one": TRAILCAST}
    if args.baseline:
        checkout = args.baseline.resolve()
        commands["0.1.0"] = ["env", f"PYTHONPATH={checkout}", str(checkout / ".venv/bin/python"), "-P", "-m", "ops"]
    print(f"| Version, {args.file.name} | Seconds | Peak MiB | Acc@1 / 5 / 10 |\n|---|--:|--:|---|")
    for version, command in commands.items():
        with tempfile.TemporaryDirectory() as directory:
            print(f"| {version} | {measure_replay(command, args.file, Path(directory))} |", flush=True)


if __name__ == "__main__":
    main()
