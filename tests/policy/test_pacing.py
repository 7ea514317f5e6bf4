"""When to sample, and when a glance will do."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devwatch.model import Reading
from devwatch.policy import pacing
from tests.policy.world import World, config_of
from tests.support import GiB, MiB

LINE = 'watch = ["host", "gpu"]\nfree_below = "1GiB"\n'
NEAR = GiB + 80 * MiB


def having_seen(*frees, after=3.0, rule=LINE, source="host", **reading):
    world = World(config_of(rule), total=64 * GiB, source=source)
    world.changes(*frees, after=after, jobs={"job": GiB}, **reading)
    return world


def is_news(world, free, **reading):
    return pacing.is_news(world.pace.floors, [Reading("host", "pool", world.total, free, **reading)])


def unread_for(world):
    return min(world.pace.gap, world.pace.glance_gap)


def test_a_pool_is_read_more_often_as_headroom_shrinks_or_falls():
    def gap(*frees):
        return unread_for(having_seen(*frees, after=0.1))

    assert gap(60 * GiB) == 1.0
    assert gap(60 * GiB) > gap(3 * GiB) > gap(GiB + 20 * MiB) > gap(2 * GiB, GiB + 20 * MiB) > 0


def test_sampling_stays_fast_between_the_steps_of_a_fall():
    assert having_seen(GiB + 12 * MiB, GiB + 4 * MiB, GiB + 4 * MiB, after=0.01).pace.gap < 0.005


def test_a_fall_into_swap_is_as_pressing_as_any():
    world = World(config_of(f"{LINE}count_reclaimable = true"), total=64 * GiB)
    for swap in (GiB + 120 * MiB, GiB + 4 * MiB):
        world.see(0, 0.01, {"job": GiB}, reclaimable=swap)
    assert world.pace.gap < 0.005


def test_a_steady_pool_near_a_line_gets_only_glances_between_samples():
    world = having_seen(NEAR, NEAR)
    assert (world.pace.gap, world.pace.glance_gap) == (1.0, pacing.STEADY_GAP)
    assert [is_news(world, NEAR + change * MiB) for change in (500, 0, -9, -11)] == [
        False,
        False,
        False,
        True,
    ]


def test_a_glance_that_shows_nothing_is_news():
    world = having_seen(NEAR, NEAR)
    assert is_news(world, None)
    assert pacing.is_news(world.pace.floors, [])


def test_a_fall_in_swap_is_news_too():
    world = having_seen(0, 0, rule=f"{LINE}count_reclaimable = true", reclaimable=NEAR)
    assert [is_news(world, 0, reclaimable=swap) for swap in (NEAR, GiB)] == [False, True]


@pytest.mark.parametrize(
    "world",
    [
        pytest.param(having_seen(NEAR, NEAR, source="cuda:0"), id="a device"),
        pytest.param(having_seen(2 * GiB, NEAR), id="a new low"),
        pytest.param(having_seen(*[NEAR + n * GiB // 4 for n in (4, 3, 2, 1, 0, 0)]), id="a short forecast"),
        pytest.param(having_seen(MiB, MiB, rule=f"{LINE}cooldown = 0.1"), id="a rule that repeats quickly"),
    ],
)
def test_glances_will_not_do_for(world):
    assert not world.pace.floors
    assert world.pace.gap < 1


def test_a_rule_that_is_waiting_out_its_time_is_sampled_for():
    assert having_seen(GiB // 4, rule=f"{LINE}for = 0.3").pace.gap == pytest.approx(0.3)


@pytest.mark.parametrize(("actions", "is_watched"), [("log", False), ("stop", True)])
def test_the_line_of_a_rule_in_its_cooldown_matters_only_if_it_ends_jobs(actions, is_watched):
    rule = f'watch = "host"\nfree_below = "20GiB"\nactions = ["{actions}"]'
    world = having_seen(19 * GiB, 20 * GiB + MiB, rule=rule)
    assert (unread_for(world) < 1) == is_watched


@pytest.mark.parametrize("swing", [0.07, 0.2], ids=["between two lines", "across the line for caches"])
def test_the_ups_and_downs_of_training_cost_few_samples_and_hide_no_leak(swing):
    def use(time):
        return 0.88 - swing + time % 0.37 / 0.37 * swing + max(0, time - 100) * 0.02

    world = World(total=GiB)
    world.follow(use, 100)
    assert world.samples < 200
    world.follow(use, 200)
    assert world.first("stop")[0] < world.first("kill")[0]


@given(
    st.lists(st.integers(0, 3 * GiB), min_size=1, max_size=8), st.floats(0.001, 5), st.integers(0, GiB - 1)
)
def test_no_glance_passes_over_the_crossing_of_a_line(frees, after, under_the_line):
    world = having_seen(*frees, frees[-1], after=after, rule=f'{LINE}actions = ["stop"]')
    if frees[-1] >= GiB:
        assert unread_for(world) <= max(pacing.STEADY_GAP, (frees[-1] - GiB) / pacing.FASTEST_FILL)
        assert not world.pace.floors or is_news(world, under_the_line)
