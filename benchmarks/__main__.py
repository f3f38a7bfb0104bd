"""Runs the benchmarks one after another, each in a process of its own: `python -m benchmarks [NAME...]`."""

import argparse
import subprocess
import sys

# A script and its arguments; DATA stands for `--data DIR`, where there is one.
BENCHMARKS = {
    "accuracy": ["accuracy DATA --out build/accuracy"],
    "query-context": ["query_context DATA --city nyc", "query_context DATA --city gowalla-california"],
    "lambdarank": ["lambdarank DATA"],
    "unknown-users": ["unknown_users DATA"],
    "catalog-scale": ["catalog_scale"],
    "real-context": ["real_context DATA"],
    "scoring": ["scoring DATA"],
    "embedding": ["embedding DATA", "embedding_command DATA"],
    "embedding-quality": ["embedding_quality DATA --city nyc", "embedding_quality DATA --city gowalla-california"],
    "federation": ["federation DATA", "drift DATA"],
    "throughput": ["throughput DATA"],
    "delay": ["delay"],
    "city": ["city DATA", "city DATA --rate 600"],
    "scale": ["scale"],
    "backfill": ["backfill"],
    "lifecycle": ["lifecycle"],
    "stays": ["stays DATA"],
    "interfaces": ["interfaces", "reading DATA", "api DATA"],
}
REAL_DATA_ONLY = {"real-context"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BENCHMARKS)}")
parser.add_argument("--data", help="directory of real cities; without it they are simulated")
args = parser.parse_args()
if unknown := set(args.names) - BENCHMARKS.keys():
    parser.error(f"there is no benchmark {min(unknown)}")
names = args.names or [name for name in BENCHMARKS if args.data or name not in REAL_DATA_ONLY]
for line in (line for name in names for line in BENCHMARKS[name]):
    script, *arguments = line.split()
    data = ["--data", args.data] if args.data and "DATA" in arguments else []
    print(f"\n## {line.replace(' DATA', '')}\n", flush=True)
    command = [
        sys.executable,
        "-m",
        f"benchmarks.{script}",
        *data,
        *(argument for argument in arguments if argument != "DATA"),
    ]
    subprocess.run(command, check=True)
