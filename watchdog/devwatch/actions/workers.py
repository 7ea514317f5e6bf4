"""`restart_workers`: the agent replaces the workers of the job's DataLoaders, between two batches."""

from devwatch.ipc.peers import ask_all
from devwatch.model import Emit, Result
from devwatch.processes.program import Program


async def restart(program: Program, timeout: float, emit: Emit, *, before_stop: bool) -> Result:
    job, earlier = program.job, program.job.worker_restarts
    options = {"before_stop": before_stop, "program": program.top_pid}  # for an `exec`
    result = await ask_all(program.agents, "restart_workers", timeout, None, **options)
    if result.outcome != "done":
        return result
    await job.tree.rescan()  # so that the next reading counts the new workers
    job.memory.estimate(job.tree.members)
    if job.worker_restarts == earlier:  # one restart may answer two requests
        job.worker_restarts += 1
        facts = {"restarts": job.worker_restarts, "before_stop": before_stop, "detail": result.detail}
        emit("workers_restarted", "warning", job=job.name, pid=job.pid, **facts)
    return result
