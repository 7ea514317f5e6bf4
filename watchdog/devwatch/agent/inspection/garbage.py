"""Which of the user's objects keep a device's tensors in a reference cycle."""

from __future__ import annotations

import dis
import gc
import inspect
import itertools
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from devwatch.agent.stack import is_library
from devwatch.agent.whereabouts import tensors_in

_LONGEST_CYCLE, _MOST_PARTS = 4, 64


class Cycle(NamedTuple):
    kind: type
    through: str  # the attribute that leads back to the object
    holds: str  # the attribute with its largest tensor


def find_cycles(generations: int) -> Counter[Cycle]:
    """Call it before a collection. It counts the objects of each kind, and keeps none of them."""
    found, module = Counter[Cycle](), sys.modules["torch.nn"].Module
    for candidate in itertools.chain.from_iterable(map(gc.get_objects, range(generations))):
        code = getattr(vars(type(candidate)).get("__init__"), "__code__", None)
        if code is None or is_library(code) or issubclass(type(candidate), module):
            continue
        attributes = inspect.getattr_static(candidate, "__dict__", None) and vars(candidate)
        sizes = {
            name: sum(tensor.nbytes for tensor in tensors_in(value) if not tensor.is_cpu)
            for name, value in (attributes or {}).items()
        }
        if any(sizes.values()) and (back := [n for n, v in attributes.items() if _leads_to(v, candidate)]):
            found[Cycle(type(candidate), back[0], max(sizes, key=sizes.__getitem__))] += 1
    return found


def describe(cycles: Counter[Cycle]) -> dict[str, Any]:
    """An event's fields, for the commonest kind. A single object is probably still in use."""
    for (kind, through, holds), count in cycles.most_common(1):
        if count > 1:
            holder = (
                f"`{kind.__name__}` objects refer to themselves through `{through}`, and so keep `{holds}`"
            )
            return {"holder": holder, "line": _line_that_sets(kind, through)}
    return {}


def _leads_to(start: Any, goal: Any) -> bool:
    level = [start]
    for _ in range(_LONGEST_CYCLE):
        if any(part is goal for part in level):
            return True
        parts = (part for part in level if not isinstance(part, (type, type(sys))))
        level = [part for whole in parts for part in gc.get_referents(whole)[:_MOST_PARTS]][: _MOST_PARTS**2]
    return False


def _line_that_sets(kind: type, attribute: str) -> str | None:
    for code in (method.__code__ for method in vars(kind).values() if inspect.isfunction(method)):
        for step in dis.get_instructions(code):
            if step.opname == "STORE_ATTR" and step.argval == attribute:
                line = next(line for start, end, line in code.co_lines() if start <= step.offset < end)
                return f"{Path(code.co_filename).absolute()}:{line}"
    return None
