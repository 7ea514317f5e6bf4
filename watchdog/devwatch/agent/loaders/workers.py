"""Replaces the workers of a DataLoader's iterator between two batches.

The batches that the old workers were given are collected first, and each new worker takes over its predecessor's
global random generators. The iterator keeps its sampler and its place, so the script sees the same batches.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from devwatch.agent.checkpoint import randomness
from devwatch.agent.loaders import passes
from devwatch.agent.loaders.passes import tracker
from devwatch.agent.requests import Request
from devwatch.errors import describe
from devwatch.model import Result

# An iterator's attributes that belong to one set of workers. All others say where it is in the data.
_OF_WORKERS = (
    "_workers",
    "_workers_status",
    "_workers_done_event",
    "_index_queues",
    "_worker_result_queue",
    "_data_queue",
    "_shutdown",
    "_worker_pids_set",
)
_OF_PINNING = ("_pin_memory_thread", "_pin_memory_thread_done_event")
_ALSO_USED = ("_task_info", "_tasks_outstanding", "_try_get_data", "_get_data", "_shutdown_workers")
_POLL_SECONDS = 0.1


class NotReplacedError(Exception):
    """The old workers are left as they were."""


class WorkerRestarts:
    """Requests wait here for the next fetch from any DataLoader. One restart answers them all."""

    def __init__(self) -> None:
        self._waiting: dict[Request, None] = {}  # whichever thread pops a request answers it
        self._serving = threading.Lock()

    def accept(self, request: Request) -> None:
        """On the listener's thread."""
        obstacles = [_obstacle(iterator) for iterator in _with_workers()]
        if all(obstacles) and not self._serving.locked():
            request.answer(Result("skipped", obstacles[0] if obstacles else "no DataLoader has workers"))
            return
        self._waiting[request] = None
        tracker.between_batches = self._serve

    def tick(self) -> None:
        if not self._serving.locked():
            for request in list(self._waiting):
                if request.waited >= request.timeout:
                    self._answer([request], Result("timed_out", "the job fetched no batch in that time"))

    def abandon_after_fork(self) -> None:
        self._waiting.clear()
        tracker.between_batches = None

    def _serve(self) -> None:
        """On the thread that is about to fetch. Another thread may be in the middle of its own iterator."""
        own = [iterator for iterator in _with_workers() if passes.is_read_by_this_thread(iterator)]
        if (self._waiting and not own) or not self._serving.acquire(blocking=False):
            return
        tracker.between_batches = None
        try:
            if seconds := [request.timeout - request.waited for request in list(self._waiting)]:
                result = _replace_all(own, time.monotonic() + max(seconds))
                self._answer(list(self._waiting), result)
        except BaseException as error:  # such as a worker's death, which the script must hear of
            self._answer(list(self._waiting), Result("failed", describe(error)))
            raise
        finally:
            self._serving.release()

    def _answer(self, requests: list[Request], result: Result) -> None:
        for request in requests:
            with contextlib.suppress(KeyError):
                del self._waiting[request]
                request.answer(result)


def _with_workers() -> list[Any]:
    """A weak set cannot be listed while another thread adds to it."""
    while True:
        with contextlib.suppress(RuntimeError):
            iterators = list(tracker.iterators)
            return [it for it in iterators if vars(it).get("_workers") and not vars(it).get("_shutdown")]


def _obstacle(iterator: Any) -> str | None:
    if passes.is_iterable_style(passes.loader_of(iterator)):
        return f"{_dataset_name(iterator)} is an iterable dataset, whose place would be lost"
    utilities = sys.modules["torch"].utils.data._utils
    is_known = (
        all(hasattr(iterator, name) for name in (*_OF_WORKERS, *_ALSO_USED))
        and hasattr(getattr(utilities.worker, "_ResumeIteration", None), "seed")
        and all(hasattr(utilities.signal_handling, f"_{verb}_worker_pids") for verb in ("set", "remove"))
    )
    return None if is_known else "devwatch does not know this torch's DataLoader"


def _dataset_name(iterator: Any) -> str:
    dataset = passes.loader_of(iterator).dataset
    while isinstance(dataset, sys.modules["torch"].utils.data.Subset):
        dataset = dataset.dataset
    return type(dataset).__name__


def _replace_all(iterators: list[Any], deadline: float) -> Result:
    replaced, reasons = [], []
    for iterator in iterators:
        try:
            _replace(iterator, deadline)
            replaced.append(_dataset_name(iterator))
        except NotReplacedError as reason:
            reasons.append(str(reason))
    if not replaced:
        return Result("skipped", reasons[0] if reasons else "no DataLoader has workers")
    names = " and ".join(sorted(set(replaced)))
    return Result("done", "; ".join([f"any state that {names} kept in a worker starts afresh", *reasons]))


def _replace(iterator: Any, deadline: float) -> None:
    if obstacle := _obstacle(iterator):
        raise NotReplacedError(obstacle)
    _collect_batches(iterator, deadline)
    states = _random_states(iterator)
    if not all(states.values()):
        raise NotReplacedError("a worker's random generators could not be read")
    iterator._shutdown_workers()  # first, since there is no room for both
    _adopt(iterator, _start_workers(iterator, states))
    _random_states(iterator)  # only once they answer does it show what new workers cost


def _collect_batches(iterator: Any, deadline: float) -> None:
    """Stores them as torch stores a batch that arrives before its turn."""
    while iterator._tasks_outstanding:
        if time.monotonic() >= deadline:
            raise NotReplacedError("the workers did not finish their batches in time")
        has_arrived, arrival = iterator._try_get_data(_POLL_SECONDS)
        if has_arrived:
            iterator._task_info[arrival[0]] += (arrival[1],)
            iterator._tasks_outstanding -= 1


def _random_states(iterator: Any) -> dict[int, bytes | None]:
    """By worker. None of them may have a batch under way."""
    timeout, iterator._timeout = iterator._timeout, 0  # an answer left in the queue would pass for a batch
    try:
        for queue in iterator._index_queues:
            queue.put(_StateQuery())
        return dict(iterator._get_data()[0].seed for _ in iterator._index_queues)
    finally:
        iterator._timeout = timeout


class _StateQuery:
    """A worker unpickles this into the one message that it sends back unchanged, with its state inside."""

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        return _state_message, ()


def _state_message() -> object:
    data, state = sys.modules["torch"].utils.data, None
    with contextlib.suppress(Exception):  # an error here would end the worker
        state = pickle.dumps(randomness.capture(()))  # a bare tensor would need room in /dev/shm
    return data._utils.worker._ResumeIteration((data.get_worker_info().id, state))


def _start_workers(iterator: Any, states: dict[int, Any]) -> Any:
    """Returns an iterator like this one, but with nothing to load. It draws none of the script's random numbers."""
    loader, seed = passes.loader_of(iterator), iterator._base_seed
    idle = object.__new__(type(loader))
    vars(idle).update(
        vars(loader),
        sampler=(),
        batch_sampler=() if iterator._auto_collation else None,
        generator=sys.modules["torch"].Generator(),
        pin_memory=iterator._pin_memory,
        worker_init_fn=partial(_init_worker, loader.worker_init_fn, states),
    )
    same_seed = property(lambda _: seed, lambda _self, _drawn: None)
    return type("Replacement", (type(iterator),), {"_base_seed": same_seed})(idle)  # a subclass is no pass


def _init_worker(own: Callable[[int], object] | None, states: dict[int, bytes], worker: int) -> None:
    if own is not None:
        own(worker)
    randomness.restore(pickle.loads(states[worker]), ())


def _adopt(iterator: Any, donor: Any) -> None:
    names = (*_OF_WORKERS, *_OF_PINNING)
    vars(iterator).update({name: value for name, value in vars(donor).items() if name in names})
    donor._shutdown = True  # or it would end the workers when it is collected
    watched = sys.modules["torch"].utils.data._utils.signal_handling  # for deaths, by the iterator's id
    watched._remove_worker_pids(id(donor))
    watched._set_worker_pids(id(iterator), tuple(worker.pid for worker in iterator._workers))
