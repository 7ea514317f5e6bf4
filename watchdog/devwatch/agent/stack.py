"""What a thread's stack says about where the job is."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

CallSite = list[tuple[CodeType, int]]  # each frame's code and instruction, outermost first

_STANDARD_LIBRARY = str(Path(traceback.__file__).parent) + os.sep
_UNSHARED = 3  # references to a frame's variables: its own, ours, and getrefcount's


def stack() -> list[FrameType]:
    """The calling thread's frames, outermost first, without devwatch's own."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return [frame for frame in reversed(frames) if not module_of(frame).startswith("devwatch.")]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_library(code: CodeType) -> bool:
    """Whether it came with Python or was installed, and so is not the user's to edit."""
    path = code.co_filename
    return path.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages" + os.sep in path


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


def is_inside(frames: Iterable[FrameType], packages: Iterable[str]) -> bool:
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{module_of(frame)}.".startswith(prefixes) for frame in frames)


def has_borrowed_weights(frames: Iterable[FrameType]) -> bool:
    """Under `functional_call` and `vmap`, a module's parameters are not its own."""
    return is_inside(frames, ("torch._functorch", "torch.nn.utils.stateless"))


def call_site(frames: Iterable[FrameType]) -> CallSite:
    return [(frame.f_code, frame.f_lasti) for frame in frames]


def is_same_iteration(earlier: CallSite, now: CallSite) -> bool:
    """Whether the script has only gone forward since `earlier`, and not back to the top of a loop."""
    for (code, then), (same_code, offset) in zip(earlier, now, strict=False):
        if code is not same_code or offset != then:
            return code is same_code and offset > then
    return False


def loops_around(site: CallSite) -> list[tuple[CodeType, int]]:
    """Outermost first."""
    return [(code, start) for code, at in site for start, end in loops_in(code) if start <= at <= end]


def is_iterating(frame: FrameType) -> bool:
    """Whether a `for` statement in this frame is asking for its next item."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


class Drop:
    """Where an iterator was let go of. An error frees a loop's iterator on its way up, just as `break` does."""

    def __init__(self) -> None:
        callers = [frame for frame in stack() if not frame.f_code.co_flags & inspect.CO_GENERATOR]
        self._place = [(id(frame), frame.f_lasti) for frame in callers[-1:]]
        self._handled = id(sys.exc_info()[1])  # a framework may tear its loaders down

    def is_due_to(self, error: BaseException) -> bool:
        entry = error.__traceback__
        while entry and [(id(entry.tb_frame), entry.tb_lasti)] != self._place:
            entry = entry.tb_next
        return entry is not None or self._handled == id(error)


def discards_result(frame: FrameType) -> bool:
    """Whether the script never reads the value of the call that this frame is making."""
    after = next(step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    if after.opname in ("STORE_FAST", "STORE_NAME"):
        return not _reads(frame.f_code, after.argval)
    return after.opname == "POP_TOP"


def _reads(code: CodeType, name: str) -> bool:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType) and _reads(step.argval, name):
            return True
        is_read = any(kind in step.opname for kind in ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL"))
        if is_read and name in (step.argval if type(step.argval) is tuple else [step.argval]):
            return True
    return False


@functools.lru_cache(maxsize=256)
def loops_in(code: CodeType) -> list[tuple[int, int]]:
    """A loop runs from the target of a backward jump to the last such jump."""
    jumps = [step for step in dis.get_instructions(code) if step.opcode in (*dis.hasjrel, *dis.hasjabs)]
    return sorted({jump.argval: jump.offset for jump in jumps if jump.argval < jump.offset}.items())
