"""Keeps a job that both `exec` and the daemon guard from being acted on twice.

The daemon's in-job requests pass through that `exec` anyway. For a signal, the daemon asks it for the turn.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from devwatch.actions.context import ActionContext
from devwatch.config.schema import Action, Signal
from devwatch.model import Result
from devwatch.processes.job import LiveJob

Perform = Callable[[Any, ActionContext, LiveJob], Awaitable[Result]]


def once(perform: Perform) -> Perform:
    async def perform_once(action: Action, context: ActionContext, job: LiveJob) -> Result:
        deed = action.signal if isinstance(action, Signal) else action.name
        if isinstance(action, Signal) and job.may_signal:
            turn = await job.ask_wrapper("turn", deed=deed)
            if turn and turn.outcome == "skipped":
                return Result("skipped", "its exec has just done that")
        if job.turns is None or context.to_be_stopped is job:  # a last save must be a fresh one
            return await perform(action, context, job)
        return await job.turns.once(deed, "exec", lambda: perform(action, context, job))

    return perform_once
