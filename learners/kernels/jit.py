"""Decorators that compile the scoring kernels with common Numba options."""

from collections.abc import Callable
from typing import Any

from numba import njit

from trailcast.learners.kernels.cache import compile_cached
from trailcast.learners.kernels.linking import LinkOnlyCompiler

_OPTIONS: dict[str, Any] = {
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "arcp", "nsz", "afn"},
}


def compile_kernel(function: Callable[..., Any], use_refcount: bool = True) -> Any:
    """Compile `function` on its first call, allowing floating-point sums to be reordered so that they vectorize.

    A function whose name starts with an underscore is compiled with `compile_internal_kernel`.
    """
    if function.__name__.startswith("_"):
        return compile_internal_kernel(function, _nrt=use_refcount)
    return compile_cached(function, _nrt=use_refcount, **_OPTIONS)


def compile_kernel_without_refcount(function: Callable[..., Any]) -> Any:
    """Compile a kernel that neither allocates nor returns an array. Reference counting can cost more than its work."""
    return compile_kernel(function, use_refcount=False)


def compile_internal_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a kernel that only other kernels call, as part of them. By default it has no reference counting."""
    defaults: Any = {"no_cpython_wrapper": True, "pipeline_class": LinkOnlyCompiler, "_nrt": False}
    return njit(**_OPTIONS | defaults | options)(function)


def compile_inline_kernel(function: Callable[..., Any]) -> Any:
    """Compile an internal kernel that is always inlined.

    It may take and return SIMD vectors. A call that is not inlined copies seven words for each array argument.
    """
    return compile_internal_kernel(function, forceinline=True)
