"""`trailcast embed`: learn POI vectors from files with LocationTrails."""

import argparse
import logging
from pathlib import Path

from tqdm import tqdm

from trailcast.errors import TrailcastError, UsageError
from trailcast.ops.settings import iter_settings
from trailcast.stream.files import read_visits
from trailcast.stream.offline.vector_export import write_vectors
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ("inputs", "embedding", "random")
MAX_THREAD_COUNT = 16

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    merge_rules = next(setting.choices for setting in iter_settings() if setting.name == "merge_rule")
    parser.add_argument("files", nargs="+", metavar="FILE", help="files of visits")
    parser.add_argument("--out", type=Path, required=True, metavar="VECTORS", help="word2vec text, or .npz for NumPy")
    parser.add_argument("--shards", metavar="N", help="partition users into N shards, train each and merge [1]")
    parser.add_argument("--merge-rule", choices=merge_rules, help=f"how shards are merged [{merge_rules[0]}]")
    parser.add_argument(
        "--threads", type=int, default=1, metavar="N", help="threads; more are faster, less accurate [1]"
    )


def run(args: argparse.Namespace, settings: Settings) -> None:
    _validate_arguments(args)
    visits = read_visits(args.files, settings.inputs)
    if not len(visits):
        raise TrailcastError(f"{', '.join(args.files)}: expected visits, found none")
    # Imported after the reader has released its memory, which lowers peak memory use.
    from trailcast.learners.location_trails.tables import get_poi_vectors
    from trailcast.stream.offline.embed import build_trails, hash_ids, train_embeddings

    trails, pois, embedding, seed = build_trails(visits), visits.pois, settings.embedding, settings.random.seed
    del visits
    shard_count, rule = settings.rounds.shards if args.shards else 1, settings.rounds.merge_rule
    with tqdm(desc="Training", total=embedding.epochs, unit=" epochs", delay=2, mininterval=1, leave=False) as progress:
        model = train_embeddings(
            trails, embedding, seed, shards=shard_count, rule=rule, threads=args.threads, on_epoch=progress.update
        )
    write_vectors(args.out, pois, get_poi_vectors(model, hash_ids(pois), embedding, seed))
    log.info("Wrote %d vectors to %s, from %d visits in %d trails", len(pois), args.out, len(trails.pois), len(trails))


def _validate_arguments(args: argparse.Namespace) -> None:
    if not 1 <= args.threads <= MAX_THREAD_COUNT:
        raise UsageError(f"--threads: expected 1 to {MAX_THREAD_COUNT}, got {args.threads}")
    if args.out.is_dir() or not args.out.parent.is_dir():
        raise UsageError(f"--out: expected a file in an existing directory, got {args.out}")
    if args.out.exists() and any(Path(file).exists() and args.out.samefile(file) for file in args.files):
        raise UsageError(f"--out: {args.out} is one of the input files; use another path")
