"""Supervision of a main coroutine and its background tasks."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class _MainCompletedError(Exception):
    """Raised to make the task group cancel its background tasks."""


async def run_supervised(main: Callable[[asyncio.TaskGroup], Coroutine[Any, Any, None]]) -> None:
    """Run `main` with a task group for its background tasks, and cancel those when it returns.

    If any task fails, all the others are cancelled. Only the first exception is raised, without an `ExceptionGroup`:
    later ones are its consequences, and callers select the exit status and the recovery by exception type.
    """
    is_completed = False
    try:
        async with asyncio.TaskGroup() as task_group:
            # `main` runs as a task, because the group would list an exception of its own body last.
            await task_group.create_task(main(task_group))
            is_completed = True
            raise _MainCompletedError
    except ExceptionGroup as errors:
        first_error = errors.exceptions[0]
    if not is_completed:
        raise first_error  # Outside the handler, which would replace the exception's `__context__`.
