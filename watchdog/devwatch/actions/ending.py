"""`stop` and `kill`."""

import signal
import time

import anyio
import psutil
from anyio.abc import TaskGroup

from devwatch.actions.context import ActionContext
from devwatch.actions.pausing import restrain_workers
from devwatch.config.schema import Kill, Stop
from devwatch.model import Result
from devwatch.processes import roles
from devwatch.processes.job import LiveJob
from devwatch.processes.tree import signal_all, wait_for_exit

EXIT_SECONDS = 60.0  # giving back a terabyte, or a GPU, takes a while
ASSUMED_HANDLER_SECONDS = 2.5  # how long a script's own save is taken to need


async def refusal(context: ActionContext, job: LiveJob, *, urgent: bool = False) -> str | None:
    """Why the job may not be ended. The caller must act on None before it next awaits."""
    objection = await context.objection(job, urgent) if job.may_signal else None
    return objection if job.may_signal else job.no_signal_reason


def note_ending_signal(job: LiveJob) -> None:
    """So that `exec` exits with 75, whether this process is that `exec` or a daemon."""
    job.signalled_at = time.monotonic()
    if job.wrapper:
        job.wrapper.channel.send("signalled")


async def stop(action: Stop, context: ActionContext, job: LiveJob) -> Result:
    if job in context.unsaved:
        return Result("skipped", "the checkpoint failed, so the job runs on for as long as it can")
    if reason := await refusal(context, job):
        return Result("skipped", reason)
    return await terminate(context, job, action.grace)


async def terminate(context: ActionContext, job: LiveJob, grace: float) -> Result:
    if job.ending:
        return Result("skipped", "the job is being ended already")
    job.ending = "stop"
    try:
        # A job that `exec` guards too is stopped by that `exec`, so that it gets one SIGTERM, not two.
        wrapper_says = await job.ask_wrapper("stop", grace)
        if wrapper_says and wrapper_says.outcome == "skipped":
            return wrapper_says
        note_ending_signal(job)
        async with anyio.create_task_group() as tasks:
            with anyio.move_on_after(grace) as waiting:
                savers = (
                    list(job.tree.members.values()) if wrapper_says else _send_sigterm(context, job, tasks)
                )
                await wait_for_exit(savers)
            result = await _kill_tree(job)
            tasks.cancel_scope.cancel()
        note_ending_signal(job)  # again, however long the grace was
    finally:
        job.ending = None
    if waiting.cancelled_caught and result.outcome == "done":
        return Result("done", f"it did not exit within {grace:g} s of SIGTERM, and was killed")
    return result


async def kill(_action: Kill, context: ActionContext, job: LiveJob) -> Result:
    if reason := await refusal(context, job, urgent=True):
        return Result("skipped", reason)
    job.ending = "kill"
    try:
        note_ending_signal(job)
        return await _kill_tree(job)
    finally:
        job.ending = None


def _send_sigterm(context: ActionContext, job: LiveJob, tasks: TaskGroup) -> list[psutil.Process]:
    """Returns whom to wait for. Roles are settled first: the tree falls apart as its shells die."""
    targets, savers = roles.to_terminate(job), roles.savers(job)
    workers = [worker for worker in roles.loader_workers(job) if worker not in targets]
    signal_all(targets, signal.SIGTERM)
    signal_all(targets, signal.SIGCONT)  # a suspended job could not handle it
    tasks.start_soon(restrain_workers, context, job, workers, ASSUMED_HANDLER_SECONDS, savers)
    return [*targets, *savers]


async def _kill_tree(job: LiveJob) -> Result:
    with anyio.move_on_after(EXIT_SECONDS):
        await job.tree.kill()
        return Result("done")
    return Result("timed_out", "a process is stuck in the kernel and has not died of SIGKILL")
