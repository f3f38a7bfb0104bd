"""Time and peak memory of `restore`, `backup` and `export` with a million simulated users.

The users are copies, under new ids, of those of a small replayed city, so building their state takes seconds.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import trailcast
from benchmarks.measure import TRAILCAST, measure_command
from trailcast.ops.broker import LocalBroker
from trailcast.ops.settings import build_settings
from trailcast.stream.backup.directory import BackupManifest, BackupWriter
from trailcast.stream.files.writer import write_events
from trailcast.stream.offline.saved_model import load_model
from trailcast.stream.schema.event_batches import ImportedUser, compute_routing_hash
from trailcast.stream.simulator import City, simulate_events
from trailcast.stream.state.state_export import iterate_state_entries
from trailcast.stream.state.storage.memory_store import MemoryStore
from trailcast.stream.state.storage.rows import ROW_HEADER
from trailcast.stream.state.users.user import UserState
from trailcast.stream.state.users.user_table import USER_CODEC, USER_TAG, hash_user_id

PARTITION_COUNT = 4


def encode_user_copy(user: UserState, user_id: str) -> tuple[bytes, bytes]:
    user.user_id, user.routing_hash = user_id, compute_routing_hash(user_id)
    return USER_TAG + hash_user_id(user_id), ROW_HEADER.pack(0, 0) + USER_CODEC.encode(user)


def write_simulated_backup(directory: Path, user_count: int, city: City) -> float:
    """Write a backup to `directory / "simulated"`, and return the mean number of visits per user."""
    write_events(directory / "city.jsonl", simulate_events(city))
    trailcast.replay(directory / "city.jsonl", directory / "replay", partitions=1, text_encoder="none")
    model, state = load_model(directory / "replay")
    store = MemoryStore()
    store.write_rows(state.partitions[0].items())
    entries = iterate_state_entries(store, build_settings(state.settings))
    users = [USER_CODEC.decode(entry.state) for entry in entries if isinstance(entry, ImportedUser)]
    writer = BackupWriter(directory / "simulated")
    for index in range(PARTITION_COUNT):
        user_ids = (f"user-{number}" for number in range(index, user_count, PARTITION_COUNT))
        writer.write_rows(index, map(encode_user_copy, itertools.cycle(users), user_ids))
        writer.write_batches(index, [])
    manifest = BackupManifest("", PARTITION_COUNT, model.header.model_config, [], is_holding_trails=False)
    writer.commit_backup(manifest, model)
    return sum(len(user.visits) for user in users) / len(users)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--days", type=int, default=5, help="days of history per user")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, LocalBroker(Path(name, "kafka"), port=0) as broker:
        directory = Path(name)
        visit_count = write_simulated_backup(
            directory, args.users, City(users=500, days=args.days, places=1000, app_events=False)
        )
        print(f"{args.users:,} users with {visit_count:.0f} visits each.\n")
        print("| Command | Seconds | Users per second | Peak memory, MB |\n|---|--:|--:|--:|")
        commands = {
            "`restore`, from 4 to 7 partitions": ("restore", directory / "simulated", "--partitions", 7),
            "`backup`": ("backup", "--out", directory / "backup"),
            "`export` to Parquet": ("export", "--out", directory / "export.parquet"),
        }
        for label, arguments in commands.items():
            seconds, memory_mb = measure_command(*TRAILCAST, *arguments, "--broker", broker.address)
            print(f"| {label} | {seconds:.1f} | {args.users / seconds:,.0f} | {memory_mb:.0f} |", flush=True)
        size_bytes = sum(path.stat().st_size for path in (directory / "backup").iterdir())
        print(f"\nThe backup takes {size_bytes / 1e6:,.0f} MB. Copies compress better than different users would.")


if __name__ == "__main__":
    main()
