"""Runs calls that can block for ever, such as reading another process's memory map, off the loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

import anyio

T = TypeVar("T")
RETRY_SECONDS = 0.2


async def off_loop(call: Callable[[], T]) -> T:
    """Like anyio.to_thread.run_sync, except that an abandoned call does not block the program's exit."""
    loop, finished = asyncio.get_running_loop(), anyio.Event()
    values: list[T] = []
    errors: list[Exception] = []

    def work() -> None:
        try:
            values.append(call())
        except Exception as error:  # noqa: BLE001 - raised again in the caller
            errors.append(error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(finished.set)

    while not _start(work):  # noqa: ASYNC110
        await anyio.sleep(RETRY_SECONDS)
    await finished.wait()
    if errors:
        raise errors[0]
    return values[0]


def _start(work: Callable[[], None]) -> bool:
    """False while no thread is to be had: a job that leaks processes can use up the limit that we share."""
    try:
        threading.Thread(target=work, name="devwatch-off-loop", daemon=True).start()
    except RuntimeError:
        return False
    return True
