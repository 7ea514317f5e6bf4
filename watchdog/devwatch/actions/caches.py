"""`synchronize` and `empty_cache`. Both affect only the process that calls them, so the agent does the work."""

import time

from devwatch.ipc.peers import ask_all
from devwatch.model import Result
from devwatch.policy import timing
from devwatch.processes.job import LiveJob

WORTHWHILE_BYTES = 4 << 20


async def synchronize(job: LiveJob, timeout: float) -> Result:
    return await ask_all(job.agents, "synchronize", timeout)


async def empty_cache(job: LiveJob, timeout: float, *, before_stop: bool) -> Result:
    if not before_stop and time.monotonic() - job.released_at < timing.release_back_off(job.futile_releases):
        return Result("skipped", f"the last {job.futile_releases} releases freed little")
    result = await ask_all(job.agents, "empty_cache", timeout)
    if result.freed_bytes is not None:
        job.released_at = time.monotonic()
        job.futile_releases = 0 if result.freed_bytes >= WORTHWHILE_BYTES else job.futile_releases + 1
    return result
