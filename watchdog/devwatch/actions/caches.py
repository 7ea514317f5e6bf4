"""`synchronize` and `empty_cache`. Both affect only the process that calls them, so the agent does the work."""

import time

from devwatch.ipc.peers import ask_all
from devwatch.model import Result
from devwatch.policy import timing
from devwatch.processes.job import LiveJob

WORTHWHILE_BYTES = 4 << 20


async def synchronize(job: LiveJob, timeout: float) -> Result:
    return await ask_all(job.agents, "synchronize", timeout)


async def empty_cache(job: LiveJob, timeout: float, memory: str | None, *, before_stop: bool) -> Result:
    """Only what is freed of `memory` counts: a GPU's cache is no relief to the host."""
    released_at, futile = job.releases.get(memory, (0.0, 0))
    if not before_stop and time.monotonic() - released_at < timing.release_back_off(futile):
        return Result("skipped", f"the last {futile} releases freed little")
    result = await ask_all(job.agents, "empty_cache", timeout, memory=memory)
    if result.freed_bytes is not None:
        job.releases[memory] = time.monotonic(), 0 if result.freed_bytes >= WORTHWHILE_BYTES else futile + 1
    return result
