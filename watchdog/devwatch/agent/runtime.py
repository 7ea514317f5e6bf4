"""The one agent of this process: it queues the supervisor's requests and serves them at safe points.

Device calls from a second thread open contexts, break graph captures and can corrupt memory. So the
listener only queues, and the work runs on the job's thread: after an optimizer step, in `safe_point()`,
or, in a job that takes no steps, before its next forward pass.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from devwatch import protocol
from devwatch.agent import caches, devices
from devwatch.agent.import_watch import when_imported
from devwatch.agent.link import Link
from devwatch.model import Result

STATE_SECONDS = 1.0
# With no device in use, waiting longer for a safe point gains only a garbage collection.
HOST_ONLY_PATIENCE_SECONDS = 2.0


@dataclass(frozen=True)
class Work:
    at_safe_point: Callable[[], Result]
    while_idle: Callable[[], Result]  # on the listener's thread, when no safe point came in time


WORK = {
    "synchronize": Work(caches.synchronize, caches.synchronize_while_idle),
    "empty_cache": Work(caches.empty_cache, caches.empty_cache_while_idle),
}


@dataclass(frozen=True)
class Request:
    work: Work
    deadline: float
    generation: int


class Agent:
    def __init__(self) -> None:
        own_wrapper = os.environ.get(protocol.EXEC_VARIABLE)
        addresses = [*filter(None, [own_wrapper]), *protocol.daemon_addresses()]
        hello = {"role": "agent", "dry_run": bool(os.environ.get("DEVWATCH_DRY_RUN"))}
        self.link = Link(addresses, hello, self._accept, self._tick)
        self.steps = 0
        self._pending: dict[int, Request] = {}  # whichever thread pops a request serves it
        self._forward_hook: Any = None
        self._reported: tuple[int, protocol.Message] | None = None
        self._report_due = 0.0

    def safe_point(self) -> None:
        if not self._pending or devices.capturing():
            return
        for request_id in list(self._pending):
            if request := self._pending.pop(request_id, None):
                self._answer(request_id, request, request.work.at_safe_point)

    def _accept(self, message: protocol.Message) -> None:
        if message.get("type") != "request":
            return
        work = WORK.get(message["action"])
        if work is None:
            detail = "the devwatch in this job is too old for that action"
            self.link.send("result", id=message["id"], outcome="skipped", detail=detail)
            return
        patience = message["timeout"]
        if not devices.any_in_use():
            patience = min(patience, HOST_ONLY_PATIENCE_SECONDS)
        self._pending[message["id"]] = Request(work, time.monotonic() + patience, self.link.generation)

    def _answer(self, request_id: int, request: Request, perform: Callable[[], Result]) -> None:
        if request.generation != self.link.generation:
            return
        try:
            result = perform()
        except Exception as error:  # noqa: BLE001 - a fault of ours never reaches the job
            result = Result("failed", f"{type(error).__name__}: {error}"[:1000])
        self.link.send("result", id=request_id, **asdict(result))

    def _tick(self) -> None:
        now = time.monotonic()
        for request_id, request in list(self._pending.items()):
            if now >= request.deadline and self._pending.pop(request_id, None) is not None:
                self._answer(request_id, request, request.work.while_idle)
        self._hook_forward_passes(wanted=bool(self._pending) and not self.steps)
        if now >= self._report_due:
            self._report_due = now + STATE_SECONDS
            self._report_state()

    def _hook_forward_passes(self, *, wanted: bool) -> None:
        """The hook slows every module call, so it is in place only while a request waits."""
        if wanted and self._forward_hook is None and _torch_is_ready:
            modules = sys.modules["torch.nn.modules.module"]
            self._forward_hook = modules.register_module_forward_pre_hook(_before_forward)
        elif not wanted and self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    def _report_state(self) -> None:
        state = {"steps": self.steps, "devices": devices.figures() if _torch_is_ready else []}
        if self._reported != (self.link.generation, state):
            self._reported = self.link.generation, state
            self.link.send("state", **state)


_agent: Agent | None = None
_installed = False
_torch_is_ready = False


def attach() -> None:
    """Announces this process to devwatch, so that in-job actions can run in it.

    Harmless when no daemon runs (it connects when one starts), under `devwatch exec`, and when repeated.
    """
    global _agent, _installed
    if _agent is None:
        _agent = Agent()
        _agent.link.start()
    if not _installed:
        _installed = True
        os.register_at_fork(after_in_child=_forget_agent)
        when_imported("torch", _hook_optimizers)


def safe_point() -> None:
    """Marks a place where devwatch may do its work on this thread. Nearly free when there is none."""
    if _agent is not None and not (_torch_is_ready and _is_compiling()):
        with contextlib.suppress(Exception):
            _agent.safe_point()


def _hook_optimizers() -> None:
    global _torch_is_ready
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_after_step)
    _torch_is_ready = True


def _after_step(*_: object) -> None:
    if _is_compiling():
        return
    if _agent is None:  # a forked child that trains is a rank, not a loader worker
        with contextlib.suppress(Exception):
            attach()
    if _agent is not None:
        _agent.steps += 1
        safe_point()


def _before_forward(*_: object) -> None:
    safe_point()


def _is_compiling() -> bool:
    return bool(sys.modules["torch"].compiler.is_compiling())


def _forget_agent() -> None:
    global _agent
    if _agent is not None:
        _agent.link.abandon_after_fork()
        _agent = None
