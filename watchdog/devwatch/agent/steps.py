"""Counting training steps from optimizer calls, and knowing when a step's last optimizer is done.

Optimizers take turns in the order in which they first stepped. A new step begins whenever the turn does
not move forward, so a GAN's two updates are one step, and so is a run of accumulated micro-batches.
An optimizer in a loop within another's loop, such as a critic's five updates, is part of the other's step.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

from devwatch.agent.skipped_steps import SkippedSteps
from devwatch.agent.stack import CallSite, call_site, is_library, loops_around, module_of, stack
from devwatch.agent.tracking import birthplaces

RETIRED_AFTER_STEPS = 16  # lazy regularisers and critics' generators step at least this often


@dataclass
class _Turn:
    order: int
    optimizer: ref[Any]
    site: CallSite
    last_step: int = 0
    counted: int = 0  # steps that its calls began
    is_inner: bool = False


class Steps:
    def __init__(self) -> None:
        self.taken = 0  # by this process, skipped or not
        self.skipped = SkippedSteps()
        self.thread: int | None = None  # the one that trains
        self._offset = 0
        self._counting = True
        self._depth = 0  # an optimizer may wrap another, or call its base class
        self._turns: WeakKeyDictionary[Any, _Turn] = WeakKeyDictionary()
        self._orders = itertools.count()
        self._latest: _Turn | None = None
        self._inner: _Turn | None = None  # one that has been called since the last step
        self._pass_ended = False  # a DataLoader has run out since the last call

    @property
    def number(self) -> int:
        """Steps since the start of training, over all restarts. Exact after `skipped.read()`."""
        return self._offset + self.taken - self.skipped.count

    def continue_from(self, number: int) -> None:
        self._offset, self.skipped = number - self.taken, SkippedSteps()

    def begin_training(self) -> None:
        self.continue_from(0)
        self._turns.clear()
        self._latest = self._inner = None

    def end_pass(self) -> None:
        self._pass_ended = True

    def knows(self, optimizer: Any) -> bool:
        latest = self._latest  # this runs at every step, and a weak dictionary is slow
        return (latest is not None and latest.optimizer() is optimizer) or optimizer in self._turns

    def is_outer(self, optimizer: Any) -> bool:
        return optimizer in self._turns and not self._turns[optimizer].is_inner

    def was_inner_call(self) -> bool:
        return self._inner is not None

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

    def loops(self) -> list[tuple[CodeType, int]]:
        """The script's own, around the step's first optimizer call, outermost first.

        One in which the optimizer was made, as over folds, is not this training's.
        """
        for optimizer, turn in self._turns.items():
            if not turn.is_inner:
                outer = loops_around(birthplaces.get(optimizer, []))
                return [
                    loop for loop in loops_around(turn.site) if not (loop in outer or is_library(loop[0]))
                ]
        return []

    def callers(self) -> set[CodeType]:
        """The functions that are running when an optimizer is called."""
        return {code for turn in self._turns.values() for code, _ in turn.site}

    def enter(self) -> bool:
        """Notes the start of an optimizer's call, and says whether it is the outermost."""
        # An error may have left an earlier call unfinished, so the stack decides.
        self._depth = sum(map(_is_step, stack())) if self._depth else 1
        return self._depth == 1 and self._counting

    def leave(self, optimizer: Any) -> bool:
        """Notes the end of an optimizer's call, and says whether it was the outermost."""
        self._depth = max(0, self._depth - 1)
        if self._depth or not self._counting:
            return False
        if (turn := self._latest) is None or turn.optimizer() is not optimizer:
            turn = self._turns.get(optimizer) or self._add(optimizer)
        self.thread, self._pass_ended = threading.get_ident(), False
        if turn.is_inner:
            self._inner = turn
            return True
        latest = self._latest
        if latest is None or turn.order <= latest.order or latest.optimizer() is None:
            self.taken += 1
            turn.counted += 1
        turn.last_step, self._latest, self._inner = self.taken, turn, None
        self.skipped.note(self.taken, optimizer)
        return True

    def was_cut_short(self, frames: Iterable[FrameType]) -> bool:
        """Whether an exception ended the last optimizer call, as a signal's handler may."""
        return bool(self._depth) and not any(map(_is_step, frames))

    def is_half_updated(self) -> bool:
        """Whether some weights have had this step's update and others have not."""
        return not self.all_have_stepped() or bool(self._inner and self._inner.optimizer())

    def _add(self, optimizer: Any) -> _Turn:
        callers = itertools.takewhile(lambda frame: not _is_step(frame), stack())
        turn = _Turn(next(self._orders), ref(optimizer), call_site(callers))
        # One that is called between passes over the data does not make each pass a step.
        others = [] if self._pass_ended else [*self._turns.values(), self._latest]
        for other in others:
            if other and not other.is_inner and _is_nested(other.site, turn.site):
                other.is_inner, self._latest = True, None
                self.taken -= other.counted
            elif other and other.optimizer() and _is_nested(turn.site, other.site):
                turn.is_inner |= self.taken - other.last_step <= 1
        self._turns[optimizer] = turn
        return turn

    def all_have_stepped(self) -> bool:
        """Whether no optimizer is still expected in this step. The first step shows whom to expect."""
        latest = self._latest
        return latest is not None and not any(
            turn.order > latest.order
            and not turn.is_inner
            and self.taken - turn.last_step <= RETIRED_AFTER_STEPS
            for turn in self._turns.values()
        )


def _is_nested(inner: CallSite, outer: CallSite) -> bool:
    around_inner, around_outer = loops_around(inner), loops_around(outer)
    return 0 < len(around_outer) < len(around_inner) and around_inner[: len(around_outer)] == around_outer


def is_updating_weights(frames: Iterable[FrameType]) -> bool:
    """Whether these frames are inside an optimizer's update."""
    inside = list(itertools.dropwhile(lambda frame: not _is_step(frame), frames))
    modules = list(map(module_of, inside))
    # All but L-BFGS call their closure before they update anything.
    in_closure = any(frame.f_code.co_name == "closure" for frame in inside)
    return bool(inside) and (not in_closure or "torch.optim.lbfgs" in modules)


def _is_step(frame: FrameType) -> bool:
    return frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"


steps = Steps()
