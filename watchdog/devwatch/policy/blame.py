"""Which job, if any, is shown to be consuming a pool.

Size is not guilt: a large steady job is the victim of a small leaking one. The question is who took the last
stretch of the room. The trail keeps, for each level that the pool has fallen through, the last moment it was
there and what each job held then.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from devwatch.model import Job

STRETCH_SHARE, LONGEST_STRETCH = 1 / 20, 256 << 20  # long enough to stand out from the noise
MOST_MARKS = 256
RECENT_SECONDS = 60.0


class Mark(NamedTuple):
    time: float
    left: int
    use: Mapping[str, int]  # by job


Trail = tuple[Mark, ...]  # falling; the last is the present


def extend(trail: Trail, now: float, left: int, total: int, jobs: Sequence[Job], pool: str) -> Trail:
    use = {job.id: amount for job in jobs if (amount := job.use[pool]) is not None}
    for job in jobs:
        if trail and job.id in use and job.id not in trail[-1].use:
            trail = tuple(_with_newcomer(mark, job, use[job.id]) for mark in trail)
    kept = len(trail)
    while kept and trail[kept - 1].left <= left:
        kept -= 1
    if kept >= 2 and trail[kept - 2].left - trail[kept - 1].left < stretch_of(total) / 4:
        kept -= 1
    return (*trail[max(0, kept + 1 - MOST_MARKS) : kept], Mark(now, left, use))


def culprit(trail: Trail, total: int, used: int) -> str | None:
    present, stretch = trail[-1], stretch_of(total)
    if not present.use:
        return None
    start = next((mark for mark in reversed(trail) if mark.left - present.left >= stretch), trail[0])
    if start.left - present.left < stretch / 8:
        # The fall came before we looked. Only holding most of what is used is proof enough.
        largest = max(present.use, key=present.use.__getitem__)
        return largest if present.use[largest] > used / 2 else None
    growth = growth_between(start, present)
    suspect = max(growth, key=growth.__getitem__)
    # A job that takes the crumbs just after a stranger took the loaf is not the cause.
    recent = next(mark for mark in trail if present.time - mark.time <= RECENT_SECONDS or mark is present)
    spans = (start, recent) if recent.time < start.time else (start,)
    return suspect if all(_outgrew_strangers(suspect, mark, present) for mark in spans) else None


def stretch_of(total: int) -> float:
    return min(total * STRETCH_SHARE, LONGEST_STRETCH)


def growth_between(start: Mark, present: Mark) -> dict[str, int]:
    return {job: use - start.use[job] for job, use in present.use.items()}


def _outgrew_strangers(suspect: str, start: Mark, present: Mark) -> bool:
    growth = growth_between(start, present)
    strangers = start.left - present.left - sum(growth.values())
    return growth[suspect] > max(0, strangers)


def _with_newcomer(mark: Mark, job: Job, first_seen: int) -> Mark:
    """Before it started a job held nothing. Between then and our first look, no growth is shown."""
    return mark._replace(use={job.id: 0 if mark.time <= job.started else first_seen, **mark.use})
