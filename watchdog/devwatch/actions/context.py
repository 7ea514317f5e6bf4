"""What an action may know of why it runs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from devwatch.model import Emit
from devwatch.processes.job import LiveJob


async def _no_evidence(_job: LiveJob, _urgent: bool) -> str | None:
    return "no pool shows the job to be its consumer"


@dataclass
class ActionContext:
    emit: Emit
    facts: Mapping[str, Any]  # the fields of the event that set it off
    # The second look before a job is ended: why not, or None. `urgent` may overtake another job's grace period.
    objection: Callable[[LiveJob, bool], Awaitable[str | None]] = _no_evidence
    room: Callable[[], int | None] = lambda: None  # what is left in the pool now
    seconds_left: float | None = None
    to_be_stopped: LiveJob | None = None  # by a later action of the same rule
    unsaved: set[LiveJob] = field(default_factory=set)  # jobs whose checkpoint, earlier in the rule, failed
