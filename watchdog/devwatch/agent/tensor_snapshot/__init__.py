"""A snapshot of live tensors and objects, by the variable that holds them. Set against the first, it shows what grew.

It reads only metadata: no tensor's values, and nothing that calls a device. So any thread may take it.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from devwatch.agent import whereabouts
from devwatch.agent.frameworks.known_holders import known_holder
from devwatch.agent.loaders import passes
from devwatch.agent.steps import steps
from devwatch.agent.tensor_snapshot import additions, graphs
from devwatch.agent.tensor_snapshot.tally import Tallies, Tally
from devwatch.agent.tensor_snapshot.walk import Holder, Walk
from devwatch.model import Result
from devwatch.sources import kernel_files

TIME_LIMIT_SECONDS, HURRIED_SECONDS = 2.0, 0.5
READING_SECONDS = 0.3  # of the user's source, which may be hundreds of files
MOST_HOLDERS, MOST_FRAMES, MOST_SHAPES = 4, 12, 3
MOST_CHARACTERS = 4000  # that an answer may hold
_PACKAGE = __name__.partition(".")[0] + "."
_CACHE = {
    "what": "a cache of this function's results",
    "fix": "give the cache a small `maxsize`, or remove it",
}


class TensorSnapshot:
    def __init__(
        self,
        give_way: Callable[[], bool],
        seconds: float = TIME_LIMIT_SECONDS,
        unwound: Mapping[FrameType, int] | None = None,
        leave_out: Iterable[Any] = (),
    ) -> None:
        """`unwound` has the frames that an error ended, outermost first, with their lines."""
        self.time, self.step, self.resident = time.monotonic(), steps.number, _resident_bytes()
        deadline = self.time + seconds

        def must_stop() -> bool:
            return give_way() or time.monotonic() >= deadline

        threads, tallies = [*filter(None, [list(unwound or ())]), *_frames_by_thread()], Tallies(must_stop)
        lines = {frame: (unwound or {}).get(frame, frame.f_lineno) for frame in threads[0]}
        self.stack = [_describe_frame(frame, lines[frame]) for frame in threads[0][-MOST_FRAMES:]]
        self._running = [(str(Path(frame.f_code.co_filename).absolute()), lines[frame]) for frame in lines]
        # A tensor subclass's code must not run.
        with getattr(sys.modules.get("torch._C"), "DisableTorchFunction", contextlib.nullcontext)():
            self.model_call = _model_call(threads[0], lines)
            walk = Walk(tallies.count, must_stop)
            walk.leave_out(leave_out)
            self.script_searched = walk.search_script([frame for frames in threads for frame in frames])
            self._in_script = set(tallies.by_holder)
            self.complete = self.script_searched and walk.search_libraries()
        self.tallies, self._give_way = tallies.by_holder, give_way
        running = {frame.f_code.co_filename for frame in lines}
        self._files = sorted(set(walk.users_files), key=lambda file: (file not in running, file))

    def report(self, first: TensorSnapshot | None, *, of_device: bool = False) -> dict[str, Any]:
        """The holders that grew most since `first`. With no first, or of a device, the largest."""
        rows = [
            (holder, tally, first.tally_of(holder, in_script=holder in self._in_script) if first else None)
            for holder, tally in self.tallies.items()
            if not of_device or tally.describe()["device"] != "cpu"
        ]
        rows.sort(key=lambda row: -row[1].weight if of_device else -_growth(row[1], row[2], first))
        deadline = time.monotonic() + READING_SECONDS
        return {
            "step": self.step,
            "resident": self.resident,
            "complete": self.complete,
            "since": first
            and {"step": first.step, "resident": first.resident, "seconds": round(self.time - first.time, 3)},
            "holders": [self._describe(*row, deadline) for row in rows[:MOST_HOLDERS]],
            "prefetch": self._prefetch(deadline),
            "stack": self.stack,
            "held_more": self._held_more_than(first) if first else None,
        }

    def tally_of(self, holder: Holder, *, in_script: bool) -> Tally | None:
        """None if this snapshot was cut short before it came to the holder."""
        searched = self.script_searched if in_script else self.complete
        if searched:
            return self.tallies.get(holder, Tally())
        return None if in_script else self.tallies.get(holder)

    def _held_more_than(self, first: TensorSnapshot) -> int | None:
        if not (self.complete and first.script_searched):
            return None
        gains = (
            tally.size - first.tallies.get(holder, Tally()).size for holder, tally in self.tallies.items()
        )
        return round(sum(gain for gain in gains if gain > 0))

    def _repeats(self, addition: additions.Addition) -> bool:
        """Whether it may run again: not in a loop that is over, such as one that built the model."""
        return not addition.loop or any(
            addition.file == f and line in addition.loop for f, line in self._running
        )

    def _additions_to(self, holder: Holder, deadline: float) -> list[additions.Addition]:
        return additions.find(holder, self._files, lambda: self._give_way() or time.monotonic() >= deadline)

    def _prefetch(self, deadline: float) -> dict[str, Any] | None:
        if (queue := passes.tracker.largest_prefetch()) is None:
            return None
        made_at = self._additions_to(Holder("DataLoader", ""), deadline)
        return {**queue, "lines": [f"{addition.file}:{addition.line}" for addition in made_at]}

    def _describe(
        self, holder: Holder, tally: Tally, before: Tally | None, deadline: float
    ) -> dict[str, Any]:
        found, known = self._additions_to(holder, deadline), known_holder(*holder)
        return {
            **holder._asdict(),
            **tally.describe(),
            "before": before and before.totals(),
            "lines": [f"{addition.file}:{addition.line}" for addition in found],
            "collects": any(addition.collects and self._repeats(addition) for addition in found),
            "graph_passes": tally.longest.passes,
            "graph_steps": round(tally.longest.share * steps.taken),
            **({"what": known.what, "fix": known.fix} if known else {}),
            **(_CACHE if found and all(addition.is_cache for addition in found) else {}),
        }


_first: TensorSnapshot | None = None
_shapes: dict[str, list[list[int]]] = {}  # of the model's input, by the line that calls it


def take(give_way: Callable[[], bool], *, hurry: bool = False) -> Result:
    """Answers with the report as JSON. It stops as soon as `give_way` says that a save is wanted."""
    global _first
    snapshot = (
        None if give_way() else TensorSnapshot(give_way, HURRIED_SECONDS if hurry else TIME_LIMIT_SECONDS)
    )
    if snapshot is None or give_way():
        return Result("skipped", "a save comes first")
    if _first and snapshot.step and not _first.step:  # what was loaded before training is no leak of it
        _first = None
    text, _first = _as_json(snapshot, snapshot.report(_first)), _first or snapshot
    return Result("done", text)


def take_after_error(unwound: Mapping[FrameType, int], state: Iterable[Any], *, of_device: bool) -> str:
    """Weights and optimizer state are told apart, so they are left out."""
    snapshot = TensorSnapshot(bool, TIME_LIMIT_SECONDS, unwound, state)
    return _as_json(snapshot, snapshot.report(_first, of_device=of_device))


def _as_json(snapshot: TensorSnapshot, report: dict[str, Any]) -> str:
    if snapshot.model_call:
        line, shape = snapshot.model_call
        if shape not in _shapes.setdefault(line, []):
            _shapes[line] = [*_shapes[line], shape][-MOST_SHAPES:]
    if _shapes:
        line = max(_shapes, key=lambda line: len(_shapes[line]))
        report["inputs"] = {"line": line, "shapes": _shapes[line]}
    while len(text := json.dumps(report, separators=(",", ":"))) > MOST_CHARACTERS:
        longer = max(("stack", "holders"), key=lambda part: len(report[part]))
        if not report[longer]:
            return "{}"
        report[longer] = report[longer][1:] if longer == "stack" else report[longer][:-1]
    return text


def _model_call(frames: list[FrameType], lines: Mapping[FrameType, int]) -> tuple[str, list[int]] | None:
    """The line that calls a model on the CPU, and the shape of its input."""
    inputs = [tensor for _, tensors in whereabouts.module_calls(frames)[:1] for tensor in tensors[:1]]
    callers = itertools.takewhile(lambda frame: frame.f_code.co_name != "_wrapped_call_impl", frames)
    line = whereabouts.users_line(callers, lines)
    return (
        (line, list(inputs[0].shape))
        if line and inputs and inputs[0].is_cpu and not inputs[0].is_nested
        else None
    )


def _growth(tally: Tally, before: Tally | None, first: TensorSnapshot | None) -> float:
    if tally.longest.nodes >= graphs.MOST_NODES:  # its growth can no longer be counted
        return tally.weight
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


def _describe_frame(frame: FrameType, line: int) -> str:
    """Without the line's text, which may hold a secret."""
    return f"{frame.f_code.co_filename[-120:]}:{line} in {frame.f_code.co_name[:60]}"


def _resident_bytes() -> int | None:
    return kernel_files.field(kernel_files.read_optional("/proc/self/status"), "RssAnon")


def _forget_first() -> None:
    global _first
    _first = None
    _shapes.clear()


os.register_at_fork(after_in_child=_forget_first)
