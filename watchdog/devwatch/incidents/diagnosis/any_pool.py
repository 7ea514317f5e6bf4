"""Causes that RAM and a GPU share. A function that looks for one cause returns None if it is not there."""

from devwatch.incidents import causes
from devwatch.incidents.causes import Cause
from devwatch.incidents.diagnosis import growth, holders, signs
from devwatch.incidents.diagnosis.evidence import Evidence
from devwatch.incidents.diagnosis.finding import Finding
from devwatch.incidents.diagnosis.growth import Rise
from devwatch.incidents.diagnosis.holders import Suspect

AMPLE_SHARE = 1 / 4  # with this much free, nothing was too much for the pool
LEAKING_SHARE = 1 / 3  # a job that kept growing, and took this much of a rise, is not cleared by a neighbour
MAX_FILL_SECONDS = 5.0


def in_replaced_workers(evidence: Evidence) -> Finding:
    points = evidence.job_series
    rise = growth.climb_of(points) if len(points) > 1 else None
    if not evidence.is_server:
        return Finding(causes.LOADER_WORKERS, rise)
    # A snapshot is of one worker, so a holder need explain only that one's part of the rise.
    amount = evidence.worker_restarts.first.get("grown_bytes", 0) // 2
    suspect = holders.find_suspect(
        evidence.tensor_snapshots, amount, on_device=evidence.is_on_device, phase="serving"
    )
    if not suspect and (shape := evidence.job_rise) and shape.shape == "jump":
        return Finding(causes.SPIKE, shape)  # one large request
    return Finding(leak_in(suspect) if suspect else causes.LEAK, rise, suspect)


def neighbour(evidence: Evidence) -> Finding | None:
    """A rising pool is blamed on whoever took most of the rise, and a steady one on whoever holds most of it."""
    reading, rise = evidence.reading, growth.rise_if_any(evidence.pool_series)
    if reading is None or reading.kind == "job" or (evidence.firing and evidence.firing.job):
        return None
    if evidence.job is None:
        return Finding(causes.NO_JOB, rise)
    if evidence.job_use is None:
        return None
    others = evidence.others_use
    if rise is None or rise.shape == "steady":
        # Sampling can miss a jump that ends in the kernel's kill, so then a small share proves nothing.
        is_share_reliable = signs.is_tight(reading) or not evidence.was_oom_killed
        return Finding(causes.NEIGHBOUR) if is_share_reliable and evidence.job_use < others else None
    taken = evidence.job_use - (evidence.job_use_in(evidence.during(rise)[0]) or 0)
    if (own := evidence.job_rise) and own.shape == "climb" and taken >= rise.amount * LEAKING_SHARE:
        return None
    # A driver's figures for the pool and for the job may be a sample apart, so others must still hold it.
    return Finding(causes.NEIGHBOUR, rise) if taken < rise.amount / 2 <= others else None


def own_growth(evidence: Evidence) -> Finding:
    """From the shape of the job's use, and the variable that the snapshots saw grow."""
    suspect = _suspect(evidence)
    if (rise := _own_rise(evidence, suspect)) is None:
        return unknown(evidence)
    if rise.shape == "steady":
        return unknown(evidence, rise) if evidence.was_oom_killed else Finding(causes.TIGHT_FIT, rise)
    if not evidence.is_on_device and evidence.largest_growth(rise)[0] == "worker":
        return Finding(causes.LOADER_WORKERS, rise)
    if rise.shape == "jump":
        is_carried = suspect and suspect.carries_graph
        return Finding(causes.CARRIED_GRAPH_SPIKE if is_carried else causes.SPIKE, rise, suspect)
    return Finding(leak_in(suspect) if suspect else causes.LEAK, rise, suspect)


def _suspect(evidence: Evidence) -> Suspect | None:
    entries, rise = evidence.tensor_snapshots, evidence.job_rise
    if evidence.is_on_device and evidence.snapshot_at_error:  # `_piling_up` reads that, which shows more
        return None
    # The last snapshot may be from the middle of the rise. A climb in RAM is compared between two snapshots instead.
    amount = rise.amount // 2 if rise and (evidence.is_on_device or rise.shape == "jump") else 0
    return holders.find_suspect(entries, amount, on_device=evidence.is_on_device)


def _own_rise(evidence: Evidence, suspect: Suspect | None) -> Rise | None:
    """The shape of the samples, corrected by what the job was doing meanwhile."""
    points = evidence.job_series
    if (rise := evidence.job_rise) is None:
        return None
    if rise.shape == "climb":  # one large tensor takes a few seconds to fill, within one training step
        slow = growth.rise_of(points, min_climb_seconds=MAX_FILL_SECONDS)
        steps = set(evidence.steps_during(slow))
        rise = slow if slow.shape == "jump" and 0 not in steps and len(steps) < 3 else rise
    # An agent reports once a second, so two different step counts may both predate a jump, but three cannot.
    kept_stepping = len(set(evidence.steps_during(rise))) >= 3
    is_slow = kept_stepping and rise.seconds > growth.MIN_CLIMB_SECONDS * 3
    is_late_climb = rise.shape == "jump" and (
        (is_slow and not growth.is_one_stair(points, rise)) or _refills_what_was_freed(evidence, rise)
    )
    return growth.climb_of(points) if is_late_climb or (suspect and suspect.grew_by_degrees) else rise


def _refills_what_was_freed(evidence: Evidence, rise: Rise) -> bool:
    """Whether a climb was under way, and only devwatch's release of caches makes its end look like a jump."""
    releases = [e.time for e in evidence.events if e.fields.get("freed_bytes", 0) >= rise.amount / 2]
    if evidence.is_on_device or not releases:
        return False
    before = [point for point in evidence.job_series if point[0] <= releases[-1]]
    until_peak = before[: before.index(max(before, key=lambda point: point[1])) + 1] if before else []
    is_in_rise = rise.start[0] - signs.LAST_SECONDS <= releases[-1] <= rise.peak[0]
    return is_in_rise and len(until_peak) > 1 and growth.rise_of(until_peak).shape == "climb"


def leak_in(suspect: Suspect) -> Cause:
    if suspect.carries_graph:
        return causes.CARRIED_GRAPH
    if suspect.keeps_graph:
        return causes.KEPT_GRAPHS
    is_seen_growing = suspect.holder.before or suspect.holder.device == "cpu"
    return causes.BY_HOLDER.get(
        suspect.holder.kind, causes.HELD_LEAK if is_seen_growing else causes.COLLECTED
    )


def unheld(evidence: Evidence, usual: Finding) -> Finding:
    """No variable holds the growth. The source may show what does."""
    traps = ((code, lines) for snapshot in evidence.snapshots for code, lines in snapshot.traps.items())
    found = (
        usual._replace(cause=causes.BY_TRAP[code], lines=at)
        for code, at in traps
        if at and code in causes.BY_TRAP
    )
    return next(found, usual)


def with_ample_room(evidence: Evidence) -> Finding | None:
    """A rule may fire at any level, and one that ended nothing proves no shortage."""
    reading, has_ended = evidence.reading, evidence.was_stopped or evidence.was_oom_killed or evidence.failure
    is_ample = reading and (reading.free or 0) >= (reading.total or 0) * AMPLE_SHARE
    return Finding(causes.ROOM_LEFT) if is_ample and not has_ended else None


def unknown(evidence: Evidence, rise: Rise | None = None) -> Finding:
    if evidence.was_oom_killed:
        return Finding(causes.UNSEEN_JUMP, rise)
    return Finding(causes.UNEXPLAINED_ERROR if evidence.failure else causes.UNKNOWN, rise)
