"""Running a long kernel beside other Python threads."""

from typing import Any


def release_gil(kernel: Any) -> Any:
    """Make `kernel`, which must not have been called yet, release the GIL while it runs."""
    kernel.targetoptions["nogil"] = True
    return kernel
