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
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from devwatch.agent.stack import variables_of

# Of a longer container only a sample is searched, and stands for the rest. Nested ones share a budget.
MOST_ITEMS, FEWEST_ITEMS, MOST_NESTED_ITEMS = 400, 4, 4000
MOST_LISTED = 4000
MOST_NAMED_ITEMS, LONGEST_KEY, LONGEST_NAME = 32, 24, 100
_PLAIN = frozenset({int, float, bool, complex, type(None), types.BuiltinFunctionType})
_UNSEARCHED = (types.ModuleType, types.FrameType, types.CodeType)
_COLLECTIONS = (list, tuple, deque, set, frozenset)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # an nn.Module shows these as attributes
_BUILT_ON = (sys.stdlib_module_names - {"logging"}) | {"devwatch", "numpy", "sympy", "torch"}
_CACHED_FUNCTION = type(functools.cache(int))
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


@dataclass(slots=True)
class _Found:
    value: Any
    holder: Holder
    stands_for: float = 1.0  # objects, itself included
    fellows: int = 1  # how many like it are searched

    def part(self, value: Any, suffix: str = "") -> _Found:
        """What one of many items holds goes by their container's name."""
        holder = self.holder.extended(suffix) if self.fellows <= MOST_NAMED_ITEMS else self.holder
        return _Found(value, holder, self.stands_for, self.fellows)

    def items(self, items: Sequence[Any], count: int) -> Iterator[_Found]:
        """`items` are the first of `count`."""
        most = max(FEWEST_ITEMS, min(MOST_ITEMS, MOST_NESTED_ITEMS // self.fellows))
        if len(items) > most:  # with its own generator: the job's must not move
            items = items[:: len(items) // most] if self.fellows > 1 else random.Random(0).sample(items, most)
        stands_for, fellows = self.stands_for * count / max(len(items), 1), self.fellows * len(items)
        return (_Found(item, self.holder, stands_for, fellows) for item in items)

    def first_items(self, items: Iterable[Any], count: int) -> Iterator[_Found]:
        """Listing them all would write to every item, and so copy pages that forked workers share."""
        return self.items(
            list(itertools.islice(items, max(MOST_NAMED_ITEMS, MOST_LISTED // self.fellows))), count
        )


class Walk:
    def __init__(self, weigh: Callable[[Any, Holder, float], bool], must_stop: Callable[[], bool]) -> None:
        """`weigh` is shown each object, and says whether that is the end of it."""
        self._weigh, self._must_stop = weigh, must_stop
        self._seen: dict[int, _Found] = {}  # held, so that no id is used twice
        self._modules = [vars(module) for module in sys.modules.copy().values() if _is_module(module)]
        self._own_modules = list(filter(_is_users_module, self._modules))
        self.leave_out(self._modules)

    @property
    def users_files(self) -> list[str]:
        return [file for names in self._own_modules if type(file := names.get("__file__")) is str]

    def leave_out(self, objects: Iterable[Any]) -> None:
        self._seen |= {id(value): _Found(value, Holder("", "")) for value in objects}

    def search_names(self, names: dict[str, Any], scope: str) -> bool:
        """False if time ran out."""
        return self._search([_variables(names.copy(), scope)])

    def search_script(self, frames: Sequence[types.FrameType]) -> bool:
        """From the user's own modules and functions, then from each other running function, outermost first."""
        own = [frame for frame in frames if _is_users_module(frame.f_globals)]
        is_done = self._search([*map(_globals, self._own_modules), *map(_locals, own)])
        return is_done and all(self._search([_locals(frame)]) for frame in frames if frame not in own)

    def search_libraries(self) -> bool:
        """Those that the script names come first, since time may run out."""
        values = (value for names in self._own_modules for value in names.copy().values())
        named = {_package(vars(value)) for value in values if _is_module(value)}
        libraries = [names for names in self._modules if _package(names) not in _BUILT_ON]
        libraries.sort(key=lambda names: _package(names) not in named)
        return all(self._search([_registries(names)]) for names in libraries)

    def _search(self, roots: Iterable[Iterable[_Found]]) -> bool:
        queue: deque[_Found] = deque()
        for variables in roots:
            self._enqueue(queue, variables)
            if self._must_stop():
                return False
        while queue and not self._must_stop():
            found = queue.popleft()
            with contextlib.suppress(RuntimeError, TypeError):  # an exotic tensor, a table that is changing
                if not self._weigh(found.value, found.holder, found.stands_for):
                    self._enqueue(queue, _parts(found))
        return not self._must_stop()

    def _enqueue(self, queue: deque[_Found], parts: Iterable[_Found]) -> None:
        for part in parts:
            if earlier := self._seen.get(id(part.value)):
                earlier.stands_for = 1.0  # the sampled items share it, so the others have none of their own
            elif type(part.value) not in _PLAIN or part.stands_for > 1:  # numbers matter only in bulk
                self._seen[id(part.value)] = part
                queue.append(part)


def _parts(found: _Found) -> Iterator[_Found]:
    value, kind = found.value, type(found.value)
    if (
        kind in _PLAIN
        or issubclass(kind, (str, *_UNSEARCHED))
        or str(kind.__module__).startswith("devwatch.")
    ):
        return
    if issubclass(kind, type):
        module = sys.modules.get(str(vars(value).get("__module__")))
        if _is_module(module) and _is_users_module(vars(module)):
            yield from _attributes(found, dict(vars(value)))
    elif kind is types.FunctionType:
        yield from map(found.part, filter(None, [value.__closure__, value.__defaults__]))
    elif issubclass(kind, dict):
        yield from _entries(found)
    elif kind in (list, tuple):
        yield from found.items(value, len(value))
    elif base := next((base for base in _COLLECTIONS if issubclass(kind, base)), None):
        yield from found.first_items(base.__iter__(value), base.__len__(value))
    elif kind.__name__ == "ndarray" and kind.__module__ == "numpy":
        yield found.part(value.base)
    elif kind is not _CACHED_FUNCTION and (attributes := _stored_attributes(value)):
        yield from _attributes(found, attributes)
    else:  # a cell, a generator, a bound method
        referents = [part for part in gc.get_referents(value) if part is not kind]
        yield from found.items(referents, len(referents))


def _entries(found: _Found) -> Iterator[_Found]:
    table, count = found.value, dict.__len__(found.value)
    if count > MOST_NAMED_ITEMS:
        yield from found.first_items(dict.values(table), count)
        yield from found.first_items(dict.keys(table), count)
        return
    for key, value in list(dict.items(table)):
        # A key that is no plain word is data, and stays out of the record.
        is_name = type(key) is str and key.isidentifier() and len(key) <= LONGEST_KEY
        yield found.part(value, f"[{key!r}]" if is_name else "")


def _attributes(found: _Found, attributes: dict[Any, Any]) -> Iterator[_Found]:
    for name, value in list(attributes.items()):
        if name in _MODULE_TABLES and isinstance(value, dict):
            yield from _attributes(found, value)
        elif type(name) is str and (type(value) not in _PLAIN or found.stands_for > 1):
            yield found.part(value, "[*]" if name.isdigit() else f".{name}")  # numbered layers go together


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


def _globals(names: dict[str, Any]) -> Iterator[_Found]:
    scope = PurePath(str(names.get("__file__") or names.get("__name__"))).name
    return _variables(names.copy(), scope)


def _registries(names: dict[str, Any]) -> Iterator[_Found]:
    """A library's globals, and the containers on its classes. Its inner names would only scatter the sum."""
    for found in _globals(names):
        kind, parts = type(found.value), [found]
        if issubclass(kind, type):
            attributes = list(vars(found.value).items())
            tables = {n: v for n, v in attributes if issubclass(type(v), (dict, list, set)) and n[:2] != "__"}
            parts = list(_attributes(found, tables))
        elif kind in (str, types.FunctionType, types.ModuleType):
            continue
        yield from (_Found(part.value, part.holder, fellows=MOST_NAMED_ITEMS + 1) for part in parts)


def _locals(frame: types.FrameType) -> Iterator[_Found]:
    code = frame.f_code
    function = "" if code.co_name == "<module>" else f"{code.co_name}() in "
    return _variables(variables_of(frame), function + PurePath(code.co_filename).name)


def _variables(names: dict[str, Any], scope: str) -> Iterator[_Found]:
    for name, value in names.items():
        if type(value) not in _PLAIN and type(name) is str and not name.startswith("__"):
            yield _Found(value, Holder(name[:LONGEST_NAME], scope[:LONGEST_NAME]))


def _package(names: dict[str, Any]) -> str:
    return str(names.get("__name__")).partition(".")[0]


def _is_module(candidate: object) -> bool:
    """Not a subclass: a lazy module imports things when it is looked at."""
    return type(candidate) is types.ModuleType


def _is_users_module(names: dict[str, Any]) -> bool:
    file = names.get("__file__")
    is_installed = type(file) is not str or any(folder in file for folder in _LIBRARY_FOLDERS)
    return names.get("__name__") == "__main__" or not is_installed
