"""The line at which a job's RAM ran out, from the stacks that were read while it rose.

A stack shows where a process was, which is where its memory went only if it was growing there. So a line is blamed
for a jump, or for a call that the script makes once. In a loop that leaks, any line may be caught running.
"""

from collections import Counter

from devwatch.incidents import causes
from devwatch.incidents.diagnosis.evidence import Evidence
from devwatch.incidents.diagnosis.finding import Finding
from devwatch.incidents.diagnosis.growth import MIN_NOISE
from devwatch.incidents.record.entries import StackEntry
from devwatch.layout import short_path

SLACK = 1 / 10  # of a size, by which another may differ and still count as the same
LARGE_SHARE = 1 / 4  # of the job's memory, for one allocation in a loop to be the cause
SHORT_CALL_SECONDS = 5.0
READ_SECONDS = 1.0  # by which a read that was under way may be late
_JUMPS = (causes.SPIKE, causes.UNSEEN_JUMP, causes.UNKNOWN)
_CLIMBS = (causes.LEAK, causes.UNHELD)  # those that name no holder and no line
STILL_BYTES = 128 << 10  # a job that takes less between a sample and its freezing is filling nothing
LEAST_STACKS = 3  # that agree, before their loop is mentioned


def one_call(evidence: Evidence, own: Finding) -> Finding | None:
    """Refines `own`, which is what the shape of the job's use and its variables show."""
    stack = last_growing(evidence)
    if evidence.failure or stack is None or (line := stack.users_line) is None:
        return None
    found = Finding(causes.ONE_CALL, own.rise, lines=[line])
    here = [other for other in _stacks_of_last_rise(evidence) if other.users_line == line]
    is_large = any(other.untouched >= other.asked * LARGE_SHARE for other in here)
    is_vague = own.cause in (*_JUMPS, *_CLIMBS) or _is_in_running_call(own)
    # A job that was this large by the first sample seems steady.
    if is_large and had_asked_too_much(evidence) and (is_vague or own.cause is causes.TIGHT_FIT):
        return found
    if own.cause in _JUMPS and not stack.runs_once:
        return None if own.suspect and own.suspect.lines else own._replace(cause=causes.SPIKE, lines=[line])
    if not (is_vague and stack.runs_once):
        return None
    if own.cause in _JUMPS:
        return found
    if _grew_in_a_loop(evidence, here):
        return None
    is_short = own.rise is None or own.rise.seconds < SHORT_CALL_SECONDS
    if is_short or all(other.frames == stack.frames for other in here):
        return found
    # A long merge looks just like a library's own loop that leaks.
    return own._replace(cause=own.cause if own.suspect else causes.LONG_CALL, lines=[line])


def had_asked_too_much(evidence: Evidence) -> bool:
    """Whether the job was filling an allocation that could not fit, however much room the last sample saw."""
    stack, reading = last_growing(evidence), evidence.reading
    if not (stack and reading and is_filling(evidence, stack)):
        return False
    return stack.asked > (evidence.job_use or 0) + (reading.free or 0) + reading.reclaimable


def last_growing(evidence: Evidence) -> StackEntry | None:
    """The stack that shows what took the last of the room."""
    stacks = _stacks_of_last_rise(evidence)
    if filling := [stack for stack in stacks if is_filling(evidence, stack)]:
        return filling[-1]
    too_late = _after_jump(evidence, stacks)
    stacks = [stack for stack in stacks if stack not in too_late]
    return stacks[-1] if stacks and stacks[-1].held >= _peak(evidence) / 2 else None


def _after_jump(evidence: Evidence, stacks: list[StackEntry]) -> list[StackEntry]:
    """Those of a job that had leapt past --limit between two samples, and grew no more. It may be at its next line."""
    total, use = (evidence.reading and evidence.reading.total) or 0, _use_before_freezing(evidence)
    if not (stacks and total + MIN_NOISE < stacks[-1].held < use + STILL_BYTES):
        return []
    return [stack for stack in stacks if stack.held >= stacks[-1].held - MIN_NOISE]


def is_filling(evidence: Evidence, stack: StackEntry) -> bool:
    """Whether the process was filling an allocation that accounts for all that came after."""
    return stack.untouched >= MIN_NOISE and stack.asked >= _peak(evidence) - MIN_NOISE


def usual_place(evidence: Evidence) -> str | None:
    """A row for a verdict that blames no line. It names a loop, whose slowest line is the one most often seen."""
    stacks = [] if evidence.has_trained else _stacks_of_last_rise(evidence)
    loops = Counter(loop for stack in stacks if stack.is_growing for loop in stack.users_loops)
    for loop, count in loops.most_common(1):
        if count >= max(LEAST_STACKS, len(stacks) * 2 / 3):
            return f"the loop at {short_path(loop)}, in {count} of {len(stacks)} stacks that were read while it grew"
    for stack in _after_jump(evidence, stacks):  # the first is the nearest to the jump
        if line := stack.users_line:
            return f"{short_path(line)}, once it had stopped growing; look there and just before"
    return None


def _stacks_of_last_rise(evidence: Evidence) -> list[StackEntry]:
    """Oldest first. A stack says nothing of the end if the job gave its memory back afterwards."""
    if not evidence.is_in_ram:
        return []

    def is_current(stack: StackEntry) -> bool:
        later = (use for time, use in evidence.job_series if time > stack.time)
        return min(later, default=stack.held) >= stack.held * (1 - SLACK) - MIN_NOISE

    stacks = (stack for stack in evidence.record.all(StackEntry) if stack.job == evidence.job_id)
    in_time = (
        stack for stack in stacks if stack.reason != "rise" or stack.time <= evidence.time + READ_SECONDS
    )
    return [stack for stack in in_time if not stack.is_waiting and is_current(stack)]


def _peak(evidence: Evidence) -> int:
    return evidence.job_series[-1][1] if evidence.job_series else 0


def _use_before_freezing(evidence: Evidence) -> int:
    endings = (
        e for e in evidence.events.where("job_phase") if e.fields.get("phase") in ("stopping", "killing")
    )
    moment = next((e.time for e in endings), evidence.firing.time if evidence.firing else evidence.time)
    return max((evidence.job_use_in(e) or 0 for e in evidence.samples if e.time <= moment), default=0)


def _is_in_running_call(own: Finding) -> bool:
    """Whether the holder is one of a library's local variables, whose name the user would not know."""
    return own.suspect is not None and own.suspect.holder.kind == "library" and not own.suspect.holder.scope


def _grew_in_a_loop(evidence: Evidence, here: list[StackEntry]) -> bool:
    """In one of the script's before this call, or in one that takes steps inside it, as `trainer.train()` does."""
    looping = max((stack.held for stack in _stacks_of_last_rise(evidence) if not stack.runs_once), default=0)
    steps = {evidence.steps_in(entry) for entry in evidence.run_up if entry.time >= here[0].time}
    return looping > here[-1].held * (1 - LARGE_SHARE) or len(steps) > 1
