"""Counting training steps from optimizer calls, and knowing when a step's last optimizer is done.

Optimizers take turns in the order in which they first stepped. A new step begins whenever the turn does
not move forward, so a GAN's two updates are one step, and so is a run of accumulated micro-batches.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

RETIRED_AFTER_STEPS = 16  # lazy regularisers and critics' generators step at least this often


@dataclass
class _Turn:
    order: int
    optimizer: ref[Any]
    last_step: int = 0


class Steps:
    def __init__(self) -> None:
        self.taken = 0  # by this process
        self.thread: int | None = None  # the one that trains
        self._offset = 0
        self._counting = True
        self._depth = 0  # an optimizer may wrap another, or call its base class
        self._turns: WeakKeyDictionary[Any, _Turn] = WeakKeyDictionary()
        self._orders = itertools.count()
        self._latest: _Turn | None = None

    @property
    def number(self) -> int:
        """Steps since the start of training, over all restarts."""
        return self._offset + self.taken

    def continue_from(self, number: int) -> None:
        self._offset = number - self.taken

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        before, self._counting = self._counting, False
        try:
            yield
        finally:
            self._counting = before

    def optimizers(self) -> list[Any]:
        """Those that have stepped and still exist, in turn."""
        return list(self._turns)

    def enter(self) -> bool:
        """Notes the start of an optimizer's call, and says whether it is the outermost."""
        # An error may have left an earlier call unfinished, so the stack decides.
        self._depth = sum(map(_is_step, stack())) if self._depth else 1
        return self._depth == 1

    def leave(self, optimizer: Any) -> bool:
        """Notes the end of an optimizer's call, and says whether it was the outermost."""
        self._depth = max(0, self._depth - 1)
        if self._depth or not self._counting:
            return False
        turn, latest = self._turns.get(optimizer), self._latest
        if turn is None:
            turn = self._turns[optimizer] = _Turn(next(self._orders), ref(optimizer))
        if latest is None or turn.order <= latest.order or latest.optimizer() is None:
            self.taken += 1
        turn.last_step, self._latest, self.thread = self.taken, turn, threading.get_ident()
        return True

    def all_have_stepped(self) -> bool:
        """Whether no optimizer is still expected in this step. The first step shows whom to expect."""
        latest = self._latest
        return latest is not None and not any(
            turn.order > latest.order and self.taken - turn.last_step <= RETIRED_AFTER_STEPS
            for turn in self._turns.values()
        )


def stack() -> list[FrameType]:
    """This thread's frames, outermost first, as a traceback has them."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]


def is_updating_weights(frames: Iterable[FrameType]) -> bool:
    """Whether these frames are inside an optimizer's update."""
    inside = list(itertools.dropwhile(lambda frame: not _is_step(frame), frames))
    modules = [frame.f_globals.get("__name__", "") for frame in inside]
    # Lightning runs the forward and backward passes as a closure, which all but L-BFGS call before updating.
    in_closure = any(".loops.optimization." in name for name in modules)
    return bool(inside) and (not in_closure or "torch.optim.lbfgs" in modules)


def _is_step(frame: FrameType) -> bool:
    return frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"


steps = Steps()
