"""Which variable, if any, the tensor snapshots show to hold a leak."""

from typing import NamedTuple

from devwatch.incidents.entries import Holder, TensorSnapshot, TensorSnapshotEntry, Totals
from devwatch.text import format_bytes

# A holder must explain this much of the process's growth. A list of scalars grows too, but is not the leak.
MIN_GROWTH_SHARE = 1 / 4
MIN_BYTES, MIN_GRAPHS, MIN_NODES = 1 << 20, 3, 32
_ZERO = Totals(0, 0, 0, 0)


class Suspect(NamedTuple):
    census: TensorSnapshot
    holder: Holder
    keeps_graph: bool

    @property
    def grown(self) -> Totals:
        return _grown(self.holder)

    @property
    def grew_over_steps(self) -> bool:
        """Whether it grew over several training steps, rather than all at once."""
        if (since := self.census.since) is None:
            return self.keeps_graph and self.census.step > 1  # each graph took a forward pass
        return self.census.step - since.step > 1 and (self.grown.count > 2 or self.keeps_graph)

    def describe(self) -> str:
        holder, grown, since = self.holder, self.grown, self.census.since
        noun = (
            "arrays" if "." in holder.dtype else "buffers" if holder.dtype.startswith("byte") else "tensors"
        )
        where = f"`{holder.name}` in {holder.scope.replace('() in ', '(), ')}"
        contents = f"{holder.now.count:,} {noun}, {format_bytes(holder.now.size)}"
        layout = f"{holder.dtype} {holder.shape} on {holder.device}" + ", graph kept" * self.keeps_graph
        if since is None:
            return (
                f"{where} is the largest holder: {contents} ({layout}); there was time for only one snapshot"
            )
        steps = self.census.step - since.step
        span = f"in {steps:,} steps" if steps > 1 else f"in {since.seconds:.1f} s"
        if not grown.count and self.keeps_graph:
            return f"{where} has a graph that grew by {grown.nodes:,} nodes {span} ({layout})"
        held = f"{holder.now.count:,}" if self.keeps_graph else format_bytes(holder.now.size)
        return f"{where} gained {grown.count:,} {noun} {span} and holds {held} ({layout})"


def find_suspect(tensor_snapshots: list[TensorSnapshotEntry], *, on_device: bool) -> Suspect | None:
    """Prefers a holder whose own bytes explain the growth to one that keeps graphs, whose size is unknown."""
    large, with_graphs = [], []
    for census in (entry.census for entry in tensor_snapshots):
        for holder in census.holders:
            if (holder.device != "cpu") == on_device and (holder.before or census.since is None):
                grown = _grown(holder)
                keeps_graph = _keeps_graph(grown, is_single=census.since is None)
                if grown.size >= max(MIN_BYTES, MIN_GROWTH_SHARE * _process_growth(census, on_device)):
                    large.append(Suspect(census, holder, keeps_graph))
                elif keeps_graph:
                    with_graphs.append(Suspect(census, holder, keeps_graph))
    return max(large or with_graphs, key=lambda suspect: suspect.grown.size, default=None)


def _keeps_graph(grown: Totals, *, is_single: bool) -> bool:
    """Every loss has a long graph, so with a single snapshot only the number of graphs shows a leak."""
    if is_single:
        return grown.graphs >= MIN_NODES
    return grown.graphs >= max(MIN_GRAPHS, grown.count / 2) or (grown.nodes >= MIN_NODES and not grown.count)


def _process_growth(census: TensorSnapshot, on_device: bool) -> int:
    if on_device or census.resident is None:
        return 0
    return census.resident - ((census.since.resident or 0) if census.since else 0)


def _grown(holder: Holder) -> Totals:
    now, before = holder.now, holder.before or _ZERO
    return Totals(
        now.count - before.count, now.size - before.size, now.graphs - before.graphs, now.nodes - before.nodes
    )
