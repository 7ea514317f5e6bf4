"""What a thread's stack says about where the job is."""

from __future__ import annotations

import inspect
import sys
import traceback
from types import FrameType
from typing import Any

_UNSHARED = 3  # references to a frame's variables: its own, ours, and getrefcount's


def stack() -> list[FrameType]:
    """The calling thread's frames, outermost first, without devwatch's own."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return [frame for frame in reversed(frames) if not module_of(frame).startswith("devwatch.")]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a function's `f_locals` is a copy that its frame keeps, and that locals() returns."""
    code = frame.f_code
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    if is_function and "locals" in code.co_names:
        return {}  # asking would change a `config = locals()`
    names = frame.f_locals
    variables = dict(names)
    if is_function and type(names) is dict and frame.f_trace is None and sys.getrefcount(names) <= _UNSHARED:
        # Left as it is, the copy would keep this step's batch alive.
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            names.pop(name, None)
    return variables
