"""The content of a backup, for searches."""

from trailcast.stream.backup.frames import read_frames


def read_backup_content(directory):
    """Return the bytes of all files in `directory`, decompressed."""
    return b"".join(
        b"".join(read_frames(path)) if path.suffix == ".zst" else path.read_bytes() for path in directory.iterdir()
    )
