"""When to sample next: soon enough that no line can be crossed far, and no sooner.

Near a line a pool must be read often. But while it keeps to levels that it has been at before, the rules have
nothing to learn from it. So between samples such a pool gets only a glance, which tests it against a floor.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from devwatch.config.schema import Rule
from devwatch.model import Reading
from devwatch.policy.engine import PoolState, State
from devwatch.policy.rules import Timer

FASTEST_FILL = 4 << 30  # bytes a second; about what a few threads can fault in
SHORTEST_FILL_SECONDS = 1 / 8  # however small a pool is
STEADY_GAP = 0.06  # keeps a job that sits just short of a line under 2% of a core
FALLING_GAP = 0.002
SPEED_MARGIN = 4  # the kernel counts pages in batches, so a fall can be this much faster than it last looked
UNHURRIED_GAP = 0.25  # for a pool with no job to act on, and for devices, whose drivers are slow to ask
PRESSING_SECONDS = 2.0
NEAR_SECONDS, NEAR_SHARE = 10.0, 1 / 5
FORECAST_INTERVALS = 20  # with fewer of them left, the mere passing of time is news
SLACK_SHARE = 1 / 8  # of the way to the next line; the rest is left for learning how fast it falls


class Floor(NamedTuple):
    """A rule tests one or the other of these."""

    free: float
    with_reclaimable: float


class Pace(NamedTuple):
    gap: float  # until the next sample
    glance_gap: float
    floors: Mapping[tuple[str, str], Floor]  # by kind and pool, of those to glance at
    # A pool has just reached a new low near a line, so who is taking it must be known quickly.
    is_pressing: bool


def pace(state: State, now: float, interval: float) -> Pace:
    gap, glance_gap, floors, is_pressing = interval, math.inf, {}, False
    for key, current in state.items():
        if current.seen != now:
            continue
        pool, points = current.pool, current.trend.points
        distance = _distance_to_next_line(current, now + interval)
        has_new_low = len(points) > 1 and now - points[-1].time < PRESSING_SECONDS
        is_pressing |= has_new_low and distance < max(current.falling * NEAR_SECONDS, pool.total * NEAR_SHARE)
        gap, needed = min(gap, _until_a_rule_is_due(current, now)), _gap(current, distance)
        if needed >= interval:
            continue
        if has_new_low or (slack := _slack(current, distance, interval)) is None:
            gap = min(gap, needed)
        else:
            glance_gap = min(glance_gap, _steady_gap(current, distance - slack))
            floors[key] = Floor(pool.free - slack, pool.free + pool.reading.reclaimable - slack)
    return Pace(gap, glance_gap, floors, is_pressing)


def is_news(floors: Mapping[tuple[str, str], Floor], glance: Iterable[Reading]) -> bool:
    """Whether a sample is due at once: a pool is under its floor, or could not be read."""
    unconfirmed = len(floors)
    for reading in glance:
        if reading.free is not None and (floor := floors.get((reading.kind, reading.pool))):
            free = reading.free - reading.overdraft
            unconfirmed -= free >= floor.free and free + reading.reclaimable >= floor.with_reclaimable
    return unconfirmed > 0


def _slack(current: PoolState, distance: float, interval: float) -> float | None:
    """How far the pool may fall before a sample is due. None if glances will not do."""
    pool = current.pool
    ends_soon = pool.seconds_left is not None and pool.seconds_left < interval * FORECAST_INTERVALS
    if pool.reading.is_device or ends_soon:
        return None
    for watch, timer in zip(current.watches, current.timers, strict=True):
        if timer.since is not None and 0 < watch.rule.cooldown < interval:
            return None
    above_its_low = pool.free + pool.reading.reclaimable - current.trend.points[-1].left
    if 0 < above_its_low < distance:  # the ups and downs of a training step
        return above_its_low + (distance - above_its_low) * SLACK_SHARE
    slack = distance * SLACK_SHARE
    return slack if current.falling * interval < slack else None


def _gap(current: PoolState, distance: float) -> float:
    gap = _steady_gap(current, distance)
    if current.falling > 0 and not current.pool.reading.is_device:
        return min(gap, max(distance / (current.falling * SPEED_MARGIN), FALLING_GAP))
    return gap


def _steady_gap(current: PoolState, distance: float) -> float:
    pool = current.pool
    fill = min(FASTEST_FILL, pool.total / SHORTEST_FILL_SECONDS)
    return max(distance / fill, STEADY_GAP if pool.jobs and not pool.reading.is_device else UNHURRIED_GAP)


def _until_a_rule_is_due(current: PoolState, now: float) -> float:
    soonest = math.inf
    for watch, timer in zip(current.watches, current.timers, strict=True):
        if timer.since is not None and (due := timer.since + watch.rule.hold - now) > 0:
            soonest = min(soonest, max(due, FALLING_GAP))
    return soonest


def _rests_until(rule: Rule, timer: Timer) -> float:
    """A rule that ends jobs never rests: another job may be next."""
    return -math.inf if rule.ends_job else min(timer.fired_at.values()) + rule.cooldown


def _distance_to_next_line(current: PoolState, horizon: float) -> float:
    pool = current.pool
    distances: list[float | None] = []
    for watch, timer in zip(current.watches, current.timers, strict=True):
        if timer.fired_at and _rests_until(watch.rule, timer) > horizon:
            continue  # a training step may cross such a line every time
        if watch.line is not None:
            distances.append(watch.room(pool) - watch.line)
        if watch.rule.over_limit:
            distances.extend(pool.left_under_limit(job) for job in (*pool.jobs, None))
    to_empty = max(0, pool.free + pool.reading.reclaimable) if current.watches else math.inf
    return min([to_empty, *(distance for distance in distances if distance is not None and distance >= 0)])
