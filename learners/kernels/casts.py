"""Conversions inside kernels that a type checker accepts."""

from typing import Any

import numpy as np

to_int: Any = np.int64
"""Numba's `int` keeps a narrow or literal type, for which it would compile each callee again."""
