"""Weighing what a snapshot finds: tensors with their graphs, arrays, bytes and plain Python objects."""

from __future__ import annotations

import functools
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from devwatch.agent.frameworks.known_holders import NATIVE_SIZES
from devwatch.agent.tensor_snapshot import graphs
from devwatch.agent.tensor_snapshot.graphs import Graph
from devwatch.agent.tensor_snapshot.walk import Holder

SMALLEST_BUFFER, FEWEST_PLAIN_BYTES = 1 << 10, 64 << 10
GRAPHS_WALKED = 4  # of each holder. `total += loss` keeps one tensor, and an ever longer graph
ASSUMED_NODE_BYTES, ASSUMED_GRAPH_BYTES = 1 << 10, 1 << 14  # only to rank holders
OBJECT_OVERHEAD = 8  # on average, for the allocator's rounding and the collector's header

Kind = tuple[tuple[int, ...], str, str]  # shape, dtype, device


@dataclass
class Tally:
    """`count` and `size` are of tensors, arrays and buffers, unless plain objects outweigh those."""

    graphs: float = 0  # tensors that have a graph
    longest: Graph = field(default_factory=Graph)
    walked: int = 0
    buffers: float = 0
    buffer_bytes: float = 0
    objects: float = 0
    object_bytes: float = 0
    kinds: Counter[Kind] = field(default_factory=Counter)  # bytes, plus one for each

    @property
    def is_plain(self) -> bool:
        return not self.graphs and self.object_bytes >= max(self.buffer_bytes, FEWEST_PLAIN_BYTES)

    @property
    def count(self) -> float:
        return self.objects if self.is_plain else self.buffers

    @property
    def size(self) -> float:
        return self.buffer_bytes + self.object_bytes * self.is_plain

    @property
    def weight(self) -> float:
        return self.size + self.graphs * ASSUMED_GRAPH_BYTES + self.longest.nodes * ASSUMED_NODE_BYTES

    def totals(self) -> dict[str, int]:
        figures = {"count": self.count, "size": self.size, "graphs": self.graphs, "nodes": self.longest.nodes}
        return {name: round(figure) for name, figure in figures.items()}

    def describe(self) -> dict[str, Any]:
        is_plain = self.is_plain or not self.kinds
        shape, dtype, device = ((), "object", "cpu") if is_plain else self.kinds.most_common(1)[0][0]
        return {"now": self.totals(), "shape": shape[:8], "dtype": dtype, "device": device}

    def add(self, kind: Kind, size: int, stands_for: float) -> None:
        self.buffers += stands_for
        self.buffer_bytes += size * stands_for
        self.kinds[kind] += size + 1


class Tallies:
    def __init__(self, must_stop: Callable[[], bool]) -> None:
        self._all: defaultdict[Holder, Tally] = defaultdict(Tally)
        self._must_stop = must_stop
        self._tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        self._array = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._storages: dict[int, tuple[Tally, float]] = {}  # with what was counted for its unseen fellows

    @property
    def by_holder(self) -> dict[Holder, Tally]:
        """Without those that hold only a few plain objects."""
        return {holder: tally for holder, tally in self._all.items() if tally.count}

    def count(self, found: Any, holder: Holder, stands_for: float) -> bool:
        """False if `found` may hold more, and should be searched too."""
        kind, tally = type(found), self._all[holder]
        if issubclass(kind, self._tensor) and not hasattr(kind, "__tensor_flatten__"):  # as DTensor has
            if not found.is_meta:
                self._count_tensor(found, tally, stands_for)
        elif kind is self._array and found.base is None:
            tally.add((found.shape, f"numpy.{found.dtype.name}", "cpu"), found.nbytes, stands_for)
            if found.dtype.hasobject and found.size:  # such as a column of strings
                self.count(found.flat[0], holder, stands_for * found.size)
        elif (kind is bytes or kind is bytearray) and len(found) >= SMALLEST_BUFFER:
            tally.add(((len(found),), kind.__name__, "cpu"), len(found), stands_for)
        else:
            tally.objects += stands_for
            tally.object_bytes += (_sizer(kind)(found) + OBJECT_OVERHEAD) * stands_for  # type: ignore[arg-type]
            return False
        return True

    def _count_tensor(self, tensor: Any, tally: Tally, stands_for: float) -> None:
        """A view keeps its whole storage alive, and a storage counts once however many views it has."""
        if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
            shape, size = (), 0
        else:
            shape, storage = tuple(tensor.shape), tensor.untyped_storage()
            if storage._cdata in self._storages:
                owner, extrapolated = self._storages[storage._cdata]
                owner.buffer_bytes -= extrapolated
                self._storages[storage._cdata], size = (owner, 0), 0
            else:
                size = storage.nbytes()
                self._storages[storage._cdata] = tally, size * (stands_for - 1)
        tally.add((shape, str(tensor.dtype).removeprefix("torch."), str(tensor.device)), size, stands_for)
        if tensor.requires_grad and not tensor.is_leaf:
            tally.graphs += stands_for
            if tally.walked < GRAPHS_WALKED and tally.longest.nodes < graphs.MOST_NODES:
                tally.walked += 1
                tally.longest = max(tally.longest, graphs.measure(tensor.grad_fn, self._must_stop))


@functools.lru_cache(maxsize=1024)
def _sizer(kind: type) -> Callable[[Any], int]:
    """The nearest `__sizeof__` that is written in C. One in Python would be the job's code."""
    sizers = (vars(base).get("__sizeof__") for base in kind.__mro__)
    built_in = next(sizer for sizer in sizers if type(sizer) is types.MethodDescriptorType)
    return NATIVE_SIZES.get(kind.__name__, built_in)
