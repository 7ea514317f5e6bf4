"""Which job, if any, is shown to be consuming a pool.

The largest job may be the steady victim of a small leaking one, so what counts is who took the last stretch of
the room. A pool's trail keeps, for each level that it has fallen through, when it was last there and what each
job held then. Priority and protection only choose among the jobs that are consuming it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from devwatch.model import Job

STRETCH_SHARE, LONGEST_STRETCH = 1 / 20, 256 << 20  # long enough to stand out from the noise
MOST_MARKS = 256
RECENT_SECONDS = 60.0
SHARE_LAPSES_AFTER = 10.0  # seconds; an `exec` renews its shares only while the pool falls near its lines
CONSUMER_SHARE = 1 / 4  # a job that took this much of each of the last two stretches is a consumer too


class Mark(NamedTuple):
    time: float
    left: int
    use: Mapping[str, int]  # by job


Trail = tuple[Mark, ...]  # falling; the last is the present


class Shares(NamedTuple):
    """How much of a pool's fall one job took, from 0 to 1."""

    of_stretch: float = 0.0
    of_minute: float = 0.0


def extend(trail: Trail, now: float, left: int, total: int, jobs: Sequence[Job], pool: str) -> Trail:
    use = {job.id: amount for job in jobs if (amount := job.use[pool]) is not None}
    for job in jobs:
        if trail and job.id in use and job.id not in trail[-1].use:
            trail = tuple(_with_new_job(mark, job, use[job.id]) for mark in trail)
    kept = len(trail)
    while kept and trail[kept - 1].left <= left:
        kept -= 1
    if kept >= 2 and trail[kept - 2].left - trail[kept - 1].left < _stretch(total) / 4:
        kept -= 1
    return (*trail[max(0, kept + 1 - MOST_MARKS) : kept], Mark(now, left, use))


def suspect(jobs: Sequence[Job], trail: Trail, total: int, used: int, pool: str) -> Job | None:
    present, starts = trail[-1], _starts(trail, total)
    if not (measured := [job for job in jobs if job.id in present.use]):
        return None
    if not starts:  # the pool was low before we looked, so only holding most of what is used is proof
        largest = max(measured, key=lambda job: present.use[job.id])
        return largest if present.use[largest.id] > used / 2 else None
    growth = _growth(starts[0], present)
    worst = max(measured, key=lambda job: growth[job.id])
    of_stretch = worst.peer_shares.get(pool, ())
    spans = zip(starts, (of_stretch, worst.peer_shares_of_minute.get(pool, of_stretch)), strict=False)
    if not all(_outgrew_other_processes(worst, start, present, peers) for start, peers in spans):
        return None
    if not _last_stretches(trail, total, 1):
        return worst
    # A user cannot avoid the blame by spreading a leak over several jobs.
    by_owner: Counter[int | None] = Counter()
    for job in measured:
        by_owner[job.owner] += max(0, growth[job.id])
    [(owner, most)] = by_owner.most_common(1)
    if most <= by_owner[worst.owner]:
        return worst
    return max((job for job in measured if job.owner == owner), key=lambda job: growth[job.id])


def first_to_end(suspect: Job, covered: Sequence[Job], trail: Trail, total: int) -> Job | None:
    """Among the jobs that a rule covers, which need not include the suspect."""
    consumers = [job for job in covered if job.id == suspect.id]
    # No other job is ended in the place of one that no [[job]] table selects.
    if suspect.selector is not None and (marks := _last_stretches(trail, total, 2)):
        consumers += [job for job in covered if job.selector is not None and _took_part_in(marks, job.id)]
    return min(consumers, key=lambda job: (job.protected, job.priority), default=None)


def shares_of_fall(job: str, trail: Trail, total: int) -> Shares:
    present, starts = trail[-1], _starts(trail, total)
    if not starts or job not in present.use:
        return Shares()
    shares = [(present.use[job] - start.use[job]) / (start.left - present.left) for start in starts]
    return Shares(*(min(1.0, max(0.0, share)) for share in (shares[0], shares[-1])))


def _stretch(total: int) -> float:
    return min(total * STRETCH_SHARE, LONGEST_STRETCH)


def _starts(trail: Trail, total: int) -> tuple[Mark, ...]:
    """Where the last stretch began, and the last minute if that is longer. Empty if no real fall was seen."""
    present = trail[-1]
    start = next((mark for mark in reversed(trail) if mark.left - present.left >= _stretch(total)), trail[0])
    if start.left - present.left < _stretch(total) / 8:
        return ()
    # A job that takes the last few bytes, just after another process took most, is not the cause.
    recent = next(mark for mark in trail if present.time - mark.time <= RECENT_SECONDS)
    return (start, recent) if recent.time < start.time else (start,)


def _growth(start: Mark, present: Mark) -> dict[str, int]:
    return {job: use - start.use[job] for job, use in present.use.items()}


def _outgrew_other_processes(job: Job, start: Mark, present: Mark, peer_shares: Sequence[float]) -> bool:
    """Jobs under other `exec`s count with this one, if it grows at least half as fast as the worst of them."""
    growth, fall = _growth(start, present), start.left - present.left
    peers = [share * fall for share in peer_shares]
    others = fall - sum(growth.values()) - sum(peers)
    own = growth[job.id]
    return own > 0 and own >= max(peers, default=0) / 2 and own + sum(peers) > others


def _last_stretches(trail: Trail, total: int, count: int) -> list[Mark]:
    """Their ends, newest first. Empty if the trail is shorter than they are."""
    marks = [trail[-1]]
    for mark in reversed(trail):
        if mark.left - marks[-1].left >= _stretch(total):
            marks.append(mark)
            if len(marks) > count:
                return marks
    return []


def _took_part_in(marks: list[Mark], job: str) -> bool:
    return all(job in mark.use for mark in marks) and all(
        later.use[job] - earlier.use[job] >= (earlier.left - later.left) * CONSUMER_SHARE
        for later, earlier in pairwise(marks)
    )


def _with_new_job(mark: Mark, job: Job, first_seen: int) -> Mark:
    """Before it started a job held nothing. Between then and our first look, no growth is shown."""
    return mark._replace(use={job.id: 0 if mark.time <= job.started else first_seen, **mark.use})
