"""What a record would hold, in bounded memory. No I/O and no clock.

The newest samples are all kept, in two segments, each beginning with the policy's state. When a third begins,
the oldest moves into tiers. A full tier hands the fuller of its two oldest samples to the next, so detail
halves with each doubling of age and a peak outlives the calm around it.
"""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from devwatch.config.schema import Config
from devwatch.incidents import snapshot
from devwatch.incidents.entries import (
    ConfigEntry,
    Entry,
    EventEntry,
    Header,
    PolicyEntry,
    SampleEntry,
    encode,
)
from devwatch.incidents.redaction import redacted_tables
from devwatch.model import Sample
from devwatch.policy import engine

# A sample of one job is about 600 bytes. A month at one a second fills 15 tiers.
SEGMENT_BYTES, TIER_BYTES = 320 << 10, 40 << 10
EVENT_BYTES, NOTE_BYTES = 192 << 10, 256 << 10
_LANDMARKS = ("started", "job_started", "checkpoint_saved")  # the last of each outlasts any flood


class _Point(NamedTuple):
    fullness: float
    line: bytes


class _Queue:
    def __init__(self) -> None:
        self.points: deque[_Point] = deque()
        self.size = 0

    def push(self, point: _Point) -> None:
        self.points.append(point)
        self.size += len(point.line)

    def pop(self) -> _Point:
        self.size -= len(self.points[0].line)
        return self.points.popleft()


class _Notes:
    """Lines by key. A new one replaces its namesake, and the oldest make room."""

    def __init__(self, budget: int) -> None:
        self.lines: dict[Hashable, bytes] = {}
        self._room = budget

    def put(self, key: Hashable, line: bytes) -> None:
        self._room += len(self.lines.pop(key, b"")) - len(line)
        self.lines[key] = line
        while self._room < 0:
            self._room += len(self.lines.pop(next(iter(self.lines))))


@dataclass
class _Segment:
    time: float
    config: Config
    state: engine.State
    lines: list[bytes] = field(default_factory=list)  # samples, and the configs loaded among them
    points: list[_Point] = field(default_factory=list)
    size: int = 0


class History:
    """Each `add_` method returns the lines that it kept, for a file that follows along."""

    def __init__(self, header: Header, config: Config) -> None:
        self._header, self._config = header, config
        self._state: engine.State = {}
        self._segments = deque([_Segment(header.time, config, self._state)])
        self._first: list[bytes] = []  # the run's first sample, once its segment is gone
        self._tiers: list[_Queue] = []
        self._events, self._notes = _Notes(EVENT_BYTES), _Notes(NOTE_BYTES)
        self._landmarks: dict[str, bytes] = {}
        self._numbers = itertools.count()

    def add_sample(self, entry: SampleEntry, config: Config, state: engine.State) -> bytes:
        """`state` is what came of this sample under `config`."""
        if self._segments[-1].size >= SEGMENT_BYTES:
            self._begin_segment(entry.time)
        lines = line = encode(entry)
        if config is not self._config:
            lines = encode(ConfigEntry(entry.time, redacted_tables(config))) + line
        self._config, self._state = config, state
        segment = self._segments[-1]
        segment.lines.append(lines)
        segment.points.append(_Point(_fullness(entry.sample), line))
        segment.size += len(lines)
        return lines

    def add_event(self, entry: EventEntry) -> bytes:
        self._events.put(next(self._numbers), line := encode(entry))
        if entry.event in _LANDMARKS:
            self._landmarks[entry.event] = line
        return line

    def add_note(self, key: Hashable, entry: Entry) -> bytes:
        self._notes.put(key, line := encode(entry))
        return line

    def lines(self) -> Iterator[bytes]:
        """The record as of this call. The slow part is left to whoever iterates, on any thread."""
        opening = self._segments[0]
        events = list(self._events.lines.values())
        events[:0] = [line for line in self._landmarks.values() if line not in events]
        thinned = [point.line for tier in reversed(self._tiers) for point in tier.points]
        unthinned = [line for segment in self._segments for line in segment.lines]
        before = [encode(self._header), *self._first, *thinned, *events, *self._notes.lines.values()]
        return itertools.chain(before, _opening_lines(opening), unthinned)

    def _begin_segment(self, now: float) -> None:
        self._segments.append(_Segment(now, self._config, self._state))
        if len(self._segments) > 2:
            points = self._segments.popleft().points
            self._first = self._first or [points.pop(0).line]
            self._thin(points)

    def _thin(self, points: Iterable[_Point]) -> None:
        for depth in itertools.count():
            if depth == len(self._tiers):
                self._tiers.append(_Queue())
            tier = self._tiers[depth]
            for point in points:
                tier.push(point)
            points = []
            while tier.size > TIER_BYTES and len(tier.points) > 2:
                points.append(max(tier.pop(), tier.pop()))
            if not points:
                return


def _opening_lines(segment: _Segment) -> Iterator[bytes]:
    yield encode(ConfigEntry(segment.time, redacted_tables(segment.config)))
    yield encode(PolicyEntry(segment.time, snapshot.freeze(segment.state, segment.config)))


def _fullness(sample: Sample) -> float:
    return sum((reading.used or 0) / reading.total for reading in sample.readings if reading.total)
