import asyncio

import pytest

from trailcast.stream.kafka.worker.task_supervision import run_supervised


async def raise_on_cancellation():
    try:
        await asyncio.Event().wait()
    finally:
        raise RuntimeError("secondary failure")


def test_main_completion_cancels_background_tasks_and_ignores_their_errors():
    tasks = []

    async def main(task_group):
        tasks.append(task_group.create_task(asyncio.Event().wait()))
        task_group.create_task(raise_on_cancellation())
        await asyncio.sleep(0)

    asyncio.run(run_supervised(main))
    assert tasks[0].cancelled()


@pytest.mark.parametrize("is_background", [False, True])
def test_first_error_is_raised_unwrapped_with_its_context(is_background):
    async def raise_chained_error():
        await asyncio.sleep(0)
        try:
            raise KeyError("cause")
        except KeyError:
            raise ValueError("first failure")  # noqa: B904

    async def main(task_group):
        task_group.create_task(raise_on_cancellation())
        if is_background:
            task_group.create_task(raise_chained_error())
            await asyncio.Event().wait()
        await raise_chained_error()

    with pytest.raises(ValueError, match="first failure") as error:
        asyncio.run(run_supervised(main))
    assert isinstance(error.value.__context__, KeyError)


def test_outer_failure_lets_nested_group_finish_asynchronous_cleanup():
    steps = []

    async def raise_error():
        await asyncio.sleep(0.01)
        raise ValueError("outer failure")

    async def run_inner(_):
        try:
            await asyncio.Event().wait()
        finally:
            steps.append("inner cancelled")

    async def run_outer(task_group):
        task_group.create_task(raise_error())
        try:
            await run_supervised(run_inner)
        except asyncio.CancelledError:
            async with asyncio.timeout(5):
                await asyncio.sleep(0.01)
            steps.append("cleanup finished")
            raise

    with pytest.raises(ValueError, match="outer failure"):
        asyncio.run(run_supervised(run_outer))
    assert steps == ["inner cancelled", "cleanup finished"]
