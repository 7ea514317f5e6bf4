import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devwatch.config.units import Amount, Percent, Seconds, parse_size
from tests.support import GiB, MiB


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GiB", 2 * GiB),
        ("2 gb", 2_000_000_000),
        ("512M", 512 * MiB),
        ("512m", 512 * MiB),
        ("4Gi", 4 * GiB),
        (" 1.5\u00a0GiB ", 1536 * MiB),
        (".5g", 512 * MiB),
        ("100 B", 100),
        (2 * GiB, 2 * GiB),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("500ms", 0.5),
        ("1.5 s", 1.5),
        (2, 2),
        (0.25, 0.25),
        ("2", 2),
        ("5m", 300),
        ("2 Min", 120),
        ("1h 30m", 5400),
    ],
)
def test_times(text, seconds):
    assert Seconds.parse(text) == seconds


def test_an_amount_is_a_share_or_a_size():
    assert [Amount.parse(text).of(1000) for text in ("10 %", "2.5%", "1k")] == [100, 25, 1024]


@pytest.mark.parametrize(
    ("parse", "value", "complaint"),
    [
        (Amount.parse, 10, 'ambiguous without a unit; write "10%" or "10GiB"'),
        (Amount.parse, 0.1, 'ambiguous without a unit; write "10%"'),
        (Amount.parse, "4096", "ambiguous"),
        (Amount.parse, "1,5 GiB", "comma"),
        (Amount.parse, "150%", "from 0% to 100%"),
        (Amount.parse, "-1GiB", "negative"),
        (Amount.parse, "2 gigs", "no unit of size"),
        (Amount.parse, "1G 2M", "cannot read"),
        (Amount.parse, True, "expected something like"),
        (Percent.parse, 0.5, "ambiguous"),
        (Seconds.parse, "2GiB", "no unit of time"),
        (Seconds.parse, "1m30", "no unit of time"),
        (Seconds.parse, float("nan"), "cannot read"),
        (Seconds.parse, float("inf"), "cannot read"),
    ],
)
def test_what_is_unclear_is_refused_with_the_reason(parse, value, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse(value)


@given(st.text() | st.text("0123456789.,% msgibh") | st.floats() | st.integers())
def test_anything_is_refused_or_survives_being_written_back(value):
    for kind in (Amount, Seconds, Percent):
        parsed = None
        with contextlib.suppress(ValueError):
            parsed = kind.parse(value)
        if parsed is not None and abs(parsed[0] if kind is Amount else parsed) < 1e15:
            assert kind.parse(parsed.to_toml()) == pytest.approx(parsed, abs=1e-6)
