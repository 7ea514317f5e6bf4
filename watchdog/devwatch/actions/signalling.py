"""`signal`: any signal, to the job's main process, its ranks or its whole tree."""

from devwatch.actions import ending
from devwatch.actions.context import ActionContext
from devwatch.config.schema import Signal
from devwatch.model import Result
from devwatch.processes import roles
from devwatch.processes.job import LiveJob
from devwatch.processes.process import survives
from devwatch.processes.tree import signal_all


async def send(action: Signal, context: ActionContext, job: LiveJob) -> Result:
    if not job.may_signal:
        return Result("skipped", job.no_signal_reason)
    if action.to != "main":
        await job.tree.rescan()
    number, warning = action.signal.number, None
    targets = {"main": [job.tree.root], "tree": list(job.tree.members.values())}.get(
        action.to
    ) or roles.ranks(job)
    if not action.ends_job and not all(survives(target, number) is not False for target in targets):
        warning = f"the job has no handler for {action.signal}, which therefore ends it"
    # A signal that ends the job is a stop by another name, and needs the same proof.
    if action.ends_job or warning:
        if reason := await ending.refusal(context, job):
            return Result("skipped", f"{warning}, and {reason}" if warning else reason)
        if warning:
            context.emit("signal_unhandled", "warning", job=job.name, pid=job.pid, detail=warning)
        ending.note_ending_signal(job)
    return Result("done", warning) if signal_all(targets, number) else Result("skipped", "the job has exited")
