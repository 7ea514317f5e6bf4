"""A breadth-first search from the job's variables, so that each object is met by its shortest name.

None of the job's code runs: no property, no `__getattr__`, no `__iter__` of a subclass.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from devwatch.agent.stack import variables_of

MOST_ITEMS = 400  # of a longer container only a sample is searched, and stands for the rest
MOST_LISTED = 4000
MOST_NAMED_KEYS, LONGEST_KEY, LONGEST_NAME = 32, 24, 100
_PLAIN = frozenset({int, float, bool, complex, str, type(None), types.BuiltinFunctionType})
_UNSEARCHED = (types.ModuleType, types.FrameType, types.CodeType)
_COLLECTIONS = (list, tuple, deque, set, frozenset)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # an nn.Module shows these as attributes
_BUILT_ON = sys.stdlib_module_names | {"devwatch", "numpy", "sympy", "torch"}
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    "site-packages",
    "dist-packages",
    str(PurePath(__file__).parents[2]),
)


class Holder(NamedTuple):
    name: str  # as the script would write it: trainer.outputs['loss']
    scope: str  # main() in train.py

    def extended(self, suffix: str) -> Holder:
        return Holder(self.name + suffix, self.scope) if len(self.name + suffix) <= LONGEST_NAME else self


Found = tuple[Any, Holder, float]  # and how many objects it stands for


class Walk:
    def __init__(self, weigh: Callable[[Any, Holder, float], bool], must_stop: Callable[[], bool]) -> None:
        """`weigh` is shown each object, and says whether that is the end of it."""
        self._weigh, self._must_stop = weigh, must_stop
        self._seen: dict[int, Any] = {}  # held, so that no id is used twice
        self._modules = [vars(module) for module in sys.modules.copy().values() if _is_module(module)]
        self._seen |= {id(names): names for names in self._modules}

    def search_script(self, frames: Sequence[types.FrameType]) -> bool:
        """From the user's own modules, and from every running function. False if time ran out."""
        own = filter(_is_users_module, self._modules)
        return self._search([*map(_globals, own), *map(_locals, frames)])

    def search_libraries(self) -> bool:
        libraries = (m for m in self._modules if str(m.get("__name__")).partition(".")[0] not in _BUILT_ON)
        return self._search(map(_globals, libraries))

    def _search(self, roots: Iterable[Iterable[Found]]) -> bool:
        queue: deque[Found] = deque()
        for variables in roots:
            self._enqueue(queue, variables)
            if self._must_stop():
                return False
        while queue and not self._must_stop():
            found, holder, stands_for = queue.popleft()
            with contextlib.suppress(RuntimeError, TypeError):  # an exotic tensor, a table that is changing
                if not self._weigh(found, holder, stands_for):
                    self._enqueue(queue, _parts(found, holder, stands_for))
        return not self._must_stop()

    def _enqueue(self, queue: deque[Found], parts: Iterable[Found]) -> None:
        for part in parts:
            if type(part[0]) not in _PLAIN and id(part[0]) not in self._seen:
                self._seen[id(part[0])] = part[0]
                queue.append(part)


def _parts(found: Any, holder: Holder, stands_for: float) -> Iterator[Found]:
    kind = type(found)
    if issubclass(kind, _UNSEARCHED) or str(kind.__module__).startswith("devwatch."):
        return
    if issubclass(kind, type):
        module = sys.modules.get(str(vars(found).get("__module__")))
        if _is_module(module) and _is_users_module(vars(module)):
            yield from _attributes(dict(vars(found)), holder, stands_for)
    elif kind is types.FunctionType:
        yield from _items([found.__closure__, found.__defaults__], holder, stands_for)
    elif issubclass(kind, dict):
        yield from _values(found, holder, stands_for)
    elif base := next((base for base in _COLLECTIONS if issubclass(kind, base)), None):
        if kind in (list, tuple):
            yield from _items(found, holder, stands_for)
        else:
            yield from _first_items(base.__iter__(found), base.__len__(found), holder, stands_for)
    elif kind.__name__ == "ndarray" and kind.__module__ == "numpy":
        yield found.base, holder, stands_for
    elif attributes := _stored_attributes(found):
        yield from _attributes(attributes, holder, stands_for)
    else:  # a cell, a generator, a bound method
        yield from _items([part for part in gc.get_referents(found) if part is not kind], holder, stands_for)


def _items(items: Sequence[Any], holder: Holder, stands_for: float) -> Iterator[Found]:
    if len(items) > MOST_ITEMS:
        stands_for *= len(items) / MOST_ITEMS
        items = random.Random(0).sample(items, MOST_ITEMS)  # its own generator: the job's must not move
    return ((item, holder, stands_for) for item in items)


def _first_items(items: Iterable[Any], count: int, holder: Holder, stands_for: float) -> Iterator[Found]:
    """Listing them all would write to every item, and so copy pages that forked workers share."""
    first = list(itertools.islice(items, MOST_LISTED))
    return _items(first, holder, stands_for * count / max(len(first), 1))


def _values(table: dict[Any, Any], holder: Holder, stands_for: float) -> Iterator[Found]:
    if dict.__len__(table) > MOST_NAMED_KEYS:
        yield from _first_items(dict.values(table), dict.__len__(table), holder, stands_for)
        return
    for key, value in list(dict.items(table)):
        # A key that is no plain word is data, and stays out of the record.
        is_name = type(key) is str and key.isidentifier() and len(key) <= LONGEST_KEY
        yield value, holder.extended(f"[{key!r}]") if is_name else holder, stands_for


def _attributes(attributes: dict[Any, Any], holder: Holder, stands_for: float) -> Iterator[Found]:
    for name, value in list(attributes.items()):
        if name in _MODULE_TABLES and isinstance(value, dict):
            yield from _attributes(value, holder, stands_for)
        elif type(value) not in _PLAIN and type(name) is str:
            yield value, holder.extended(f".{name}"), stands_for


def _stored_attributes(found: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for name, descriptor in _storage_of(type(found)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):  # a slot that is not set
            value = descriptor.__get__(found)
            attributes.update(value if name == "__dict__" else {name: value})
    return attributes


@functools.lru_cache(maxsize=1024)
def _storage_of(kind: type) -> list[tuple[str, Any]]:
    """The interpreter's own descriptors for an instance's `__dict__` and slots."""
    return [
        (name, descriptor)
        for base in kind.__mro__
        for name, descriptor in list(vars(base).items())
        if type(descriptor) in _DESCRIPTORS
        and (name == "__dict__" or (name != "__weakref__" and "__slots__" in vars(base)))
    ]


def _globals(names: dict[str, Any]) -> Iterator[Found]:
    scope = PurePath(str(names.get("__file__") or names.get("__name__"))).name
    return _variables(names.copy(), scope)


def _locals(frame: types.FrameType) -> Iterator[Found]:
    code = frame.f_code
    function = "" if code.co_name == "<module>" else f"{code.co_name}() in "
    return _variables(variables_of(frame), function + PurePath(code.co_filename).name)


def _variables(names: dict[str, Any], scope: str) -> Iterator[Found]:
    for name, value in names.items():
        if type(value) not in _PLAIN and type(name) is str and not name.startswith("__"):
            yield value, Holder(name[:LONGEST_NAME], scope[:LONGEST_NAME]), 1.0


def _is_module(candidate: object) -> bool:
    """Not a subclass: a lazy module imports things when it is looked at."""
    return type(candidate) is types.ModuleType


def _is_users_module(names: dict[str, Any]) -> bool:
    file = names.get("__file__")
    is_installed = type(file) is not str or any(folder in file for folder in _LIBRARY_FOLDERS)
    return names.get("__name__") == "__main__" or not is_installed
