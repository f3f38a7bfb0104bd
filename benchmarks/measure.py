"""Wall time and peak memory of one command. A child inherits its parent's peak, so a bare interpreter starts it."""

import resource
import subprocess
import sys
import time

TRAILCAST = [sys.executable, "-m", "trailcast.ops"]


def measure_command(*command: object) -> tuple[float, float]:
    """Seconds and peak resident MiB."""
    output = subprocess.check_output([sys.executable, __file__, *map(str, command)], text=True)
    seconds, memory = map(float, output.split())
    return seconds, memory


if __name__ == "__main__":
    start = time.perf_counter()
    process = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(process.stderr)
    print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
