"""Takes a restarted script's passes over its DataLoaders back to where a checkpoint left them.

An open pass draws its order again, and skips what was trained on. A pass that had ended gives only its last
batch: a script may divide by the number of batches, so no pass can be empty. Whoever seeks then undoes that
batch's step, on arrival.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from devwatch.agent.checkpoint import randomness
from devwatch.agent.loaders import passes
from devwatch.agent.loaders.passes import Pass, tracker
from devwatch.agent.steps import steps

Record = dict[str, Any]


def record_of(found: Pass) -> Record:
    return found.start | {
        "kind": found.kind,
        "position": found.position,
        "is_open": found.is_open,
        "numbering_modules": found.numbering_modules,
    }


def persistent_kinds() -> list[str]:
    return [passes.kind_of(passes.loader_of(it)) for it in list(tracker.iterators) if it._persistent_workers]


class Seek:
    """Arrives at the first fetch from an open pass or, if there is none, at the end of the last."""

    def __init__(
        self, records: Iterable[Record], persistent: Iterable[str], on_arrival: Callable[[], None]
    ) -> None:
        self.allows_steps = False  # any number, since a whole item of the script's loop is to be undone
        self._waiting, self._persistent = list(records), list(persistent)
        self._on_arrival: Callable[[], None] | None = on_arrival
        self._ends_open = any(record["is_open"] for record in self._waiting)
        self._last_replayed_step = steps.taken + sum(not record["is_open"] for record in self._waiting)
        self._unfetched: dict[Pass, Record] = {}
        self._last: Pass | None = None
        self._skipped: list[int] = []  # by each pass, in the order of their first fetches
        self._shadowed: list[dict[str, Any]] = []
        tracker.seeker = self
        for iterator in list(tracker.iterators):  # made before we were called
            if not iterator._num_yielded and self._record_for(iterator):
                self._start_again(iterator)

    @property
    def has_arrived(self) -> bool:
        return self._on_arrival is None

    @property
    def is_lost(self) -> bool:
        """The script is training, and has not come to the pass that it left."""
        return not (self.has_arrived or self.allows_steps) and steps.taken > self._last_replayed_step

    def keep_numbering(self) -> None:
        """Until arrival, the script's `enumerate` counts skipped batches too, for its `if i + 1 == len(loader)`."""
        for name in {name for record in self._waiting for name in record["numbering_modules"]}:
            if name in sys.modules and "enumerate" not in (variables := vars(sys.modules[name])):
                variables["enumerate"] = self.enumerate
                self._shadowed.append(variables)

    def enumerate(self, iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
        def numbered(iterator: Iterator[Any]) -> Iterator[tuple[int, Any]]:
            earlier, skipped = len(self._skipped), None
            for number, item in enumerate(iterator, start):
                if skipped is None:
                    skipped = sum(self._skipped[earlier : earlier + 1])
                yield number + skipped, item

        return numbered(iter(iterable))

    def arrive(self) -> None:
        on_arrival = self._on_arrival
        self.abandon()
        if on_arrival:
            on_arrival()

    def abandon(self) -> None:
        """After arrival, only other open passes are still to come, as under `zip`."""
        self._on_arrival = None
        self._waiting = [record for record in self._waiting if record["is_open"] and record["position"]]
        while self._shadowed:
            self._shadowed.pop().pop("enumerate", None)

    def construct(self, iterator: Any, construct: Callable[[], None]) -> None:
        loader = passes.loader_of(iterator)
        kind = passes.kind_of(loader) if self._waiting or self._persistent else ""
        if loader.persistent_workers and kind in self._persistent:
            # Its seed was drawn in an earlier epoch. Another draw would shift all later random numbers.
            self._persistent.remove(kind)
            generator = loader.generator or sys.modules["torch"].default_generator
            state = generator.get_state()
            construct()
            generator.set_state(state)
        else:
            construct()
        if record := self._record_for(iterator):
            iterator._base_seed = record["seed"]

    def begin(self, iterator: Any, begun: Pass) -> None:
        if (record := self._record_for(iterator)) is None:
            return
        self._waiting = [other for other in self._waiting if other is not record]
        loader, position = passes.loader_of(iterator), record["position"] - (not record["is_open"])
        sampler = passes.sampler_of(loader)
        if record["epoch"] is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(record["epoch"])
        for generator, state in zip(passes.generators_of(loader), record["generators"], strict=False):
            generator.set_state(state.clone())
        now = randomness.capture(())
        randomness.restore(record["rng"], ())
        iterator._sampler_iter = iter(iterator._index_sampler)
        if not passes.is_iterable_style(loader):
            deque(islice(iterator._sampler_iter, position), maxlen=0)
        if self.has_arrived:
            randomness.restore(now, ())
        begun.start = {key: record[key] for key in begun.start}
        begun.continue_from(position)
        self._unfetched[begun], self._last = record | {"skipped": position}, begun

    def before_fetch(self, current: Pass, fetch: Callable[[], object]) -> None:
        if (record := self._unfetched.pop(current, None)) is None:
            return
        self._skipped.append(record["skipped"])
        iterator: Any = current.iterator()
        if passes.is_iterable_style(passes.loader_of(iterator)):  # it can only be read again
            for _ in range(record["skipped"]):
                fetch()
        if record["is_open"]:
            self.arrive()
        if not (record["skipped"] or iterator._num_workers):  # its order is yet to be drawn
            randomness.restore(record["rng"], ())

    def after_end(self, ended: Pass) -> None:
        if ended is self._last and not (self._ends_open or self._waiting):
            self.arrive()

    def _record_for(self, iterator: Any) -> Record | None:
        if not self._waiting:
            return None
        kind = passes.kind_of(passes.loader_of(iterator))
        return next((record for record in self._waiting if record["kind"] == kind), None)

    def _start_again(self, iterator: Any) -> None:
        if iterator._num_workers:  # they have been given their first indices already
            iterator._shutdown_workers()
            iterator.__init__(passes.loader_of(iterator))
