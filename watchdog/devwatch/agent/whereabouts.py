"""Where a job is, in its owner's terms: the line of their own code, the module, and the phase of training."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from devwatch.agent import tracking
from devwatch.agent.frameworks import is_evaluating
from devwatch.agent.stack import is_inside, is_library, loops_in, module_of, variables_of
from devwatch.agent.steps import is_updating_weights

_SAVING = ("save", "save_pretrained", "save_model", "save_checkpoint", "_save_checkpoint", "state_dict")
_LOADING = ("_apply", "load", "load_state_dict", "from_pretrained", "load_file", "reset_parameters")
_TRAINING = {"backward", "grad", "step", "manual_backward", "training_step"}


def users_frames(frames: Iterable[FrameType]) -> list[FrameType]:
    """A console script or a package run with `-m` is installed, and has none."""
    return [f for f in frames if not (is_library(f.f_code) or module_of(f).startswith("devwatch."))]


def users_line(frames: Iterable[FrameType], lines: Mapping[FrameType, int] | None = None) -> str | None:
    """The innermost, as `file:line`. After an error, only its traceback has the `lines`."""
    for frame in reversed(users_frames(frames)):
        if not frame.f_code.co_filename.startswith("<"):  # generated code
            return f"{Path(frame.f_code.co_filename).absolute()}:{(lines or {}).get(frame, frame.f_lineno)}"
    return None


def module_calls(frames: Iterable[FrameType]) -> list[tuple[Any, list[Any]]]:
    """The modules that are running, outermost first, each with its input tensors."""
    calls = (variables_of(frame) for frame in frames if frame.f_code.co_name == "_wrapped_call_impl")
    return [(call["self"], list(tensors_in([call["args"], call["kwargs"]]))) for call in calls if call]


def module_name(frames: Iterable[FrameType]) -> str | None:
    """The innermost that is running, as `encoder.layers.3 (Linear)`."""
    if not (modules := [module for module, _ in module_calls(frames)]):
        return None
    path = next((name for name, module in modules[0].named_modules() if module is modules[-1]), "")
    return (
        f"{type(modules[0]).__name__}.{path} ({type(modules[-1]).__name__})"
        if path
        else type(modules[-1]).__name__
    )


def phase(frames: Sequence[FrameType]) -> str | None:
    functions = {frame.f_code.co_name for frame in frames if is_library(frame.f_code)}
    calls = module_calls(frames)
    if is_evaluating(frames):
        return "evaluation"
    if is_updating_weights(frames):
        return "optimizer"
    if is_inside(frames, ["torch.autograd"]) and functions & {"backward", "grad"}:
        return "backward"
    if calls:
        is_inference = not (calls[0][0].training and tracking.birthplaces)  # or there is no optimizer
        return "evaluation" if is_inference and not _goes_on_to_train(frames) else "forward"
    return "saving" if functions & set(_SAVING) else "loading" if functions & set(_LOADING) else None


def builds_graph(frames: Iterable[FrameType]) -> bool:
    """Whether the running modules are recording for a backward pass."""
    return any(tensor.grad_fn is not None for _, inputs in module_calls(frames) for tensor in inputs)


def tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """Those of a batch, as loaders and tokenizers pack them."""
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif depth and (parts := _packed(value)):
        yield from (tensor for part in parts for tensor in tensors_in(part, depth - 1))


def _packed(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return list(value[:32])
    table = vars(value).get("data") if type(value).__name__ in ("BatchEncoding", "BatchFeature") else value
    return list(dict.values(table))[:32] if isinstance(table, dict) and len(table) < 1024 else []


def _goes_on_to_train(frames: Sequence[FrameType]) -> bool:
    """Whether the innermost loop around a model's call differentiates. A frozen teacher is in eval mode too."""
    callers = frames[
        : next(i for i, frame in enumerate(frames) if frame.f_code.co_name == "_wrapped_call_impl")
    ]
    for frame in reversed(callers):
        loops = [loop for loop in loops_in(frame.f_code) if loop[0] <= frame.f_lasti <= loop[1]]
        start, end = loops[-1] if loops else (0, sys.maxsize)
        steps = (step for step in dis.get_instructions(frame.f_code) if start <= step.offset <= end)
        if any(step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _TRAINING for step in steps):
            return True
        if loops:
            break
    return False
