"""Measuring an autograd graph by its nodes. What it has saved cannot be read without the job's unpack hooks."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

MOST_NODES = 20_000


class Graph(NamedTuple):
    nodes: int = 0
    passes: int = 0  # the most uses of one weight
    share: float = 0.0  # of all the nodes that its thread had made, from its first to its last


def measure(root: Any, must_stop: Callable[[], bool]) -> Graph:
    """Oldest nodes first, so that a search which is cut short has still gone far back."""
    newest = oldest = root._sequence_nr()
    nodes, unvisited, uses = {root}, [(newest, id(root), root)], Counter[int]()
    while unvisited and len(nodes) < MOST_NODES and not must_stop():
        number, _, later = heapq.heappop(unvisited)
        oldest = min(oldest, number)
        for node in (node for node, _ in later.next_functions if node is not None):
            if type(node).__name__ == "AccumulateGrad":
                uses[id(node)] += 1
            elif node not in nodes:
                heapq.heappush(unvisited, (node._sequence_nr(), id(node), node))
            nodes.add(node)
    return Graph(len(nodes), max(uses.values(), default=0), (newest - oldest) / max(newest, 1))
