"""`python -m ops` is the `trailcast` command."""

import sys

from trailcast.ops.cli import main

if __name__ == "__main__":
    sys.exit(main())
