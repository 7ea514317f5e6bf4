"""Weighing what a snapshot finds: tensors with their graphs, and the arrays and bytes that leak beside them."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from devwatch.agent.tensor_snapshot.walk import Holder

SMALLEST_BUFFER = 1024
# `total += loss` keeps one tensor and an ever longer graph. What a graph has saved cannot be read without
# running the job's unpack hooks, so its nodes are counted, for the first few tensors of each holder.
GRAPHS_WALKED, MOST_NODES = 4, 20_000
ASSUMED_NODE_BYTES, ASSUMED_GRAPH_BYTES = 1 << 10, 1 << 14  # only to rank holders

Kind = tuple[tuple[int, ...], str, str]  # shape, dtype, device


@dataclass
class Tally:
    count: float = 0
    size: float = 0
    graphs: float = 0  # tensors that have a graph
    nodes: int = 0
    walked: int = 0
    kinds: Counter[Kind] = field(default_factory=Counter)  # bytes, plus one for each

    @property
    def weight(self) -> float:
        return self.size + self.graphs * ASSUMED_GRAPH_BYTES + self.nodes * ASSUMED_NODE_BYTES

    def totals(self) -> dict[str, int]:
        figures = {"count": self.count, "size": self.size, "graphs": self.graphs, "nodes": self.nodes}
        return {name: round(figure) for name, figure in figures.items()}

    def describe(self) -> dict[str, Any]:
        [((shape, dtype, device), _)] = self.kinds.most_common(1)
        return {"now": self.totals(), "shape": shape[:8], "dtype": dtype, "device": device}


class Tallies:
    def __init__(self, must_stop: Callable[[], bool]) -> None:
        self.by_holder: defaultdict[Holder, Tally] = defaultdict(Tally)
        self._must_stop = must_stop
        self._tensor = sys.modules["torch"].Tensor
        self._array = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._storages: dict[int, tuple[Tally, float]] = {}  # with what was counted for its unseen fellows

    def count(self, found: Any, holder: Holder, stands_for: float) -> bool:
        """False if `found` is nothing to weigh, and should be searched instead."""
        kind = type(found)
        if issubclass(kind, self._tensor) and not hasattr(kind, "__tensor_flatten__"):  # as DTensor has
            if not found.is_meta:
                self._count_tensor(found, self.by_holder[holder], stands_for)
        elif kind is self._array:
            if found.base is not None:
                return False
            description = found.shape, f"numpy.{found.dtype.name}", "cpu"
            _add(self.by_holder[holder], description, found.nbytes, stands_for)
        elif kind is bytes or kind is bytearray:
            if len(found) >= SMALLEST_BUFFER:
                _add(self.by_holder[holder], ((len(found),), kind.__name__, "cpu"), len(found), stands_for)
        else:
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
                owner.size -= extrapolated
                self._storages[storage._cdata], size = (owner, 0), 0
            else:
                size = storage.nbytes()
                self._storages[storage._cdata] = tally, size * (stands_for - 1)
        _add(tally, (shape, str(tensor.dtype).removeprefix("torch."), str(tensor.device)), size, stands_for)
        if tensor.requires_grad and not tensor.is_leaf:
            tally.graphs += stands_for
            if tally.walked < GRAPHS_WALKED:
                tally.walked += 1
                tally.nodes = max(tally.nodes, self._count_nodes(tensor.grad_fn))

    def _count_nodes(self, root: Any) -> int:
        nodes, unvisited = {root}, [root]
        while unvisited and len(nodes) < MOST_NODES and not self._must_stop():
            for node, _ in unvisited.pop().next_functions:
                if node is not None and node not in nodes:
                    nodes.add(node)
                    unvisited.append(node)
        return len(nodes)


def _add(tally: Tally, kind: Kind, size: int, stands_for: float) -> None:
    tally.count += stands_for
    tally.size += size * stands_for
    tally.kinds[kind] += size + 1
