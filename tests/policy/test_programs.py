"""Blame within one job, and among the jobs of several `exec`s."""

import pytest

from devwatch.policy import programs
from tests.policy.world import World, config_of
from tests.support import MiB

SHELL, LEAKING, STEADY, THIRD = 1, 2, 3, 4


@pytest.mark.parametrize(
    ("side_by_side", "ended"),
    [
        pytest.param({LEAKING: {LEAKING}, STEADY: {STEADY}}, LEAKING, id="two trainers"),
        pytest.param({THIRD: {THIRD, LEAKING}, STEADY: {STEADY}}, THIRD, id="a subshell"),
        pytest.param({THIRD: {THIRD}, STEADY: {STEADY}}, None, id="the parent grows"),
        pytest.param({}, None, id="no children"),
    ],
)
def test_which_program_grew(side_by_side, ended):
    assert programs.to_blame(side_by_side, {LEAKING: 100 * MiB, STEADY: MiB, THIRD: 0}) == ended


def test_a_large_process_that_swings_is_not_taken_for_the_small_one_that_leaks():
    peaks = programs.Peaks()
    for step in range(200):
        sizes = {STEADY: 1000 + step % 5 * 200, LEAKING: step * 2}
        peaks = programs.record_peak(peaks, sizes, step)
    grown = programs.growth(peaks, sizes)
    assert grown[STEADY] == 0 < grown[LEAKING]


@pytest.mark.parametrize("earlier", [THIRD, SHELL], ids=["has exited", "is long past"])
def test_an_earlier_high_does_not_put_the_blame_on_a_large_steady_process(earlier):
    peaks, kept = programs.Peaks(), {SHELL: 1} if earlier == SHELL else {}
    before = [{earlier: size, STEADY: 1} for size in range(0, 300, 10)] + [kept | {STEADY: 1}] * 30 * len(
        kept
    )
    after = [kept | {STEADY: 190, LEAKING: size} for size in range(0, 100, 5)]
    for now, sizes in enumerate(before + after):
        peaks = programs.record_peak(peaks, sizes, now)
    grown = programs.growth(peaks, sizes)
    assert grown[STEADY] == 0 < grown[LEAKING]


@pytest.mark.parametrize(
    ("own", "peers", "is_blamed"),
    [
        (0.25, (), False),
        (0.25, (0.25, 0.25, 0.25), True),
        (0.1, (0.9,), False),
        (0.2, (0.2,), False),
        (0.0, (0.0,), False),
    ],
    ids=["alone", "four alike", "a peer is far worse", "a neighbour took most", "no growth"],
)
def test_jobs_under_other_execs_count_with_this_one(own, peers, is_blamed):
    world = World(config_of('watch = "host"\nfree_below = "10%"\nactions = ["stop"]'))
    world.job_fields = {"job": {"peer_shares": {"pool": peers}}}
    world.follow(lambda t: 0.1 + own * t / 100, 79, others=lambda t: 0.1 + (1 - own) * t / 100)
    assert world.history
    assert bool(world.first("test")) == is_blamed


@pytest.mark.parametrize(
    ("loaded", "peers", "is_blamed"),
    [(0.5, (0.62,), True), (0.5, (0.0,), False), (0.7, (0.87,), False)],
    ids=["by a peer", "by another process", "by a peer, which left little"],
)
def test_a_leak_just_after_much_of_the_pool_was_taken(loaded, peers, is_blamed):
    world = World(config_of('watch = "host"\nfree_below = "10%"\nactions = ["stop"]'))
    world.job_fields = {"job": {"peer_shares": {"pool": (0.0,)}, "peer_shares_of_minute": {"pool": peers}}}
    world.follow(lambda t: 0.1 + max(0, t - 20) / 50, 50, others=lambda t: loaded * min(1, t / 10))
    assert world.history
    assert bool(world.first("test")) == is_blamed
