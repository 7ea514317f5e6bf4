"""`synchronize` and `empty_cache`. Both affect only the process that calls them, so the agent does the work."""

import time

from devwatch.actions.context import ActionContext
from devwatch.config.schema import EmptyCache, Synchronize
from devwatch.ipc.peers import ask_all
from devwatch.model import Result
from devwatch.policy import timing
from devwatch.processes.job import LiveJob

WORTHWHILE_BYTES = 4 << 20


async def synchronize(action: Synchronize, context: ActionContext, job: LiveJob) -> Result:
    return await _ask(action, context, job)


async def empty_cache(action: EmptyCache, context: ActionContext, job: LiveJob) -> Result:
    is_backing_off = time.monotonic() - job.released_at < timing.release_back_off(job.futile_releases)
    if is_backing_off and not context.before_stop:
        return Result("skipped", f"the last {job.futile_releases} releases freed little")
    result = await _ask(action, context, job)
    if result.freed_bytes is not None:
        job.released_at = time.monotonic()
        job.futile_releases = 0 if result.freed_bytes >= WORTHWHILE_BYTES else job.futile_releases + 1
    return result


async def _ask(action: Synchronize | EmptyCache, context: ActionContext, job: LiveJob) -> Result:
    timeout = timing.affordable_wait(action.timeout, context.seconds_left if context.before_stop else None)
    return await ask_all(job.agents, action.name, timeout) if job.agents else job.without_agent
