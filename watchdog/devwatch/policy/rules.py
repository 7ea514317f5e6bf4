"""One rule's timer on one pool. The package's docstring has its states."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from devwatch.config.schema import Rule

# A rule that would end a job but finds none to blame has only a message to repeat.
BLAMELESS_COOLDOWN_SECONDS = 60.0


class Timer(NamedTuple):
    since: float | None = None  # when the conditions began to hold
    active: bool = False
    fired_at: Mapping[str | None, float] = MappingProxyType({})  # by culprit, while in cooldown

    @property
    def status(self) -> str:
        return "active" if self.active else "clear" if self.since is None else "pending"


def hold(timer: Timer, rule: Rule, now: float, culprit: str | None) -> tuple[Timer, bool]:
    """The conditions hold. Returns the next timer, and whether the rule fires.

    A rule that ends jobs cools down for each culprit apart: having stopped one leak, it must see the next.
    """
    since = now if timer.since is None else timer.since
    if now - since < rule.hold:
        return timer._replace(since=since), False
    subject = culprit if rule.ends_job else None
    cooling = {key: time for key, time in timer.fired_at.items() if _cooling(timer, rule, key, now - time)}
    if subject in cooling:
        return timer._replace(since=since), False
    return Timer(since, True, cooling | {subject: now}), True


def lapse(timer: Timer, *, cleared: bool) -> Timer:
    """The conditions do not hold. Short of the clear line, an active rule stays active."""
    if timer.since is None and not (timer.active and cleared):
        return timer
    return Timer(None, timer.active and not cleared, timer.fired_at)


def _cooling(timer: Timer, rule: Rule, subject: str | None, elapsed: float) -> bool:
    if not rule.cooldown:
        return timer.active  # no cooldown means once for each crossing, not once for each sample
    blameless = rule.ends_job and subject is None and timer.active
    return elapsed < (max(rule.cooldown, BLAMELESS_COOLDOWN_SECONDS) if blameless else rule.cooldown)
