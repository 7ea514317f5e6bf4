"""The shape of a series of sizes that ends at its peak: steady, one jump, or a climb."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

NOISE_SHARE, LEAST_NOISE = 1 / 100, 8 << 20
EDGE = 1 / 10  # a rise is timed from a tenth of its height to nine tenths
# A jump is brief beside the run. A second is always brief, and a minute never.
JUMP_SHARE, SHORTEST_CLIMB_SECONDS, LONGEST_JUMP_SECONDS = 1 / 8, 1.0, 60.0

Point = tuple[float, int]  # time, size


class Rise(NamedTuple):
    shape: Literal["steady", "jump", "climb"]
    start: Point
    peak: Point

    @property
    def amount(self) -> int:
        return self.peak[1] - self.start[1]

    @property
    def seconds(self) -> float:
        return self.peak[0] - self.start[0]


def rise_of(points: Sequence[Point], always_brief: float = SHORTEST_CLIMB_SECONDS) -> Rise:
    """The shape is judged against the usual level, so that starting up is no climb. Needs one point or more."""
    peak, usual = points[-1], _usual_level(points)
    height = peak[1] - usual
    if height < max(peak[1] * NOISE_SHARE, LEAST_NOISE):
        return Rise("steady", points[0], peak)
    foot, top = _last_at_or_below(points, usual + height * EDGE), peak[1] - height * EDGE
    if sum(low < top <= high for (_, low), (_, high) in itertools.pairwise(points[: foot + 1])) >= 2:
        return Rise("steady", points[0], peak)  # a saw-tooth, which has been this high before
    # Timed from the first point seen to be rising: the gap before it may have been calm.
    seconds = next(time for time, size in points[foot + 1 :] if size >= top) - points[foot + 1][0]
    seconds += _lead_in(points[: foot + 1], seconds, top - points[foot][1])
    brief = max(always_brief, min((peak[0] - points[0][0]) * JUMP_SHARE, LONGEST_JUMP_SECONDS))
    if seconds < brief and not _climbed_before(points[: foot + 1], height):
        return Rise("jump", points[foot], peak)
    return climb_of(points)


def climb_of(points: Sequence[Point]) -> Rise:
    """From where the series last left its lowest level."""
    lowest, peak = min(size for _, size in points), points[-1]
    return Rise("climb", points[_last_at_or_below(points, lowest + (peak[1] - lowest) * NOISE_SHARE)], peak)


def _usual_level(points: Sequence[Point]) -> int:
    """The median over time. Samples crowd where memory falls, so counting them would mislead."""
    spans = sorted((size, later - time) for (time, size), (later, _) in itertools.pairwise(points))
    half = (points[-1][0] - points[0][0]) / 2
    elapsed = itertools.accumulate(seconds for _, seconds in spans)
    return next(
        (size for (size, _), so_far in zip(spans, elapsed, strict=True) if so_far >= half), points[0][1]
    )


def _last_at_or_below(points: Sequence[Point], level: float) -> int:
    return next(index for index in reversed(range(len(points))) if points[index][1] <= level)


def _lead_in(points: Sequence[Point], seconds: float, amount: float) -> float:
    """For how long before its foot a rise was under way. An even climb is half done at its usual level."""
    end, level = points[-1]
    time, size = next((point for point in reversed(points) if point[0] <= end - seconds), points[0])
    was_half_as_fast = (level - size) * seconds >= amount * (end - time) / 2
    return min(seconds, end - time) if was_half_as_fast else 0.0


def _climbed_before(points: Sequence[Point], height: int) -> bool:
    """Whether the jump only ends some stairs, or a climb that paused. The first quarter may be start-up."""
    settled = points[0][0] + (points[-1][0] - points[0][0]) / 4
    return points[-1][1] - next(size for time, size in points if time >= settled) >= height
