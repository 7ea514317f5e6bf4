"""Finding the step boundary, where weights, schedulers, scalers and buffers are all of one step.

Just after an optimizer step the scheduler and the scaler still lag. So from there we wait for the next
training forward pass. One that is hidden inside a compiled function is noticed by the next optimizer step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from devwatch.agent import devices
from devwatch.agent.checkpoint import randomness
from devwatch.agent.checkpoint.frameworks import framework_in
from devwatch.agent.checkpoint.ranks import Group
from devwatch.agent.checkpoint.saving import SavePoint
from devwatch.agent.hooks import ForwardWatch, starts_training_pass
from devwatch.agent.steps import stack, steps


class Boundary:
    """Made at the end of a step's last optimizer call. Calls `on_reached` once."""

    def __init__(
        self, group: Group, on_reached: Callable[[SavePoint], None], guard: Callable[..., None]
    ) -> None:
        framework = framework_in(stack())
        self.point = SavePoint(
            group, framework=framework, rng_after_step=randomness.capture(steps.optimizers())
        )
        self._on_reached = on_reached
        self._forward = ForwardWatch(lambda module, _inputs: guard(self._before_forward, module))
        self._told_by_framework = bool(framework and framework.call_after_batch(lambda: guard(self.reach)))
        self._forward.switch(on=not self._told_by_framework)

    def before_step(self, has_closure: bool) -> None:
        if not self._told_by_framework and not devices.capturing():
            self.point.buffers_moved |= not has_closure  # a closure's forward pass is yet to come
            self.reach()

    def reach(self) -> None:
        self.cancel()
        self._on_reached(self.point)

    def cancel(self) -> None:
        self._forward.switch(on=False)

    def _before_forward(self, module: Any) -> None:
        if threading.get_ident() != steps.thread or devices.capturing():
            return
        if starts_training_pass(module):
            self.point.at_forward = True
            self.reach()
        elif module.training and any(True for _ in module.buffers(recurse=False)):
            self.point.buffers_moved = True
