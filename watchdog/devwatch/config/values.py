"""Config values that TOML has no type for. Each has `parse`, which raises ValueError, and `to_toml`."""

import itertools
import re
import signal
from collections.abc import Iterator
from typing import Any, Self

from devwatch.config.units import Amount
from devwatch.text import suggest

DEVICE_KINDS = ("cuda", "rocm", "xpu", "mps")
SOURCES = ("host", "cgroup", "shm", "job", "gpu", *DEVICE_KINDS)
MAX_PATTERN_LENGTH = 8192  # compiling can take quadratic time
MAX_PATTERN_DEPTH = 50  # compiling recurses, and must also succeed later, from a deeper stack


class _OneOrMore:
    """A value that may be written alone or as a list."""

    def __init__(self, *items: Any) -> None:
        self._items = items

    @classmethod
    def parse(cls, value: object) -> Self:
        items = value if isinstance(value, list) else [value]
        if not items:
            raise ValueError("the list is empty")
        return cls(*map(cls._parse_item, items))

    @staticmethod
    def _parse_item(item: object) -> Any:
        raise NotImplementedError

    def to_toml(self) -> list[str]:
        return [item if isinstance(item, str) else item.to_toml() for item in self]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._items == other._items

    def __hash__(self) -> int:
        return hash(self._items)


class Threshold(_OneOrMore):
    """One or more sizes or percentages of the pool. It is crossed when all of them are."""

    @staticmethod
    def _parse_item(item: object) -> Amount:
        return Amount.parse(item)

    def lowest(self, total: int) -> int:
        return int(min(amount.of(total) for amount in self))

    def highest(self, total: int) -> int:
        return int(max(amount.of(total) for amount in self))


class Sources(_OneOrMore):
    """Source names (`cuda:0`), kinds (`cuda`), or `gpu` for every device."""

    @staticmethod
    def _parse_item(item: object) -> str:
        name = str(item).strip().lower()
        if name in SOURCES or re.fullmatch(rf"({'|'.join(DEVICE_KINDS)}):\d+(\.\d+)?", name):
            return name
        raise ValueError(f"there is no source {item!r:.60}; {suggest(name, SOURCES)}")

    def cover(self, source: str) -> bool:
        kind, is_device, _ = source.partition(":")
        whole_device = source.partition(".")[0]  # cuda:0 covers its MIG slices
        return any(name in (source, kind, whole_device) or (name == "gpu" and is_device) for name in self)


class SignalName(str):
    __slots__ = ()

    @classmethod
    def parse(cls, value: object) -> Self:
        names = signal.Signals.__members__
        wanted = str(value).strip().upper()
        for name, member in names.items():
            if wanted in (name, name.removeprefix("SIG"), str(member.value)):
                return cls(member.name)
        raise ValueError(
            f"there is no signal {value!r:.60}; {suggest('SIG' + wanted.removeprefix('SIG'), names)}"
        )

    @property
    def number(self) -> signal.Signals:
        return signal.Signals[self]

    def to_toml(self) -> str:
        return str(self)


class Pattern(str):
    __slots__ = ()

    @classmethod
    def parse(cls, value: object) -> Self:
        if not isinstance(value, str) or not value.strip():
            raise ValueError("expected a regular expression, in quotes")
        if len(value) > MAX_PATTERN_LENGTH:
            raise ValueError(f"the pattern has over {MAX_PATTERN_LENGTH} characters")
        if _group_depth(value) > MAX_PATTERN_DEPTH:
            raise ValueError(
                f"the pattern is nested too deeply: over {MAX_PATTERN_DEPTH} levels of parentheses"
            )
        try:
            re.compile(value)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{value!r:.60} is not a regular expression: {error}") from None
        return cls(value)

    def to_toml(self) -> str:
        return str(self)


def _group_depth(pattern: str) -> int:
    """How deeply the parentheses nest, leaving out escaped ones and those in a character class."""
    tokens = re.findall(r"\\.|\[(?:\\.|[^\]\\])*+\]?|[()]", pattern)
    return max(itertools.accumulate((token == "(") - (token == ")") for token in tokens), default=0)
