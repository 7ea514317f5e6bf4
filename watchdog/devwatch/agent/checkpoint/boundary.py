"""Finding the step boundary, where weights, schedulers, scalers and buffers are all of one step.

Just after an optimizer step the scheduler and the scaler still lag, and a validation may follow. So we wait
until the script has gone back to the top of its loop, and then for its first training forward pass. One
that is hidden inside a compiled function is noticed by the next optimizer call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from devwatch.agent import devices, tracking
from devwatch.agent.checkpoint import owners, randomness
from devwatch.agent.checkpoint.ranks import Group
from devwatch.agent.checkpoint.samples import input_digest
from devwatch.agent.checkpoint.saving import SavePoint
from devwatch.agent.frameworks import frameworks_in
from devwatch.agent.hooks import ForwardWatch, ReceiveWatch, starts_training_pass
from devwatch.agent.loaders.passes import tracker
from devwatch.agent.stack import call_site, has_borrowed_weights, is_same_iteration, stack
from devwatch.agent.steps import steps


class Boundary:
    """Made at the end of a step's last optimizer call. Calls `on_reached` once."""

    def __init__(
        self, group: Group, on_reached: Callable[[SavePoint], None], guard: Callable[..., None]
    ) -> None:
        frames = stack()
        frameworks = frameworks_in(frames)
        framework = next(iter(frameworks), None)
        self.point = SavePoint(group, framework=framework)
        self.after_step()
        self.owner = owners.current()
        self._on_reached = on_reached
        self._step_site = call_site(frames)
        self._in_training_mode = {id(found) for found in tracking.alive() if vars(found).get("training")}
        self._only_at_forward = any(framework.hides_state for framework in frameworks)
        self._before_fetch: dict[str, Any] | None = None
        self._forward = ForwardWatch(lambda module, inputs: guard(self._before_forward, module, inputs))
        self._receive: ReceiveWatch | None = None
        self._told_by_framework = bool(framework and framework.call_after_batch(lambda: guard(self.reach)))
        if not self._told_by_framework:
            self._forward.switch(on=True)
            tracker.watchers[self] = self._at_fetch
            if group.size > 1 and not framework:  # or a stage would wait for one that is already saving
                self._receive = ReceiveWatch(lambda: guard(self._before_receive))

    def after_step(self) -> None:
        self.point.rng_after_step = randomness.capture(steps.optimizers())

    def before_step(self, optimizer: Any, has_closure: bool) -> None:
        if self._told_by_framework or self._only_at_forward or devices.capturing():
            return
        if steps.is_outer(optimizer) or self._is_next_iteration():
            self.point.buffers_moved |= not has_closure  # a closure's forward pass is yet to come
            self.reach()

    def reach(self) -> None:
        self.cancel()
        self._on_reached(self.point)

    def cancel(self) -> None:
        self._forward.switch(on=False)
        tracker.watchers.pop(self, None)
        if self._receive:
            self._receive.close()

    def _is_next_iteration(self) -> bool:
        is_ours = threading.get_ident() == steps.thread and not devices.capturing()
        return is_ours and not is_same_iteration(self._step_site, call_site(stack()))

    def _at_fetch(self, fetched: bool) -> None:
        if threading.get_ident() == steps.thread:
            states = randomness.capture(steps.optimizers())
            if fetched:
                self.point.rng_at_fetch = [self._before_fetch or states, states]
            self._before_fetch = states

    def _before_receive(self) -> None:
        if self._is_next_iteration():
            self.reach()

    def _before_forward(self, module: Any, inputs: Any) -> None:
        is_validating = not module.training and id(module) in self._in_training_mode
        if is_validating or not self._is_next_iteration():
            return
        if starts_training_pass(module) and not has_borrowed_weights(stack()):
            self.point.at_forward, self.point.inputs = True, input_digest(inputs)
            self.point.training_mode = bool(module.training)
            self.reach()
        elif module.training and any(True for _ in module.buffers(recurse=False)):
            self.point.buffers_moved = True
