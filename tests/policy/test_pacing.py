"""When to sample."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devwatch.policy import pacing
from tests.policy.world import World, config_of
from tests.support import GiB, MiB

THRESHOLD = 'watch = ["host", "gpu"]\nfree_below = "1GiB"\n'
NEAR = GiB + 80 * MiB


def having_seen(*frees, after=3.0, rule=THRESHOLD, source="host", **reading):
    world = World(config_of(rule), total=64 * GiB, source=source)
    world.changes(*frees, after=after, jobs={"job": GiB}, **reading)
    return world


def test_a_pool_is_read_more_often_as_headroom_shrinks_or_falls():
    def gap(*frees):
        return having_seen(*frees, after=0.1).pace.gap

    assert gap(60 * GiB) == 1.0
    assert gap(60 * GiB) > gap(3 * GiB) > gap(GiB + 20 * MiB) > gap(2 * GiB, GiB + 20 * MiB) > 0


def test_sampling_stays_fast_between_the_steps_of_a_fall():
    assert having_seen(GiB + 12 * MiB, GiB + 4 * MiB, GiB + 4 * MiB, after=0.01).pace.gap < 0.005


def test_a_fall_into_swap_is_as_pressing_as_any():
    world = World(config_of(f"{THRESHOLD}count_reclaimable = true"), total=64 * GiB)
    for swap in (GiB + 120 * MiB, GiB + 4 * MiB):
        world.see(0, 0.01, {"job": GiB}, reclaimable=swap)
    assert world.pace.gap < 0.005


def test_a_steady_pool_near_a_threshold_is_sampled_at_the_steady_pace():
    assert having_seen(NEAR, NEAR).pace.gap == pacing.STEADY_GAP


def test_a_rule_that_is_waiting_out_its_time_is_sampled_for():
    assert having_seen(GiB // 4, rule=f"{THRESHOLD}for = 0.03").pace.gap == pytest.approx(0.03)


@pytest.mark.parametrize(("actions", "is_watched"), [("log", False), ("stop", True)])
def test_the_threshold_of_a_rule_in_its_cooldown_matters_only_if_it_ends_jobs(actions, is_watched):
    rule = f'watch = "host"\nfree_below = "20GiB"\nactions = ["{actions}"]'
    world = having_seen(19 * GiB, 20 * GiB + MiB, rule=rule)
    assert (world.pace.gap < 1) == is_watched


@pytest.mark.parametrize("swing", [0.07, 0.2], ids=["between two lines", "across the line for caches"])
def test_the_ups_and_downs_of_training_cost_few_samples_and_hide_no_leak(swing):
    def use(time):
        return 0.88 - swing + time % 0.37 / 0.37 * swing + max(0, time - 100) * 0.02

    world = World(total=GiB)
    world.follow(use, 100)
    assert world.samples < 1.1 * 100 / pacing.STEADY_GAP
    world.follow(use, 200)
    assert world.first("stop")[0] < world.first("kill")[0]


@given(st.lists(st.integers(GiB, 3 * GiB), min_size=1, max_size=8), st.floats(0.001, 5))
def test_the_fastest_fill_cannot_pass_a_threshold_unseen_for_longer_than_the_steady_gap(frees, after):
    world = having_seen(*frees, frees[-1], after=after, rule=f'{THRESHOLD}actions = ["stop"]')
    assert world.pace.gap <= max(pacing.STEADY_GAP, (frees[-1] - GiB) / pacing.FASTEST_FILL)
