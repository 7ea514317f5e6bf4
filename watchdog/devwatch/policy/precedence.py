"""Where several jobs are consuming a pool, which of them goes first.

Priority and protection only choose among the guilty. A steady job is never ended in the place of a leaking one,
however low its priority.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from devwatch.model import Job
from devwatch.policy import blame
from devwatch.policy.blame import Mark, Trail

STRETCHES = 2  # one step is no trend
LEAST_SHARE = 1 / 4  # of each stretch


def suspect_among(jobs: Sequence[Job], trail: Trail, total: int, used: int) -> Job | None:
    """The job that `blame` finds, unless another user's jobs took more between them: then the worst of those."""
    found = blame.culprit(trail, total, used)
    suspect = next((job for job in jobs if job.id == found), None)
    if suspect is None or not (marks := _last_stretches(trail, total, 1)):
        return suspect
    present, start = marks
    growth = blame.growth_between(start, present)
    by_owner: Counter[int | None] = Counter()
    for job in jobs:
        by_owner[job.owner] += max(0, growth.get(job.id, 0))
    [(owner, most)] = by_owner.most_common(1)
    if most <= by_owner[suspect.owner]:
        return suspect
    return max((job for job in jobs if job.owner == owner), key=lambda job: growth.get(job.id, 0))


def first_to_go(suspect: Job, covered: Sequence[Job], trail: Trail, total: int) -> Job | None:
    """Among the jobs that a rule covers, which need not include the suspect."""
    consumers = [job for job in covered if job.id == suspect.id]
    # What nobody selected is as a stranger: no job pays for it.
    if suspect.selector is not None and (marks := _last_stretches(trail, total, STRETCHES)):
        consumers += [job for job in covered if job.selector is not None and _took_part_in(marks, job.id)]
    return min(consumers, key=lambda job: (job.protected, job.priority), default=None)


def _last_stretches(trail: Trail, total: int, count: int) -> list[Mark]:
    """Their ends, newest first. Empty if the trail is shorter than they are."""
    marks, stretch = [trail[-1]], blame.stretch_of(total)
    for mark in reversed(trail):
        if mark.left - marks[-1].left >= stretch:
            marks.append(mark)
            if len(marks) > count:
                return marks
    return []


def _took_part_in(marks: list[Mark], job: str) -> bool:
    return all(job in mark.use for mark in marks) and all(
        later.use[job] - earlier.use[job] >= (earlier.left - later.left) * LEAST_SHARE
        for later, earlier in pairwise(marks)
    )
