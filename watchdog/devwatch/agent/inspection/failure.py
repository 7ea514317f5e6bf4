"""After a memory error the job's frames and tensors are all still there. This reports what they show."""

from __future__ import annotations

import contextlib
import gc
import sys
import traceback
from typing import Any

from devwatch.agent import devices, heap, tensor_snapshot, whereabouts
from devwatch.agent.inspection import device_memory, garbage
from devwatch.agent.inspection.usual_step import usual_step
from devwatch.agent.steps import steps
from devwatch.model import Emit


def inspect(error: BaseException, emit: Emit, *, on_device: bool) -> None:
    """Each part is sent when it is ready: there may be no memory left for the next."""
    lines = dict(traceback.walk_tb(error.__traceback__))
    # A library may have caught it below these frames, and raised another.
    while lines and (caller := next(iter(lines)).f_back):
        lines = {caller: caller.f_lineno} | lines
    frames, has_torch = list(lines), hasattr(sys.modules.get("torch"), "Tensor")
    place: dict[str, Any] = {"line": whereabouts.users_line(frames, lines), "step": steps.number}
    with contextlib.suppress(Exception):
        place["phase"], place["module"] = whereabouts.phase(frames), whereabouts.module_name(frames)
        place["builds_graph"] = whereabouts.builds_graph(frames)
    emit("error_located", "debug", **place)
    if on_device:
        with contextlib.suppress(Exception):
            inputs = [tensor for _, tensors in whereabouts.module_calls(frames)[:1] for tensor in tensors[:1]]
            shape = list(inputs[0].shape) if inputs else usual_step.shape_in(frames)
            emit("memory_measured", "debug", **device_memory.measure(shape))
    with contextlib.suppress(Exception):
        state = device_memory.training_tensors() if has_torch and on_device else ()
        emit(
            "tensor_snapshot",
            "debug",
            report=tensor_snapshot.take_after_error(lines, state, of_device=on_device),
        )
    if on_device and not heap.shares_pages():
        with contextlib.suppress(Exception):
            before, suspects = sum(devices.allocated().values()), garbage.find_cycles(generations=3)
            gc.collect()
            freed = before - sum(devices.allocated().values())
            emit("garbage_measured", "debug", freed_bytes=freed, **garbage.describe(suspects))
