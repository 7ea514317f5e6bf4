"""Collects the reference cycles that hold a GPU's tensors, before they fill it.

Python collects by the number of objects, and cannot see that one of them holds gigabytes. A few steps can fill a GPU
that way, which is quicker than a rule could answer, so the agent watches by itself.
"""

from __future__ import annotations

import contextlib
import gc
from typing import Any

from devwatch.agent import devices
from devwatch.agent.steps import steps
from devwatch.model import Emit

LEAST_GROWTH = 4 << 20
WATCHED_STEPS = 4  # at the start, and after each new high


class CycleCollector:
    def __init__(self, emit: Emit, *, enabled: bool) -> None:
        self.checks_due = WATCHED_STEPS  # so that a healthy step costs one test of this number
        self._emit, self._enabled = emit, enabled
        self._lowest: dict[tuple[Any, int], int] = {}  # by device, since the last collection
        self._highest = 0  # of all devices together
        self._least_growth = LEAST_GROWTH
        self._has_told = False

    def tick(self) -> None:
        self.checks_due = self.checks_due or 1

    def after_step(self) -> None:
        self.checks_due -= 1
        if self._enabled:
            with contextlib.suppress(Exception):  # a fault of ours never reaches the job
                self._check()

    def _check(self) -> None:
        """Collects once tensors have grown by as much as the device still has free."""
        if not (allocated := devices.allocated()) or devices.capturing():
            return
        if sum(allocated.values()) > self._highest:
            self._highest, self.checks_due = sum(allocated.values()), WATCHED_STEPS
        for (module, index), size in allocated.items():
            self._lowest[module, index] = min(size, self._lowest.get((module, index), size))
            growth = size - self._lowest[module, index]
            if growth >= self._least_growth and growth >= module.mem_get_info(index)[0]:
                self._collect(sum(allocated.values()), growth)
                return

    def _collect(self, before: int, growth: int) -> None:
        from devwatch.agent.inspection import garbage  # a healthy job never loads it

        for generation in (1, 2):  # a full collection is slow, and copies pages that forked workers share
            cause = {}
            with contextlib.suppress(Exception):
                cause = {} if self._has_told else garbage.describe(garbage.find_cycles(generation + 1))
            gc.collect(generation)
            self._lowest = devices.allocated()
            self._highest = sum(self._lowest.values())
            if (freed := before - self._highest) >= growth * 3 / 4:
                break
        self.checks_due = WATCHED_STEPS
        if freed < growth / 4:  # a leak, or batches that vary: try ever more rarely
            self._least_growth = 2 * growth
        elif not self._has_told:
            self._has_told = True
            self._emit("cycles_collected", "warning", freed_bytes=freed, step=steps.number, **cause)
