"""One look at a GPU job's second step, so that a later one that does not fit can be compared with it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from devwatch.agent import devices
from devwatch.agent.checkpoint.state import parameters_of
from devwatch.agent.hooks import ForwardWatch, starts_training_pass
from devwatch.agent.stack import stack, variables_of
from devwatch.agent.steps import steps
from devwatch.agent.whereabouts import tensors_in

Variable = tuple[CodeType, str, int]  # a function, a name in it, and which of that variable's tensors


class UsualStep:
    def __init__(self) -> None:
        self.is_measuring = True  # so that a later step costs one test of this flag
        self.shape: list[int] | None = None  # of the model's first input
        self.base_bytes = 0  # allocated as the forward pass begins
        self.keeps_gradients = False  # whether the last step's are among those
        self.peak_bytes: int | None = None
        self._variable: Variable | None = None
        self._forward = ForwardWatch(self._on_forward)

    def after_step(self) -> None:
        self.is_measuring = steps.taken < 2 and bool(devices.allocated())
        self._forward.switch(on=self.is_measuring and self.shape is None)
        if self.shape is not None and not self.is_measuring:
            with contextlib.suppress(Exception):  # a fault of ours never reaches the job
                module, index = fullest_device()
                self.peak_bytes = module.max_memory_allocated(index)

    def shape_in(self, frames: Sequence[FrameType]) -> list[int] | None:
        """Of the batch that the script holds now, in the variable that held the usual one."""
        if self._variable:
            code, name, place = self._variable
            for frame in (frame for frame in frames if frame.f_code is code):
                for tensor in list(tensors_in(variables_of(frame).get(name)))[place : place + 1]:
                    return list(tensor.shape)
        return None

    def _on_forward(self, module: Any, inputs: Any) -> None:
        with contextlib.suppress(Exception):
            if steps.thread == threading.get_ident() and starts_training_pass(module):
                self._forward.switch(on=False)
                batch = next(tensor for tensor in tensors_in(inputs) if tensor.dim())
                alike = [
                    (tensor is not batch, found)
                    for tensor, found in _variables()
                    if tensor.shape == batch.shape
                ]
                self._variable = min(alike, key=lambda pair: pair[0])[1] if alike else None
                self.base_bytes = max(devices.allocated().values())
                weights = (weight for optimizer in steps.optimizers() for weight in parameters_of(optimizer))
                self.keeps_gradients = any(weight.grad is not None for weight in weights)
                self.shape = list(batch.shape)


def fullest_device() -> tuple[Any, int]:
    allocated = devices.allocated()
    return max(allocated, key=allocated.__getitem__)


def _variables() -> Iterator[tuple[Any, Variable]]:
    """Of the functions that are still running when the optimizer steps, innermost first."""
    stepping = steps.callers()
    for frame in reversed([frame for frame in stack() if frame.f_code in stepping]):
        for name, value in variables_of(frame).items():
            yield from (
                (tensor, (frame.f_code, name, place)) for place, tensor in enumerate(tensors_in(value))
            )


usual_step = UsualStep()
