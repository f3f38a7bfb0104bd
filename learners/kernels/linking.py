"""A Numba compiler for kernels that only other kernels call.

Numba optimizes each function and generates its machine code, and then does both again in every caller, into which it
links the function's LLVM code. This compiler leaves that work to the outermost caller.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkOnlyLibrary(JITCodeLibrary):
    """LLVM code that is never added to the execution engine."""

    @property
    def codegen(self) -> Any:
        """Numba would write the function's environment to a global variable of the engine, which does not exist."""
        return SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class LinkOnlyCompiler(Compiler):
    """The `pipeline_class` of a function that has no Python wrapper."""

    def __init__(self, typing_context: Any, target_context: Any, _: Any, *arguments: Any) -> None:
        library = _LinkOnlyLibrary(target_context.codegen(), "link-only kernel")
        super().__init__(typing_context, target_context, library, *arguments)
