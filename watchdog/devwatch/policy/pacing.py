"""When to sample next: soon enough that no line can be crossed far, and no sooner."""

from __future__ import annotations

from devwatch.policy.engine import PoolState, State

FASTEST_FILL = 4 << 30  # bytes a second; about what a few threads can fault in
SHORTEST_FILL_SECONDS = 1 / 8  # however small a pool is
STEADY_GAP = 0.06  # keeps a job that sits just short of a line under 2% of a core
FALLING_GAP = 0.003
UNHURRIED_GAP = 0.25  # for a pool with no job to act on, and for devices, whose drivers are slow to ask
PRESSING_SECONDS = 2.0
NEAR_SECONDS, NEAR_SHARE = 10.0, 1 / 5


def next_gap(state: State, now: float, interval: float) -> float:
    return min([interval, *(_gap(current, now) for current in state.values() if current.seen == now)])


def is_pressing(state: State, now: float) -> bool:
    """Whether a pool has just reached a new low near a line, so that who is taking it must be known quickly."""
    return any(
        len(current.trend.points) > 1
        and now - current.trend.points[-1].time < PRESSING_SECONDS
        and _distance_to_next_line(current)
        < max(current.falling * NEAR_SECONDS, current.pool.total * NEAR_SHARE)
        for current in state.values()
    )


def _gap(current: PoolState, now: float) -> float:
    pool = current.pool
    distance = _distance_to_next_line(current)
    fill = min(FASTEST_FILL, pool.total / SHORTEST_FILL_SECONDS)
    hurried = pool.jobs and not pool.reading.is_device
    gap = max(distance / fill, STEADY_GAP if hurried else UNHURRIED_GAP)
    if current.falling > 0 and not pool.reading.is_device:
        gap = min(gap, max(distance / current.falling / 2, FALLING_GAP))
    for watch, timer in zip(current.watches, current.timers, strict=True):
        if timer.since is not None and (due := timer.since + watch.rule.hold - now) > 0:
            gap = min(gap, max(due, FALLING_GAP))
    return gap


def _distance_to_next_line(current: PoolState) -> float:
    pool = current.pool
    distances: list[float | None] = []
    for watch in current.watches:
        if watch.line is not None:
            distances.append(watch.room(pool) - watch.line)
        if watch.rule.over_limit:
            distances.extend(pool.left_under_limit(job) for job in (*pool.jobs, None))
    to_empty = max(0, pool.free + pool.reading.reclaimable) if current.watches else float("inf")
    return min([to_empty, *(distance for distance in distances if distance is not None and distance >= 0)])
