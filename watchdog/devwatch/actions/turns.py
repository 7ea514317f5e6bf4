"""Keeps a job that both `exec` and the daemon guard from being acted on twice. Its `exec` keeps the turns."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

import anyio

from devwatch.model import Result

SAME_OCCASION_SECONDS = 10.0  # both sample at least every few seconds, so they fire well within this


class Turns:
    def __init__(self) -> None:
        self._under_way: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._done: dict[str, tuple[bool, float]] = {}

    async def once(self, name: str, perform: Callable[[], Awaitable[Result]], *, for_daemon: bool) -> Result:
        """Performs the action, unless the other supervisor is doing it or has just done it, with success."""
        async with self._under_way[name]:
            by_daemon, done_at = self._done.get(name, (for_daemon, 0.0))
            if by_daemon != for_daemon and time.monotonic() - done_at < SAME_OCCASION_SECONDS:
                return Result("skipped", f"{'the daemon' if by_daemon else 'its exec'} has just done that")
            result = await perform()
            if result.outcome == "done":
                self._done[name] = for_daemon, time.monotonic()
            return result
