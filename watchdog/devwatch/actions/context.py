"""What an action may know of why it runs."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ActionContext(NamedTuple):
    facts: Mapping[str, Any]  # the fields of the event that set it off
    before_stop: bool = False  # a later action of the same rule stops this job
    seconds_left: float | None = None
