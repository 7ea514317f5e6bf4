import random

import pytest

from devwatch.policy import forecast
from tests.support import GiB

TOTAL = 64 * GiB


def forecasts(used, seconds, gap):
    """The forecast at each sample, by time. `used` gives a share of the total."""
    trend, found = forecast.begin(0, int(TOTAL * (1 - used(0)))), {}
    for count in range(1, int(seconds / gap) + 1):
        now = count * gap
        trend = forecast.observe(trend, now, int(TOTAL * (1 - used(now))), TOTAL)
        assert len(trend.points) <= forecast.MOST_POINTS
        found[now] = forecast.seconds_left(trend, now)
    return found


def from_time(found, start):
    return {now: left for now, left in found.items() if now >= start}


@pytest.mark.parametrize("life", [2, 60, 3600, 86400])
def test_a_steady_leak_is_timed_from_bursts_to_days(life):
    found = forecasts(lambda t: 0.2 + 0.8 * t / life, life * 0.97, life / 2000)
    for now, left in from_time(found, life * 0.6).items():
        assert left == pytest.approx(life - now, rel=0.15)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(lambda t, noise: 0.2 + t / 5000 + noise.gauss(0, 0.004), id="noise"),
        pytest.param(lambda t, _: 0.2 + (t // 200 + min(1, t % 200 / 3)) * 0.04, id="stairs"),
        pytest.param(lambda t, _: 0.1 + t / 5000 + t % 20 / 200, id="saw-teeth"),
    ],
)
def test_a_leak_is_timed_through(shape):
    noise = random.Random(1)
    found = from_time(forecasts(lambda t: shape(t, noise), 3400, 1), 1500)
    close = [now for now, left in found.items() if left and 0.5 < left / (4000 - now) < 2]
    assert len(close) > 0.9 * len(found)
    assert min(left for left in found.values() if left is not None) > 120


@pytest.mark.parametrize("seed", range(5))
def test_noise_at_97_percent_never_says_that_time_is_short(seed):
    noise = random.Random(seed)
    found = forecasts(lambda _: 0.97 + noise.uniform(-0.01, 0.01), 600, 0.04)
    assert all(left is None or left > 5 for left in found.values())


def test_teeth_that_keep_their_height_are_no_trend():
    found = forecasts(lambda t: 0.5 + 0.43 * (t % 10) / 10, 3000, 0.1)
    assert set(from_time(found, 30).values()) == {None}


def test_one_step_is_no_trend():
    found = forecasts(lambda t: 0.5 if t < 100 else 0.95, 200, 1)
    assert set(found.values()) == {None}


def test_a_step_that_takes_a_moment_is_no_burst():
    found = forecasts(lambda t: 0.88 + 0.04 * min(1, max(0, t - 100) / 0.3), 200, 0.01)
    assert all(left is None or left > 60 for left in found.values())


def test_the_forecast_ends_with_the_loading_of_a_model():
    found = forecasts(lambda t: 0.05 + min(t, 20) * 0.04 + min(max(0, t - 20) // 10, 3) * 0.003, 300, 0.5)
    assert all(left is None or left > 120 for left in from_time(found, 22).values())


def test_a_neighbour_that_once_filled_the_pool_hides_no_later_burst():
    found = forecasts(lambda t: 0.99 if 5 < t < 10 else 0.3 + max(0, t - 20) * 0.1, 26.2, 0.02)
    assert list(found.values())[-1] == pytest.approx(0.8, rel=0.2)
