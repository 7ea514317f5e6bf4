"""When to take another snapshot of a job that is in trouble, so that the last has the figures at the end."""

from devwatch.model import Job, Sample

LEAST_ROOM = 24 << 20  # a snapshot takes some RAM itself, and must not be what ends the job
# Where the kernel enforces the limit, the last of the room is the page cache that holds the job's own code.
KEPT_BACK = {"host": 104 << 20, "cgroup": 104 << 20, "job": 0}


def ram_left(job: Job, sample: Sample) -> float:
    pools = (r for r in sample.readings if r.pool in job.use and r.kind in KEPT_BACK)
    rooms = (r.free + r.reclaimable - KEPT_BACK[r.kind] for r in pools if r.free is not None)
    return min(rooms, default=float("inf"))


def is_affordable(room: float) -> bool:
    return room >= LEAST_ROOM


def is_due(room: float, room_at_last: float) -> bool:
    return is_affordable(room) and room < room_at_last * 2 / 3
