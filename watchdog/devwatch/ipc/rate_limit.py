"""A rate limit."""

import anyio


class TokenBucket:
    """Refills at `per_second`, up to `most`. What is overspent is a debt."""

    def __init__(self, per_second: float, most: float) -> None:
        self._per_second, self._most = per_second, most
        self._left, self._counted_at = most, anyio.current_time()

    @property
    def left(self) -> float:
        now = anyio.current_time()
        self._left = min(self._most, self._left + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        return self._left

    def take(self) -> bool:
        """Spends one, if there is one."""
        granted = self.left >= 1
        self._left -= granted
        return granted

    async def spend(self, amount: float) -> None:
        """Waits until any debt is paid off. Even within a burst, other tasks get their turn."""
        self._left = self.left - amount
        await anyio.sleep(max(0.0, -self._left) / self._per_second)
