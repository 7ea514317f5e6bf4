"""Where a script is in its `resumable` loop and in its data, as a checkpoint stores it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from devwatch.agent.checkpoint import owners, randomness
from devwatch.agent.loaders import seeking
from devwatch.agent.loaders.passes import Pass, tracker
from devwatch.agent.stack import Drop
from devwatch.agent.steps import steps

Place = dict[str, Any]

_CUT_SHORT = "what followed the last step, such as an evaluation, was cut short and is not run again"
_REPEATED = "the interrupted item starts again from its top, since it reads no DataLoader of its own"


@dataclass
class Loop:
    """A `resumable` loop. Its items count from 0."""

    schedulers: list[Any]
    owner: owners.Owner | None = field(default_factory=owners.current)
    item: int = 0
    is_running: bool = False
    steps_before_item: int = 0
    steps_at_end: int | None = None
    drop: Drop | None = None
    first_unstepped_item: int = 0  # gradients may accumulate over several
    has_long_items: bool = False  # of more than one step
    rng_at_item: dict[str, Any] | None = None
    schedule_after_pass: object = None

    def enter(self, item: int) -> None:
        taken = steps.taken - self.steps_before_item
        self.has_long_items |= self.is_running and taken > 1
        if taken or not self.is_running:
            self.first_unstepped_item = item
        # A loop over steps pays for this only while a save is waiting for its boundary.
        is_needed = self.has_long_items or not self.is_running or tracker.watchers
        self.rng_at_item = randomness.capture(steps.optimizers()) if is_needed else None
        self.item, self.steps_before_item, self.is_running = item, steps.taken, True
        self.schedule_after_pass = None
        tracker.item += 1

    def note_schedule(self) -> None:
        self.schedule_after_pass = self.schedule()

    def schedule(self) -> object:
        return [getattr(scheduler, "last_epoch", None) for scheduler in self.schedulers]


loop: Loop | None = None
seek: seeking.Seek | None = None


def current_loop() -> Loop | None:
    return loop if loop and loop.owner is owners.current() else None


def is_seeking() -> bool:
    """Then the state is not the checkpoint's, and not yet a later one."""
    return seek is not None and not (seek.has_arrived or seek.is_lost)


def note_crash(error: BaseException) -> None:
    """The loops that it broke out of had not ended."""
    for found in tracker.passes():
        found.has_crashed = bool(found.drop and found.drop.is_due_to(error))
    if loop and loop.drop and loop.drop.is_due_to(error):
        loop.steps_at_end = None


def describe(*, at_boundary: bool) -> Place:
    own_loop, every = current_loop(), tracker.passes()
    if own_loop and own_loop.steps_at_end not in (None, steps.taken):
        own_loop = None  # the script has trained on since
    if own_loop:
        place, kept = _in_loop(own_loop, every, at_boundary=at_boundary)
    else:
        place = {"item": None}
        kept = [found for found in every if found.is_open and (found.has_trained or _is_fresh(found))]
    return place | {
        "outer_loop": _unit_of_outer_loop(),
        "passes": list(map(seeking.record_of, kept)),
        "finished_passes": tracker.finished,
        "persistent": seeking.persistent_kinds(),
    }


def _unit_of_outer_loop() -> str | None:
    """For a script that is given `resumable` only later. None unless its loops have one of the two usual shapes."""
    depth = len(steps.loops())
    if depth == 2 and any(found.has_trained and found.is_in_for_statement for found in tracker.passes()):
        return "epoch"
    return "step" if depth == 1 else None


def _is_fresh(found: Pass) -> bool:
    """Begun since the last step: the next epoch's, or an evaluation."""
    return found.first_step == steps.taken


def _in_loop(loop: Loop, every: list[Pass], *, at_boundary: bool) -> tuple[Place, list[Pass]]:
    # A loop over steps reads one pass across many items.
    spanning = [p for p in every if p.first_item < min(p.last_item, tracker.item) and p.is_open]
    begun = [p for p in every if p.first_item == tracker.item and not p.is_from_loops_iterable]
    spanning = [p for p in spanning if not p.is_from_loops_iterable]
    fresh = [p for p in begun if p.is_open and _is_fresh(p)]
    trained = [p for p in begun if p.has_trained]
    here = {"item": loop.item, "rng_at_item": loop.rng_at_item}
    if steps.taken == loop.steps_before_item:
        back = {"item": loop.first_unstepped_item}
        is_here = at_boundary or loop.item == loop.first_unstepped_item
        return here if is_here else back, [*spanning, *fresh]
    if any(p.is_open for p in trained):
        is_evaluating = not at_boundary and fresh
        return here | {"note": _CUT_SHORT if is_evaluating else None}, [*spanning, *trained]
    if trained and (fresh or loop.schedule_after_pass == loop.schedule()):
        return here, [*spanning, *trained, *fresh]
    if not trained and (at_boundary or loop.has_long_items or steps.taken - loop.steps_before_item > 1):
        return here | {"note": _REPEATED}, spanning
    note = _CUT_SHORT if loop.steps_at_end is None else None
    return here | {"is_item_done": True, "note": note}, [*spanning, *trained]
