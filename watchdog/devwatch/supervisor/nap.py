"""A sleep that another task can cut short."""

import asyncio


class Nap:
    def __init__(self) -> None:
        self._over: asyncio.Future[None] | None = None
        self._was_ended = False

    async def take(self, seconds: float) -> bool:
        """True if `end` was called meanwhile."""
        loop = asyncio.get_running_loop()
        self._over, alarm, self._was_ended = loop.create_future(), loop.call_later(seconds, self._ring), False
        try:
            await self._over
        finally:
            alarm.cancel()
        return self._was_ended

    def end(self) -> None:
        self._was_ended = True
        self._ring()

    def _ring(self) -> None:
        if self._over is not None and not self._over.done():
            self._over.set_result(None)
