"""A sleep that another task can cut short."""

import asyncio


class Nap:
    def __init__(self) -> None:
        self._over: asyncio.Future[None] | None = None

    async def take(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        self._over, alarm = loop.create_future(), loop.call_later(seconds, self.end)
        try:
            await self._over
        finally:
            alarm.cancel()

    def end(self) -> None:
        if self._over is not None and not self._over.done():
            self._over.set_result(None)
