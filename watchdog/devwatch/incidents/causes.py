"""From the evidence to a cause. Where the evidence does not reach, the cause is "unknown"."""

import signal
from typing import Literal, NamedTuple

from devwatch.incidents import growth, signs
from devwatch.incidents.case import Case
from devwatch.incidents.growth import Rise
from devwatch.incidents.holders import Suspect, find_suspect
from devwatch.model import Reading

Kind = Literal[
    "leak",
    "kept_graph",
    "loader_workers",
    "shm_full",
    "spike",
    "device_full",
    "fragmentation",
    "neighbour",
    "tight_fit",
    "kernel_oom_kill",
    "outside_kill",
    "unknown",
]
FRAGMENTED_SHARE = 1 / 4  # of what the allocator has reserved
ROOMY_SHARE = 1 / 10  # with less free than this, a SIGKILL may have come from another memory guard
SMALL_SHM = 1 << 30  # a batch can fill one of these between two samples
LONGEST_FILL_SECONDS = 5.0
WARM_UP_STEPS = 10  # a device's allocator grows over the first few


class Cause(NamedTuple):
    kind: Kind
    rise: Rise | None = None  # of the job's use; for a neighbour, of the pool's
    suspect: Suspect | None = None


def find_cause(case: Case) -> Cause:
    """For a kernel OOM kill, this is what led to it."""
    failure, reading = case.failure.kind if case.failure else None, case.reading
    if failure == "device_oom" or (reading and reading.is_device):
        return _on_device(case)
    if failure == "shm" or (reading and reading.kind == "shm" and _shm_ran_out(case, reading)):
        return Cause("shm_full", case.rise(case.used_in))
    if reading is None or reading.kind == "shm":
        return Cause("unknown")
    is_short = signs.is_tight(reading) and (case.has_no_ending or failure == "memory_error")
    if case.firing or case.was_stopped or case.was_oom_killed or is_short:
        return _neighbour(case, reading) or _own_growth(case)
    if case.failure and (case.failure.requested or 0) > (reading.free or 0):
        return Cause("spike")
    is_roomy = (reading.free or 0) >= (reading.total or 0) * ROOMY_SHARE
    was_killed = case.died_of(signal.SIGKILL) or failure == "killed_worker"
    if was_killed and is_roomy and case.end and case.end.counter:
        return Cause("outside_kill")
    return Cause("unknown", None if is_roomy else case.rise(case.use_in))


def allocator_figures(case: Case) -> tuple[int, int] | None:
    """Bytes in live tensors, and bytes reserved with none in them."""
    if (failure := case.failure) and failure.allocated is not None and failure.cached is not None:
        return failure.allocated, failure.cached
    job, reading = case.job_in(case.run_up[-1]) if case.run_up else None, case.reading
    if job and reading and (reserved := job.reserved.get(reading.pool)):
        cached = min(reserved, job.cached.get(reading.pool, 0))
        return reserved - cached, cached
    return None


def _shm_ran_out(case: Case, reading: Reading) -> bool:
    if case.firing or signs.is_tight(reading):
        return True
    return case.failure is not None and (reading.total or 0) <= SMALL_SHM


def _on_device(case: Case) -> Cause:
    if case.reading and (neighbour := _neighbour(case, case.reading)):
        return neighbour
    allocated, cached = allocator_figures(case) or (0, 0)
    requested = (case.failure and case.failure.requested) or 0
    if cached and cached >= max(requested, (allocated + cached) * FRAGMENTED_SHARE):
        return Cause("fragmentation")
    own = _own_growth(case)
    steps = [case.steps_in(entry) for entry in case.during(own.rise)] if own.rise else [0]
    is_leak = own.kind in ("leak", "kept_graph") and (own.suspect or steps[-1] - steps[0] > WARM_UP_STEPS)
    return own if is_leak or (own.kind == "spike" and steps[0] > WARM_UP_STEPS) else Cause("device_full")


def _neighbour(case: Case, reading: Reading) -> Cause | None:
    """Size is not guilt while the pool is filling: then it is who took the last of it."""
    if reading.kind == "job" or (case.firing and case.firing.job):
        return None
    rise = case.rise(case.used_in)
    if case.job is None:
        return Cause("neighbour", rise)
    if case.use is None:
        return None
    if rise is None or rise.shape == "steady":
        # Sampling can miss a jump that ends in the kernel's kill, so then a small share proves nothing.
        is_small = case.use < (reading.used or 0) / 2 and (signs.is_tight(reading) or not case.was_oom_killed)
        return Cause("neighbour") if is_small else None
    taken = case.use - (case.use_in(case.during(rise)[0]) or 0)
    return Cause("neighbour", rise) if taken < rise.amount / 2 else None


def _within_one_step(case: Case) -> Rise | None:
    """A large tensor takes seconds to fill, and is still one allocation."""
    rise = growth.rise_of(case.series(case.use_in), always_brief=LONGEST_FILL_SECONDS)
    counts = {case.steps_in(entry) for entry in case.during(rise)}
    return rise if rise.shape == "jump" and 0 not in counts and len(counts) < 3 else None


def _own_growth(case: Case) -> Cause:
    if (rise := case.rise(case.use_in)) is None:
        return Cause("unknown")
    if rise.shape == "climb":
        rise = _within_one_step(case) or rise
    on_device = case.reading is not None and case.reading.is_device
    suspect = find_suspect(case.censuses, on_device=on_device)
    # An agent reports once a second, so two counts may both be from before a jump. Three cannot.
    kept_stepping = len({case.steps_in(entry) for entry in case.during(rise)}) >= 3
    if (suspect and suspect.grew_over_steps and rise.shape != "climb") or (
        rise.shape == "jump" and kept_stepping and rise.seconds > growth.SHORTEST_CLIMB_SECONDS * 3
    ):
        rise = growth.climb_of(case.series(case.use_in))
    if rise.shape == "steady":
        return Cause("unknown" if case.was_oom_killed else "tight_fit", rise)
    if not on_device and case.grower(rise)[0] == "worker":
        return Cause("loader_workers", rise)
    if rise.shape == "jump":
        return Cause("spike", rise, suspect)
    return Cause("kept_graph" if suspect and suspect.keeps_graph else "leak", rise, suspect)
