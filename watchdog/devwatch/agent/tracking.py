"""Weak references to the job's modules, optimizers, schedulers and scalers, taken as they are made.

A scan of every Python object would stall the job, and copy each page that it shares with forked workers.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from devwatch.agent.hooks import call_after
from devwatch.agent.import_watch import when_imported
from devwatch.agent.stack import CallSite, call_site, stack, variables_of

# Three of torch's schedulers do not call their base class's constructor.
_SCHEDULERS = ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler")
_CLASSES = {
    "torch.nn.modules.module": ("Module",),
    "torch.optim.optimizer": ("Optimizer",),
    "torch.optim.lr_scheduler": _SCHEDULERS,
    "torch.amp.grad_scaler": ("GradScaler",),
    "timm.scheduler.scheduler": ("Scheduler",),
}
_SEARCH_DEPTH, _SEARCH_WIDTH = 3, 64

_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by id: a module may define __eq__
birthplaces: WeakKeyDictionary[Any, CallSite] = WeakKeyDictionary()  # of optimizers


def install() -> None:
    call_after(sys.modules["torch.optim"].Optimizer, "__init__", _note_birthplace)
    for name in _CLASSES:
        when_imported(name, lambda name=name: _track_classes(name))  # type: ignore[misc]


def note(found: Any, *_: object) -> None:
    _objects[id(found)] = found


def _note_birthplace(optimizer: Any) -> None:
    birthplaces[optimizer] = call_site(stack())


def alive() -> list[Any]:
    """Oldest first."""
    return [found for reference in _objects.valuerefs() if (found := reference()) is not None]


def note_variables() -> None:
    """For a script that attaches late: what it has already made is looked for near its variables."""
    kinds = tuple(kind for name in _CLASSES for kind in _classes_in(name))
    values = [v for frame in stack() for v in (*variables_of(frame).values(), *frame.f_globals.values())]
    for _ in range(_SEARCH_DEPTH):
        distinct, values = {id(value): value for value in values}.values(), []
        for value in distinct:
            if issubclass(type(value), kinds):
                note(value)
            values += itertools.islice(_parts(value), _SEARCH_WIDTH)


def _parts(value: Any) -> Any:
    if type(value) in (list, tuple, dict):
        return value.values() if type(value) is dict else value
    try:
        is_code = issubclass(type(value), type | type(sys))
        return () if is_code else object.__getattribute__(value, "__dict__").values()
    except AttributeError:
        return ()


def _classes_in(module: str) -> list[type]:
    return [kind for name in _CLASSES[module] if (kind := getattr(sys.modules.get(module), name, None))]


def _track_classes(module: str) -> None:
    for kind in _classes_in(module):
        for method in {"__init__", "__setstate__"} & vars(kind).keys():  # a copy is made by the second
            call_after(kind, method, note)
