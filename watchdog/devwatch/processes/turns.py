"""A job under `exec` may be the daemon's too, and both see the same shortage. Its `exec` keeps the turns."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Literal

import anyio

from devwatch.model import Result

SAME_OCCASION_SECONDS = 10.0  # both sample at least every few seconds, so they fire well within this

Guard = Literal["exec", "daemon"]


class Turns:
    def __init__(self) -> None:
        self._under_way: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._done: dict[str, tuple[Guard, float]] = {}

    async def once(self, deed: str, guard: Guard, perform: Callable[[], Awaitable[Result]]) -> Result:
        """Performs the deed, unless the other guard is doing it or has just done it, with success."""
        async with self._under_way[deed]:
            doer, done_at = self._done.get(deed, (guard, 0.0))
            if doer != guard and time.monotonic() - done_at < SAME_OCCASION_SECONDS:
                return Result(
                    "skipped", f"{'the daemon' if doer == 'daemon' else 'its exec'} has just done that"
                )
            result = await perform()
            if result.outcome == "done":
                self._done[deed] = guard, time.monotonic()
            return result
