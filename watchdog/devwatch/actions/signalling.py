"""`signal`: any signal, to the job's main process, its ranks or its whole tree."""

from devwatch.actions import ending
from devwatch.actions.situation import Situation
from devwatch.config.schema import Signal
from devwatch.jobs import processes, roles
from devwatch.jobs.live import LiveJob
from devwatch.jobs.tree import signal_all
from devwatch.model import Result


async def send(action: Signal, situation: Situation, job: LiveJob) -> Result:
    if not job.may_signal:
        return Result("skipped", job.no_signal_reason)
    if action.to != "main":
        await job.tree.rescan()
    number, warning = action.signal.number, None
    targets = {"main": [job.tree.root], "tree": list(job.tree.members.values())}.get(
        action.to
    ) or roles.ranks(job)
    if not action.ends_job and not all(processes.survives(target, number) is not False for target in targets):
        warning = f"the job has no handler for {action.signal}, which therefore ends it"
    # A signal that ends the job is a stop by another name, and needs the same proof.
    if action.ends_job or warning:
        if reason := await ending.refusal(situation, job):
            return Result("skipped", f"{warning}, and {reason}" if warning else reason)
        if warning:
            situation.emit("signal_unhandled", "warning", job=job.name, pid=job.pid, detail=warning)
        ending.note_ending_signal(job)
    return Result("done", warning) if signal_all(targets, number) else Result("skipped", "the job has exited")
