"""A rate limit."""

import anyio


class TokenBucket:
    """Gains `per_second` tokens a second, up to `most`. `spend` can take the balance below zero."""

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
        """Takes one token if there is one, and says whether it did."""
        granted = self.left >= 1
        self._left -= granted
        return granted

    async def spend(self, amount: float) -> None:
        """Takes the tokens, and waits until the balance is no longer negative. It always yields to other tasks."""
        self._left = self.left - amount
        await anyio.sleep(max(0.0, -self._left) / self._per_second)
