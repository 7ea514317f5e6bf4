"""`synchronize` and `empty_cache`. Both affect only the process that calls them, so the agent does the work."""

import time

from devwatch.actions.context import ActionContext
from devwatch.config.schema import EmptyCache, Synchronize
from devwatch.model import Result
from devwatch.processes.job import LiveJob

# A release costs the job a garbage collection and a cold cache. Releases that gain little are spaced out.
WORTHWHILE_BYTES = 4 << 20
FUTILE_BEFORE_BACKING_OFF = 3
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 15.0, 900.0


async def synchronize(action: Synchronize, _context: ActionContext, job: LiveJob) -> Result:
    return await job.ask_agents("synchronize", action.timeout)


async def empty_cache(action: EmptyCache, context: ActionContext, job: LiveJob) -> Result:
    excess = job.futile_releases - FUTILE_BEFORE_BACKING_OFF
    wait = min(FIRST_WAIT_SECONDS * 2 ** min(excess, 10), LONGEST_WAIT_SECONDS) if excess >= 0 else 0
    if time.monotonic() - job.released_at < wait and context.to_be_stopped is not job:
        return Result("skipped", f"the last {job.futile_releases} releases freed little")
    result = await job.ask_agents("empty_cache", action.timeout)
    if result.freed_bytes is not None:
        job.released_at = time.monotonic()
        job.futile_releases = 0 if result.freed_bytes >= WORTHWHILE_BYTES else job.futile_releases + 1
    return result
