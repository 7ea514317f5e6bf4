"""A snapshot of live tensors by the variable that holds them. Set against the first, it shows what grew.

It reads only metadata: no tensor's values, and nothing that calls a device. So any thread may take it.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from devwatch.agent.steps import steps
from devwatch.agent.tensor_snapshot.tally import Tallies, Tally
from devwatch.agent.tensor_snapshot.walk import Holder, Walk
from devwatch.model import Result
from devwatch.sources import kernel_files

TIME_LIMIT_SECONDS = 0.5
MOST_HOLDERS, MOST_FRAMES, MOST_CHARACTERS = 4, 12, 4000  # the last is what an answer may hold
_PACKAGE = __name__.partition(".")[0] + "."


class TensorSnapshot:
    def __init__(self, give_way: Callable[[], bool], seconds: float = TIME_LIMIT_SECONDS) -> None:
        self.time, self.step, self.resident = time.monotonic(), steps.number, _resident_bytes()
        deadline = self.time + seconds

        def must_stop() -> bool:
            return give_way() or time.monotonic() >= deadline

        threads, tallies = _frames_by_thread(), Tallies(must_stop)
        self.stack = [_describe_frame(frame) for frame in threads[0][-MOST_FRAMES:]]
        with sys.modules["torch"]._C.DisableTorchFunction():  # a tensor subclass's code must not run
            walk = Walk(tallies.count, must_stop)
            self._script_searched = walk.search_script([frame for frames in threads for frame in frames])
            self._in_script = set(tallies.by_holder)
            self.complete = self._script_searched and walk.search_libraries()
        self.tallies = tallies.by_holder

    def report(self, first: TensorSnapshot | None) -> dict[str, Any]:
        """The holders that grew most since `first`. With no first, the largest."""
        rows = [
            (holder, tally, first.tally_of(holder, in_script=holder in self._in_script) if first else None)
            for holder, tally in self.tallies.items()
        ]
        rows.sort(key=lambda row: -_growth(row[1], row[2], first))
        return {
            "step": self.step,
            "resident": self.resident,
            "complete": self.complete,
            "since": first
            and {"step": first.step, "resident": first.resident, "seconds": round(self.time - first.time, 3)},
            "holders": [
                {**holder._asdict(), **tally.describe(), "before": before and before.totals()}
                for holder, tally, before in rows[:MOST_HOLDERS]
            ],
            "stack": self.stack,
        }

    def tally_of(self, holder: Holder, *, in_script: bool) -> Tally | None:
        """None if this snapshot was cut short before it came to the holder."""
        searched = self._script_searched if in_script else self.complete
        return self.tallies.get(holder, Tally()) if searched else None


_first: TensorSnapshot | None = None


def take(give_way: Callable[[], bool]) -> Result:
    """Answers with the report as JSON. It stops as soon as `give_way` says that a save is wanted."""
    global _first
    if not hasattr(sys.modules.get("torch"), "Tensor"):
        return Result("skipped", "the job has not imported torch")
    snapshot = None if give_way() else TensorSnapshot(give_way)
    if snapshot is None or give_way():
        return Result("skipped", "a save comes first")
    report, _first = snapshot.report(_first), _first or snapshot
    while len(text := json.dumps(report, separators=(",", ":"))) > MOST_CHARACTERS:
        longer = max(("stack", "holders"), key=lambda part: len(report[part]))
        report[longer] = report[longer][1:] if longer == "stack" else report[longer][:-1]
    return Result("done", text)


def _growth(tally: Tally, before: Tally | None, first: TensorSnapshot | None) -> float:
    if before is None:
        return 0 if first else tally.weight
    return tally.weight - before.weight


def _frames_by_thread() -> list[list[FrameType]]:
    """The job's own frames, outermost first, beginning with the thread that trains."""
    trainer = steps.thread or threading.main_thread().ident
    return [  # in no variable: this frame is among them, and the cycle would keep the job's tensors alive
        [frame for frame, _ in traceback.walk_stack(top) if not _is_ours(frame)][::-1]
        for _, top in sorted(sys._current_frames().items(), key=lambda item: item[0] != trainer)
    ]


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_PACKAGE)


def _describe_frame(frame: FrameType) -> str:
    """Without the line's text, which may hold a secret."""
    return f"{frame.f_code.co_filename[-120:]}:{frame.f_lineno} in {frame.f_code.co_name[:60]}"


def _resident_bytes() -> int | None:
    return kernel_files.field(kernel_files.read_optional("/proc/self/status"), "RssAnon")


def _forget_first() -> None:
    global _first
    _first = None


os.register_at_fork(after_in_child=_forget_first)
