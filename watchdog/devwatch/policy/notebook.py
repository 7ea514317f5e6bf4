"""Whether a notebook's running cell must be interrupted, and when to look again.

A cell is interrupted only if the pool is nearly full, the cell has grown, and it took its share of the last of
the room. So a full pool alone interrupts nothing: not `del x`, and not the neighbour of a leak.
"""

from collections.abc import Mapping
from typing import NamedTuple

from devwatch.model import Reading, Sample
from devwatch.policy import blame, pacing, timing

LEAST_RESERVE = 48 << 20  # for the verdict, and for the cells that clean up
SMALL_CELL, SMALL_CELL_SHARE = 32 << 20, 1 / 10  # a cell may always take the lesser of these
LEAST_STEP, MOST_STEP_SHARE = 1 << 20, 1 / 10
SHORTEST_GAP, LONGEST_GAP = 0.005, 0.25


class CellMemory(NamedTuple):
    """How memory has gone since the cell began, or was last interrupted."""

    trails: Mapping[str, blame.Trail] = {}  # by pool
    held: int | None = None
    peak: int = 0
    steps: tuple[int, ...] = (0, 0, 0)  # the last rises of the peak
    gap: float = SHORTEST_GAP  # until the next sample
    exhausted: Reading | None = None  # the pool for which the cell must be interrupted now


def observe(seen: CellMemory, sample: Sample) -> CellMemory:
    """The sample's one job is the kernel, with its subprocesses."""
    [kernel] = sample.jobs
    held = kernel.use["host"]
    if held is None:
        return CellMemory(gap=LONGEST_GAP)
    peak, steps, next_step = seen.peak, seen.steps, 0
    if seen.held is not None and (step := held - max(seen.held, peak)) >= LEAST_STEP:
        peak, steps = held, (*steps[1:], step)
        next_step = sorted(steps)[1]  # one step is no trend
    trails, gap, exhausted = {}, LONGEST_GAP, None
    for reading in sample.readings:
        if reading.total is None or reading.free is None:
            continue
        pool, total = reading.pool, reading.total
        room = reading.free + reading.reclaimable - reading.overdraft
        trails[pool] = blame.extend(seen.trails.get(pool, ()), sample.time, room, total, [kernel], pool)
        trail = trails[pool]
        distance = room - _threshold(reading.kind, total, next_step)
        gap = min(gap, max(distance / pacing.FASTEST_FILL, SHORTEST_GAP))
        if (
            distance < 0
            and held - trail[0].use[kernel.id] > _allowance(reading.kind, total, trail[0].left)
            and min(blame.shares_of_fall(kernel.id, trail, total)) >= blame.CONSUMER_SHARE
        ):
            exhausted = reading
    return CellMemory(trails, held, peak, steps, gap, exhausted)


def _threshold(kind: str, total: int, next_step: int) -> float:
    """A cell cannot be interrupted in the middle of an allocation, so there must be room for one more."""
    if kind == "job":  # nothing but devwatch enforces a limit, so the cell may use all of it
        return 0
    reserve = max(min(total * timing.LAST_SHARE, timing.LAST_BYTES), LEAST_RESERVE)
    return reserve + min(next_step, total * MOST_STEP_SHARE)


def _allowance(kind: str, total: int, room_at_start: int) -> float:
    small = min(SMALL_CELL, total * SMALL_CELL_SHARE)
    return small if kind == "job" else min(small, room_at_start / 2)
