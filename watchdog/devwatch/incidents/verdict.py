"""The verdict in words: what ran out, what grew, what was tried, where the work is, and what to do next."""

import shlex
import signal
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from devwatch import limits
from devwatch.incidents import phrases
from devwatch.incidents.case import Case
from devwatch.incidents.causes import Cause, Kind, allocator_figures, find_cause
from devwatch.incidents.entries import ExitEntry, VerdictEntry
from devwatch.incidents.growth import Rise
from devwatch.incidents.record import Record
from devwatch.model import Reading
from devwatch.text import format_bytes, format_seconds, signal_name

LONGEST_DETAIL = 200


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    summary: str
    facts: dict[str, str]  # by label, in the order of telling
    case: Case
    cause: Cause

    def for_terminal(self) -> list[str]:
        return [f"devwatch: {self.summary}", *(f"  {label:<12}{text}" for label, text in self.facts.items())]

    def in_one_line(self) -> str:
        told = (
            label for label in ("grew", "held by", "neighbour", "tried", "checkpoint") if label in self.facts
        )
        return " ".join([self.summary, *(f"{label.capitalize()}: {self.facts[label]}." for label in told)])


def judge(record: Record, job: str | None = None, pool: str | None = None) -> Verdict:
    """With no subject given, it is the one that the record names."""
    if not (job or pool) and (conclusions := record.all(VerdictEntry)):
        job, pool = conclusions[-1].job, conclusions[-1].pool
    case = Case(record, job, pool)
    cause = find_cause(case)
    kind: Kind = "kernel_oom_kill" if case.was_oom_killed else cause.kind
    facts = {
        "pool": case.reading and _pool(case, case.reading),
        "error": case.failure and case.failure.headline[:LONGEST_DETAIL],
        "allocator": _allocator(case),
        "neighbour": _neighbour(case, cause.rise) if cause.kind == "neighbour" else None,
        "grew": _growth(case, cause),
        "held by": cause.suspect and cause.suspect.describe(),
        "tried": "; ".join(_attempts(case)),
        "checkpoint": _checkpoint(case),
        "next": _advice(case, cause),
    }
    return Verdict(
        kind, _summary(case, cause), {label: text for label, text in facts.items() if text}, case, cause
    )


def _summary(case: Case, cause: Cause) -> str:
    pool = phrases.pool_name(case.reading) if case.reading else "the GPU" if case.failure else "memory"
    if case.failure and case.failure.kind == "shm":
        pool = "/dev/shm"
    finding = phrases.FINDINGS[cause.kind].format(job=case.name, pool=pool)
    if case.job is None and cause.kind == "neighbour":
        finding = f"Room was short in {pool}, and no job was shown to be the cause"
    elif case.was_oom_killed and cause.kind == "unknown":
        finding = "What filled it came too fast to be seen"
    return " ".join(f"{sentence}." for sentence in (_fate(case, pool), finding) if sentence)


def _fate(case: Case, pool: str) -> str | None:
    name, end = case.name, case.end
    if end is None:
        return (
            f"The record stops while {name} was running, so devwatch died too" if case.has_no_ending else None
        )
    if case.was_oom_killed:
        victim = name if case.died_of(signal.SIGKILL) or end.status is None else f"a process of {name}"
        return f"The kernel killed {victim} when {pool} ran out"
    if end.stopped:
        was_killed = any(
            a.get("action") == "kill" and a.get("outcome") == "done" for a in case.finished_actions()
        )
        return f"{name} was {'killed' if was_killed else 'stopped'} by devwatch"
    if end.status is None or end.status == 0:
        return f"{name} {'exited' if end.status is None else 'finished'}"
    if end.status < 0:
        return f"{name} died of {signal_name(-end.status) or f'signal {-end.status}'}"
    return f"{name} exited with status {end.status}"


def _pool(case: Case, reading: Reading) -> str:
    used, total = format_bytes(reading.used or 0), format_bytes(reading.total or 0)
    text = f"{phrases.pool_owner(reading)}: {used} of {total} used"
    if reading.kind != "job" and case.use is not None:
        text += f", {format_bytes(case.use)} by {case.name}"
    job = case.job_in(case.run_up[-1])
    fractions = {**case.run_up[-1].sample.fractions, **(job.fractions if job else {})}
    if fraction := limits.fraction_for(reading.kind, fractions):
        text += f"; its *_MEMORY_FRACTION allows {fraction:.0%}"
    return text


def _allocator(case: Case) -> str | None:
    if (figures := allocator_figures(case)) is None:
        return None
    return (
        f"torch had reserved {format_bytes(sum(figures))}, of which tensors took {format_bytes(figures[0])}"
    )


def _neighbour(case: Case, rise: Rise | None) -> str:
    others = ((case.reading and case.reading.used) or 0) - (case.use or 0)
    to_explain = rise.amount if rise else others
    named = [action for action in case.finished_actions() if isinstance(action.get("consumer_bytes"), int)]
    # A search that came just after the neighbour had died has named some bystander.
    found = max(named, key=lambda action: action["consumer_bytes"], default=None)
    if found and found["consumer_bytes"] >= to_explain / 4:
        size = format_bytes(found["consumer_bytes"])
        return f"{found.get('consumer')} (PID {found.get('consumer_pid')}), which held {size}"
    first, last = case.during(rise)[0] if rise else None, case.run_up[-1]
    before = {job.id: job.use.get(case.pool or "") or 0 for job in first.sample.jobs} if first else {}
    taken = {
        f"{job.name} (PID {job.pid})": (job.use.get(case.pool or "") or 0) - before.get(job.id, 0)
        for job in last.sample.jobs
        if job.id != case.job_id
    }
    if taken and max(taken.values()) > to_explain / 2:
        return f"{max(taken, key=taken.__getitem__)}, which took {format_bytes(max(taken.values()))}"
    listed = (case.reading and case.reading.processes) or {}
    if strangers := {pid: size for pid, size in listed.items() if pid not in case.processes}:
        pid = max(strangers, key=strangers.__getitem__)
        return f"PID {pid}, which held {format_bytes(strangers[pid])}"
    return f"processes that the record does not name, which held {format_bytes(others)}"


def _growth(case: Case, cause: Cause) -> str | None:
    if (rise := cause.rise) is None or rise.shape == "steady":
        return None
    amount = f"{format_bytes(rise.amount)} in {format_seconds(rise.seconds)}"
    if rise.shape == "climb" and rise.seconds:
        amount += f" ({phrases.rate(rise.amount / rise.seconds)})"
    if cause.kind in ("neighbour", "shm_full"):
        return f"the pool's use, by {amount}"
    role, pid = case.grower(rise)
    if case.reading and case.reading.is_device:
        return f"{case.name}'s use of the device, by {amount}"
    if role == "worker":
        count = len(case.run_up[-1].held.get(case.job_id or "", {}).get("worker", ()))
        return f"{case.name}, by {amount}, mostly in its {count} loader workers (PID {pid} the most)"
    process = case.processes.get(pid or 0)
    who = "the trainer" if role == "trainer" else f"`{process.command[:60]}`" if process else "a child"
    return f"{case.name}, by {amount}, mostly in {who} (PID {pid})"


def _attempts(case: Case) -> Iterator[str]:
    """One phrase for each action and outcome, however often it came."""
    counts, freed = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for action in case.finished_actions():
        name, outcome = str(action.get("signal") or action.get("action")), str(action.get("outcome"))
        if outcome == "skipped" and case.was_stopped and name != "checkpoint":
            continue  # overtaken by the action that ended the job
        if outcome != "done":
            outcome = f"{outcome.replace('_', ' ')} ({str(action.get('detail', '')).partition(';')[0][:80]})"
        if name not in ("log", "synchronize"):
            counts[name, outcome] += 1
            if isinstance(action.get("freed_bytes"), int):
                freed[name, outcome] += action["freed_bytes"]
    for (name, outcome), count in counts.items():
        result = f"freed {format_bytes(freed[name, outcome])}" if (name, outcome) in freed else outcome
        yield f"{name} {result}" + (f" ({count} times)" if count > 1 else "")
    if case.was_restarted:
        last = case.record.all(ExitEntry)[-1]
        yield "restarted" + ", and then it finished" * (last.status == 0 and not last.stopped)


def _checkpoint(case: Case) -> str | None:
    if not (save := _last_save(case)):
        return "none was saved" if case.tree and case.tree.agents else None
    where = shlex.quote(str(save["path"])) if "path" in save else "saved by the script's own callback"
    return f"step {save.get('step')}, {where}"


def _last_save(case: Case) -> dict[str, Any]:
    """Under `exec`, an earlier try's checkpoint serves a later one."""
    saves = case.record.events("checkpoint_saved")
    own = [save.fields for save in saves if case.record.header.command == "exec" or save in case.events]
    return own[-1] if own else {}


def _advice(case: Case, cause: Cause) -> str:
    key: str = cause.kind
    if cause.kind == "leak" and cause.suspect is None:
        key = "leak with no holder"
    elif cause.kind == "unknown" and (case.was_oom_killed or case.failure):
        key = "unseen jump" if case.was_oom_killed else "unexplained error"
    room = phrases.more_room(case.reading) if case.reading else "give it more memory"
    advice = phrases.ADVICE[key].format(holder=cause.suspect and cause.suspect.holder.name, more_room=room)
    is_unfinished = case.has_no_ending or (case.end is not None and (case.end.stopped or case.end.status))
    if is_unfinished and not case.was_restarted and _last_save(case).get("path"):
        advice += "; to go on, call `devwatch.resume()` in the script and give `exec --resume CHECKPOINT`"
    return advice
