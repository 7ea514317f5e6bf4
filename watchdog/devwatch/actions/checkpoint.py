"""`checkpoint`: the agent saves the training state at a step boundary, and the job goes on."""

import time

import anyio

from devwatch.actions.context import ActionContext
from devwatch.actions.pausing import restrain_workers
from devwatch.config.schema import Checkpoint
from devwatch.ipc.peers import Answer
from devwatch.model import Result
from devwatch.processes import roles
from devwatch.processes.job import LiveJob, SharedWork

PROGRESS_SECONDS = 5.0
# A validation that leaks reaches no step boundary. After this much of the time left, an inexact save will do.
PATIENT_SHARE, LEAST_PATIENCE_SECONDS = 1 / 3, 2.0


async def checkpoint(action: Checkpoint, context: ActionContext, job: LiveJob) -> Result:
    if not job.agents:  # a stop may be waiting, on a machine that thrashes
        return job.without_agent
    if (save := job.saving) is None:
        save = job.saving = SharedWork()
        try:
            save.result = await _save(action, context, job)
        finally:
            job.saving = None
            save.finished.set()
    await save.finished.wait()
    if save.result.outcome in ("failed", "timed_out"):
        context.unsaved.add(job)
    return save.result


async def _save(action: Checkpoint, context: ActionContext, job: LiveJob) -> Result:
    began = reported = time.monotonic()
    writing, stalled, furthest = anyio.Event(), anyio.CancelScope(), -1
    patience = context.seconds_left and max(LEAST_PATIENCE_SECONDS, context.seconds_left * PATIENT_SHARE)

    def on_progress(answer: Answer) -> None:
        nonlocal reported, furthest
        if answer.written_bytes is None:
            return  # only a sign of life
        writing.set()
        if answer.written_bytes > furthest:  # the agent goes on reporting when the disk hangs
            furthest = answer.written_bytes
            # A framework's own save follows ours, takes about as long, and shows no progress.
            allowed = action.timeout + 2 * max(time.monotonic() - began, job.save_seconds)
            stalled.deadline = anyio.current_time() + allowed
        if time.monotonic() - reported >= PROGRESS_SECONDS:
            reported = time.monotonic()
            sizes = {"written_bytes": answer.written_bytes, "total_bytes": answer.total_bytes}
            context.emit("checkpoint_progress", job=job.name, pid=job.pid, **sizes)

    async def buy_time() -> None:
        await writing.wait()  # before its step boundary the trainer needs its workers
        await restrain_workers(context, job, roles.loader_workers(job), job.save_seconds)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(buy_time)
        options = {"stopping": context.to_be_stopped is job, "patience": patience}
        result = Result("timed_out", "the save has stopped making progress")
        with stalled:
            result = await job.ask_agents("checkpoint", action.timeout, on_progress, **options)
        tasks.cancel_scope.cancel()
    if result.outcome == "done" and writing.is_set():
        job.timed_save_seconds = time.monotonic() - began
    return result
