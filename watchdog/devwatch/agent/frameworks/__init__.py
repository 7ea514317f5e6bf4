"""One adapter for each framework. The rest of the agent knows none by name."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FrameType

from devwatch.agent.frameworks.base import FindCheckpoint, Framework, Wrap
from devwatch.agent.frameworks.deepspeed import DeepSpeed
from devwatch.agent.frameworks.hugging_face import HuggingFace
from devwatch.agent.frameworks.lightning import Lightning
from devwatch.agent.stack import module_of, variables_of

__all__ = [
    "FILE_NAMES",
    "HIDING_MODULES",
    "READING_AHEAD",
    "UNINTERRUPTIBLE",
    "Framework",
    "frameworks_in",
    "has_progress_bar",
    "install",
    "is_evaluating",
    "wrap_batch_size_finders",
]

_ADAPTERS = (HuggingFace, Lightning, DeepSpeed)
_BY_ENTRY_POINT = {entry: adapter for adapter in _ADAPTERS for entry in adapter.entry_points}
FILE_NAMES = [adapter.file_name for adapter in _ADAPTERS if adapter.file_name]
HIDING_MODULES = {"DeepSpeedEngine": "DeepSpeed", "MegatronModule": "Megatron"}  # by class name
READING_AHEAD = ("accelerate.data_loader",)  # these fetch one batch more than they have given out
UNINTERRUPTIBLE = ("deepspeed", "megatron")  # packages in which no save may begin


def install(find_checkpoint: FindCheckpoint) -> None:
    for adapter in _ADAPTERS:
        adapter.install(find_checkpoint)


def frameworks_in(frames: Iterable[FrameType]) -> list[Framework]:
    """Those that are running in these frames, outermost first."""
    return [
        adapter(variables_of(frame)["self"])
        for frame in frames
        if (adapter := _BY_ENTRY_POINT.get((module_of(frame), frame.f_code.co_name)))
    ]


def has_progress_bar() -> bool:
    """Trainer and Lightning draw theirs with tqdm too."""
    return bool(getattr(getattr(sys.modules.get("tqdm.std"), "tqdm", None), "_instances", None))


def is_evaluating(frames: Iterable[FrameType]) -> bool:
    places = {(module_of(frame), frame.f_code.co_name) for frame in frames}
    return any(places.intersection(adapter.evaluation_points) for adapter in _ADAPTERS)


def wrap_batch_size_finders(wrap: Wrap) -> None:
    for adapter in _ADAPTERS:
        adapter.wrap_batch_size_finder(wrap)
