"""Which cause filled RAM, or ended a job that was not short of it."""

import signal

from devwatch.incidents import causes
from devwatch.incidents.diagnosis import any_pool, calls, growth, holders, loaders, signs, workers
from devwatch.incidents.diagnosis.evidence import Evidence
from devwatch.incidents.diagnosis.finding import Finding
from devwatch.incidents.diagnosis.growth import Rise
from devwatch.incidents.diagnosis.holders import EXPLAINING_SHARE
from devwatch.text import format_bytes

MIN_NATIVE_BYTES = 16 << 20  # between two snapshots, before it means much that no variable holds it
ROOMY_SHARE = 1 / 10  # with less free than this, a SIGKILL may have come from another memory guard


def find_cause(evidence: Evidence) -> Finding:
    found = loaders.no_descriptors(evidence) or loaders.full_shm(evidence) or _other_node(evidence)
    return found or _full_ram(evidence) or _with_room_left(evidence)


def _other_node(evidence: Evidence) -> Finding | None:
    had_own_trouble = evidence.failure or evidence.firings or evidence.was_oom_killed
    return Finding(causes.OTHER_NODE) if evidence.followed_other_node and not had_own_trouble else None


def _full_ram(evidence: Evidence) -> Finding | None:
    if evidence.reading is None or not evidence.is_in_ram:
        return any_pool.unknown(evidence)
    has_raised = evidence.failure_kind == "memory_error"
    is_short = signs.is_tight(evidence.reading) and (evidence.ends_abruptly or has_raised)
    is_short |= evidence.ends_abruptly and calls.had_asked_too_much(evidence)
    was_swapped = evidence.remedy == "swapped"  # and so was shown to be the cause
    if not (evidence.firing or evidence.was_stopped or evidence.was_oom_killed or is_short or was_swapped):
        return None
    if not was_swapped and (neighbour := any_pool.neighbour(evidence)):
        return neighbour
    own = any_pool.own_growth(evidence)
    if saving := _own_save(evidence, own.rise):
        return saving
    if (
        own.cause.kind in ("spike", "tight_fit")
        and not (is_short or was_swapped)
        and (roomy := any_pool.with_ample_room(evidence))
    ):
        return roomy
    for snapshot in evidence.snapshots[:1]:
        if old := holders.find_earlier_value(snapshot, evidence.job_use or 0, "replaced", on_device=False):
            return Finding(causes.REPLACED, own.rise, old)
    if not (own.suspect or own.cause.kind == "unknown"):
        may_be_queue = own.cause is causes.LOADER_WORKERS or evidence.snapshots
        queue = loaders.prefetch(evidence, causes.PREFETCH, own.rise) if may_be_queue else None
        own = queue or (_native(evidence, own.rise) if own.cause is causes.LEAK else None) or own
    own = calls.one_call(evidence, own) or own
    return loaders.files_in_shm(evidence, own) or workers.refine(evidence, own)


def _own_save(evidence: Evidence, rise: Rise | None) -> Finding | None:
    """The save is the cause if it took more than the job had grown. The kernel may kill before a sample sees it."""
    grown = rise.amount if rise and rise.shape != "steady" else 0
    died_saving = evidence.was_oom_killed and evidence.saves.is_under_way(evidence.time)
    took_more = did_save_fill_pool(evidence) and evidence.save_use > grown
    return Finding(causes.OWN_SAVE, rise) if took_more or (died_saving and not grown) else None


def did_save_fill_pool(evidence: Evidence) -> bool:
    """Whether devwatch's save had taken most of the room that the job left, when the rule fired or the job died."""
    moment = evidence.firing.time if evidence.firing else evidence.time
    last = next((entry for entry in reversed(evidence.run_up) if entry.time <= moment), None)
    reading = last and evidence.reading_in(last)
    return bool(last and reading and evidence.save_use_in(last) >= max(reading.free or 0, growth.MIN_NOISE))


def _native(evidence: Evidence, rise: Rise | None) -> Finding | None:
    """The process grew, and its variables did not."""
    compared = (snapshot for snapshot in evidence.snapshots if snapshot.held_more is not None)
    if (snapshot := max(compared, key=lambda each: each.process_growth, default=None)) is None:
        return None
    grown, held = snapshot.process_growth, snapshot.held_more or 0
    if grown < MIN_NATIVE_BYTES or held >= grown * EXPLAINING_SHARE:
        return None
    held_by = (
        f"no variable: while the process grew by {format_bytes(grown)}, Python's grew by {format_bytes(held)}"
    )
    if not (snapshot.inputs and len(snapshot.inputs.shapes) > 1):
        return any_pool.unheld(evidence, Finding(causes.UNHELD, rise, facts={"held by": held_by}))
    held_by += f"; the model was given {', '.join(map(str, snapshot.inputs.shapes))}"
    return Finding(causes.NATIVE_CACHES, rise, lines=[snapshot.inputs.line], facts={"held by": held_by})


def _with_room_left(evidence: Evidence) -> Finding:
    """The job died, and neither a rule nor the kernel found RAM short."""
    reading = evidence.reading
    free, total = (reading.free or 0, reading.total or 0) if reading else (0, 0)
    if evidence.failure and evidence.requested_bytes > free:
        return Finding(causes.SPIKE)
    if free < total * ROOMY_SHARE:
        return any_pool.unknown(evidence, evidence.job_rise)
    was_killed = evidence.died_of(signal.SIGKILL) or evidence.failure_kind == "killed_worker"
    is_counted = evidence.end and evidence.end.counter
    return Finding(causes.OUTSIDE_KILL) if was_killed and is_counted else any_pool.unknown(evidence)
