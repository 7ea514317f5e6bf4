"""What devwatch can do, one small file an action. Each answers with a Result, within a deadline."""

from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from devwatch.actions import caches, checkpoint, command, ending, log, notify, signalling
from devwatch.actions.once import once
from devwatch.config import schema
from devwatch.model import Result


class Aim(Enum):
    NO_JOB = auto()  # perform(action, situation), once
    EVERY_JOB = auto()  # perform(action, situation, job), for each job that the rule concerns
    CULPRIT = auto()  # the same, for the culprit. With none: every job, unless the action ends jobs


class Deed(NamedTuple):
    perform: Callable[..., Awaitable[Result]]
    aim: Aim
    aside: bool = False  # nothing waits for it


DEEDS: dict[type[Any], Deed] = {
    schema.Log: Deed(log.log, Aim.NO_JOB),
    schema.Synchronize: Deed(once(caches.synchronize), Aim.EVERY_JOB),
    schema.EmptyCache: Deed(once(caches.empty_cache), Aim.EVERY_JOB),
    schema.Checkpoint: Deed(once(checkpoint.checkpoint), Aim.CULPRIT),
    schema.Signal: Deed(once(signalling.send), Aim.CULPRIT),
    schema.Stop: Deed(ending.stop, Aim.CULPRIT),
    schema.Kill: Deed(ending.kill, Aim.CULPRIT),
    schema.Command: Deed(command.run, Aim.NO_JOB),
    schema.Notify: Deed(notify.Notifications().send, Aim.NO_JOB, aside=True),
}
