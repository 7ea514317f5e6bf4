"""Runs calls that can block for ever, such as reading another process's memory map, off the loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

import anyio

T = TypeVar("T")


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

    threading.Thread(target=work, name="devwatch-off-loop", daemon=True).start()
    await finished.wait()
    if errors:
        raise errors[0]
    return values[0]
