"""Noticing that the job has begun to use a GPU, before it can fill it.

A pool made any sooner would open a context on a device that may not be this rank's. torch has no hook for a
device's first allocation, so we look at several moments before the first step.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

from devwatch.agent.hooks import CallWatch, ForwardWatch, call_after
from devwatch.agent.steps import steps

WATCHED_CALLS = 500  # after CUDA starts, which is mostly for the script's first tensor


class FirstUse:
    def __init__(self, look: Callable[[], None]) -> None:
        self._callback = look
        self._calls: CallWatch | None = None
        self._forward = ForwardWatch(self._look)
        self._cuda = sys.modules["torch.cuda"]

    def install(self) -> None:
        module = sys.modules["torch.nn"].Module
        # A model is built or moved a layer at a time, and it alone may not fit.
        for method in {"register_parameter", "_apply"} & vars(module).keys():
            call_after(module, method, self._look)
        self._cuda._lazy_call(self._on_cuda_start)

    def stop_watching(self) -> None:
        """Ends the watches that slow the job."""
        self._forward.switch(on=False)
        if self._calls:
            self._calls.close()

    def _on_cuda_start(self) -> None:
        with contextlib.suppress(Exception):  # a fault of ours never reaches the job
            self._forward.switch(on=True)
            self._calls = CallWatch(self._look, WATCHED_CALLS)

    def _look(self, *_: object) -> None:
        if steps.taken:
            self.stop_watching()
        elif self._cuda.is_initialized():
            self._callback()
