"""What devwatch can do, one small file an action. Each answers with a Result, within a deadline."""

from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from devwatch.actions import caches, checkpoint, command, ending, log, notify, signalling
from devwatch.actions.once import once
from devwatch.config import schema
from devwatch.model import Result


class Target(Enum):
    NO_JOB = auto()  # perform(action, context), once
    EVERY_JOB = auto()  # perform(action, context, job), for each job that the rule concerns
    CULPRIT = auto()  # the same, for the culprit. With none: every job, unless the action ends jobs


class ActionSpec(NamedTuple):
    perform: Callable[..., Awaitable[Result]]
    aim: Target
    aside: bool = False  # nothing waits for it


ACTION_SPECS: dict[type[Any], ActionSpec] = {
    schema.Log: ActionSpec(log.log, Target.NO_JOB),
    schema.Synchronize: ActionSpec(once(caches.synchronize), Target.EVERY_JOB),
    schema.EmptyCache: ActionSpec(once(caches.empty_cache), Target.EVERY_JOB),
    schema.Checkpoint: ActionSpec(once(checkpoint.checkpoint), Target.CULPRIT),
    schema.Signal: ActionSpec(once(signalling.send), Target.CULPRIT),
    schema.Stop: ActionSpec(ending.stop, Target.CULPRIT),
    schema.Kill: ActionSpec(ending.kill, Target.CULPRIT),
    schema.Command: ActionSpec(command.run, Target.NO_JOB),
    schema.Notify: ActionSpec(notify.Notifications().send, Target.NO_JOB, aside=True),
}
